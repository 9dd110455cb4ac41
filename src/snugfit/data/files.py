"""One reader for each file type. They yield values as stored and leave their meaning to `shapes`."""

import json
import logging
from pathlib import Path
from typing import Any

from snugfit.data.chats import is_chat
from snugfit.data.lines import Rows, parse_json, read_lines
from snugfit.data.shapes import find_shape
from snugfit.data.tables import read_table
from snugfit.errors import InputError

log = logging.getLogger(__name__)

PIECE = 100_000
MAX_JSON_BYTES = 256 * 2**20


def read_text(path: Path) -> Rows:
    piece = ""
    for line in read_lines(path, cut_at=PIECE):
        if len(piece) + len(line) > PIECE:
            yield "text", piece
            piece = ""
        piece += line
    yield "text", piece


def read_json_lines(path: Path) -> Rows:
    advice = "Put one whole record on each line, or name the file .json if it is one JSON document."
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            yield f"line {number}", parse_json(line.rstrip(), f"{path}, line {number}", advice)


def read_json(path: Path) -> Rows:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path}: a .json file may be {MAX_JSON_BYTES >> 20} MiB at most. Use JSON lines (.jsonl).")
    text = "".join(read_lines(path, cut_at=PIECE))
    if not text.strip():
        return
    try:
        document = parse_json(text, str(path), "Mend it there; JSON allows no comments or trailing commas.")
    except InputError as error:
        cause = error.__cause__
        # More follows a value that stands whole on one line: these are JSON lines.
        if isinstance(cause, json.JSONDecodeError) and cause.msg == "Extra data" and _is_one_line(text[: cause.pos]):
            yield from read_json_lines(path)
            return
        raise
    for number, value in enumerate(_values_in(document, path), 1):
        yield f"record {number}", value


def _is_one_line(text: str) -> bool:
    return "\n" not in text.strip()


def _values_in(document: Any, path: Path) -> list[Any]:
    if isinstance(document, dict) and not find_shape(document):
        lists = [name for name, value in document.items() if isinstance(value, list)]
        if len(lists) == 1:
            if len(document) > 1:
                log.warning("%s: reading the list %r and ignoring the fields beside it.", path, lists[0])
            document = document[lists[0]]
    return document if isinstance(document, list) and not is_chat(document) else [document]


def read_parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        # Without these two settings, pyarrow holds whole row groups in memory.
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            for batch in file.iter_batches(batch_size=64):
                for row in batch.to_pylist():
                    number += 1
                    yield f"row {number}", row
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path}, row {number + 1}: not readable as Parquet ({error}). Export it again.") from error


READERS = {
    **dict.fromkeys([".txt", ".text", ".md"], read_text),
    **dict.fromkeys([".jsonl", ".ndjson"], read_json_lines),
    **dict.fromkeys([".csv", ".tsv"], read_table),
    ".json": read_json,
    ".parquet": read_parquet,
}
