"""Finds licences and notices by their names. Publishing cannot be undone, so a doubtful file is left out."""

import re
from pathlib import Path

_FOLDER = "LICENSES"  # as the REUSE specification names it
_PLAIN_SUFFIXES = ("", ".md", ".txt", ".rst")
_TEXT_SUFFIXES = (*_PLAIN_SUFFIXES, ".pdf", ".html", ".docx")

_TERMS = r"licen[cs]es?|use[-_ ]policy|terms[-_ ]of[-_ ]use|eula"
_LEGAL_WORD = re.compile(rf"(?:{_TERMS}|notices?|copying|copyright|patents)(?![a-z])", re.IGNORECASE)
_TERMS_WORD = re.compile(_TERMS, re.IGNORECASE)
_CAPITAL_LICENCE = re.compile(r"LICEN[CS]E[-_ ].*|.*[-_ ]LICEN[CS]E")
_WORD = re.compile(r"[^\W\d_]+|\d{3,}")  # a shorter number is a version
_KNOWN_WORD = re.compile(
    r"models?|code|weights|third|party|thirdparty|acceptable|prohibited|agreement|community|research|open|source|v"
    r"|mit|apache|bsd|[al]?gpl|mpl|lesser|cc|by|nc|sa|nd|(open)?rail"
    r"|llama|gemma|qwen|deepseek|mistral|falcon|phi|glm|yi|meta|google|nvidia"
)
_PRIVATE_WORD = re.compile(
    r"keys?|tokens?|secrets?|passwords?|credentials?|serials?|server|env|drivers?|driving|plates?"
)


def legal_files(folder: Path) -> list[Path]:
    """The licences and notices in the folder, as relative paths."""
    found = [path for path in folder.iterdir() if _is_legal(path)]
    if (folder / _FOLDER).is_dir():
        found += filter(_may_be_legal, (folder / _FOLDER).iterdir())
    return sorted(path.relative_to(folder) for path in found if not path.is_dir())


def has_default_name(path: Path) -> bool:
    return bool(_LEGAL_WORD.fullmatch(path.stem)) and path.suffix.lower() in _TEXT_SUFFIXES


def _is_legal(path: Path) -> bool:
    if not _LEGAL_WORD.search(path.name) or not _may_be_legal(path):
        return False
    title = path.stem if path.suffix.lower() in _TEXT_SUFFIXES else path.name
    other_words = _words(_LEGAL_WORD.sub(" ", title))
    is_known = [bool(_KNOWN_WORD.fullmatch(word)) for word in other_words]
    if all(is_known):
        return True
    # Beside LICENSE, an unknown word may be a vendor's name. Beside NOTICE, it may be anything.
    if not _TERMS_WORD.search(title):
        return False
    if any(is_known):
        return True
    return bool(_CAPITAL_LICENCE.fullmatch(title)) and path.suffix.lower() in _PLAIN_SUFFIXES


def _may_be_legal(path: Path) -> bool:
    if path.name.startswith(".") or any(map(_PRIVATE_WORD.fullmatch, _words(path.name))):
        return False
    # The suffix may name the licence, as in LICENSE.MIT.
    return path.suffix.lower() in _TEXT_SUFFIXES or all(map(_KNOWN_WORD.fullmatch, _words(path.suffix)))


def _words(name: str) -> list[str]:
    return _WORD.findall(name.lower())
