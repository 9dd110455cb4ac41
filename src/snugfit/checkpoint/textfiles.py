"""Recodes text files that were saved on Windows, since transformers takes only UTF-8 with no byte-order mark."""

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
    """Reads UTF-8, UTF-16 or UTF-32, and never a code page: one wrong character would change the tokens."""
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
        mirrored = target / entry.name
        if mirrored.is_dir():
            _link_the_rest(entry, mirrored)
        elif not mirrored.exists():
            mirrored.symlink_to(entry)
