"""`read_records`: picks the reader for a file or a data set, and turns its rows into texts and chats."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from snugfit.data.chats import Record
from snugfit.data.files import READERS, TABLE_SUFFIXES, read_text
from snugfit.data.given import Data, GivenData
from snugfit.data.hub import read_data_set
from snugfit.data.schemas import SchemaReader
from snugfit.data.source import DataFile, Rows
from snugfit.utils.errors import InputError
from snugfit.utils.machine import available_memory, resident_memory

MIN_SPARE_MEMORY = 32 * 2**20  # so that a limit that is too low for any run is refused by the estimate, with advice
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
FILE_SUFFIXES = {*READERS, ".arrow", ".docx", ".gz", ".pdf", ".xls", ".xlsx", ".zip", ".zst"}


def require_data(data: object, column: str | None) -> None:
    if column is not None and not data:
        raise InputError("--data-column needs --data.")


def read_records(source: Data, column: str | None = None, max_memory: int | None = None) -> Iterator[Record]:
    """Yield the texts and chats in a file, a folder, an iterable or a Hugging Face data set `name[:config[:split]]`.

    `column` names the field to read, or two as "prompt,reply". `max_memory` is for the whole process, in bytes.
    Nothing is opened until the first record is asked for, so an `InputError` comes during iteration.
    """
    if isinstance(source, GivenData):
        yield from _records(source.rows(column), SchemaReader(str(source), Path(), column, is_table=False))
        return
    source = os.fspath(source)
    path = Path(source)
    spare_memory = available_memory() if max_memory is None else max_memory - resident_memory()
    schema_reader = SchemaReader(source, _folder_of(path), column, is_table=_suffix_of(path) in TABLE_SUFFIXES)
    try:
        yield from _records(_rows(source, column, max(spare_memory, MIN_SPARE_MEMORY)), schema_reader)
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or error}. Check the path and its permissions.") from error


def _records(rows: Rows, schema_reader: SchemaReader) -> Iterator[Record]:
    source = schema_reader.source
    found = False
    for place, value in rows:
        try:
            record = schema_reader.read(value)
        except InputError as error:
            raise InputError(f"{source}, {place}: {error}") from None
        if record:
            found = True
            yield record
    if not found:
        raise InputError(f"{source}: there is no text in it. Give data with at least one record that is not empty.")


def _folder_of(path: Path) -> Path | None:
    if path.is_dir():
        return path
    return path.parent if path.exists() else None


def _suffix_of(path: Path) -> str:
    return path.suffix.strip().lower()


def _rows(source: str, column: str | None, spare_memory: int) -> Rows:
    path = Path(source)
    suffix = _suffix_of(path)
    if path.exists() and not path.is_dir():
        if suffix not in READERS:
            raise InputError(f"{source}: unknown file type. Unpack, convert or rename it to {', '.join(READERS)}.")
        if not path.is_file():
            raise InputError(f"{source}: a pipe or a device cannot be read twice. Save the data to a file.")
        if column is not None and READERS[suffix] is read_text:
            raise InputError(f"{source}: running text has no columns. Leave out --data-column.")
        return READERS[suffix](DataFile(path, column, spare_memory))
    name, _, rest = source.partition(":")
    config, _, split = rest.partition(":")
    is_folder = bool(name) and Path(name).is_dir()
    has_file_suffix = suffix in FILE_SUFFIXES or Path(name).suffix.lower() in FILE_SUFFIXES
    if is_folder or (HUB_NAME.fullmatch(name) and not has_file_suffix):
        return read_data_set(name, config, split, column)
    raise InputError(f"{source}: no such file or folder. Check the path.")
