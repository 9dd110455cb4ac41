"""Tells a file from a data set, and joins its rows to the shapes."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from snugfit.data.files import READERS
from snugfit.data.hub import read_data_set
from snugfit.data.lines import Rows
from snugfit.data.shapes import Record, ShapeReader
from snugfit.errors import InputError

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
FILE_SUFFIXES = {*READERS, ".arrow", ".docx", ".gz", ".pdf", ".xls", ".xlsx", ".zip", ".zst"}


def require_data(data: object, column: str | None) -> None:
    if column is not None and not data:
        raise InputError("--data-column needs --data.")


def read_records(source: str | os.PathLike[str], column: str | None = None) -> Iterator[Record]:
    """Yield the texts and chats in a file, a folder or a Hugging Face data set `name[:config[:split]]`.

    Nothing is opened until the first record is asked for, so an `InputError` comes during iteration.
    """
    source = os.fspath(source)
    path = Path(source)
    shapes = ShapeReader(source, path if path.is_dir() else path.parent if path.exists() else None)
    found = False
    try:
        for place, value in _rows(source):
            try:
                record = shapes.read(value)
            except InputError as error:
                raise InputError(f"{source}, {place}: {error}") from None
            if record:
                found = True
                yield record
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or error}. Check the path and its permissions.") from error
    if not found:
        raise InputError(f"{source}: there is no text in it. Give data with at least one record that is not empty.")


def _rows(source: str) -> Rows:
    path = Path(source)
    suffix = path.suffix.strip().lower()
    if path.exists() and not path.is_dir():
        if suffix not in READERS:
            raise InputError(f"{source}: unknown file type. Unpack, convert or rename it to {', '.join(READERS)}.")
        return READERS[suffix](path)
    name, config, split = [*source.split(":", 2), "", ""][:3]
    is_folder = bool(name) and Path(name).is_dir()
    if is_folder or (HUB_NAME.fullmatch(name) and FILE_SUFFIXES.isdisjoint({suffix, Path(name).suffix.lower()})):
        return read_data_set(name, config, split)
    raise InputError(f"{source}: no such file or folder. Check the path.")
