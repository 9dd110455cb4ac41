"""A model's text files as editors on Windows save them. transformers takes only UTF-8 with no byte-order mark."""

import json
from collections.abc import Iterable
from pathlib import Path

from snugfit.utils.errors import InputError

_TEXT_SUFFIXES = (".json", ".jinja", ".txt")


def needs_recoding(path: Path) -> bool:
    if path.suffix not in _TEXT_SUFFIXES:
        return False
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"


def read_unicode(path: Path) -> str:
    """No code page is guessed: one wrong character in a vocabulary or a template would change the tokens."""
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text: {error}. Save it as UTF-8.") from None


def write_recoded(path: Path, target: Path) -> None:
    target.write_bytes(read_unicode(path).encode())


def mirror(folder: Path, recoded: Iterable[Path], target: Path) -> None:
    """Fills `target` with links to what is in `folder`, but with the relative paths `recoded` in plain UTF-8."""
    for path in recoded:
        (target / path).parent.mkdir(exist_ok=True)
        write_recoded(folder / path, target / path)
    _link_the_rest(folder.resolve(), target)


def _link_the_rest(folder: Path, target: Path) -> None:
    for entry in folder.iterdir():
        twin = target / entry.name
        if twin.is_dir():
            _link_the_rest(entry, twin)
        elif not twin.exists():
            twin.symlink_to(entry)
