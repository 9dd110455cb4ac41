"""Decodes text and JSON within limits, for every format that needs either."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snugfit.errors import InputError

Rows = Iterator[tuple[str, Any]]  # Where a value stands, such as "line 3", and the value.

MAX_LINE = 64 * 2**20
NOT_UTF8 = re.compile("[\0\udc80-\udcff]")


def read_lines(path: Path, cut_at: int | None = None) -> Iterator[str]:
    """Yield lines with their ends. A long line comes in parts of `cut_at` characters, if that is given."""
    number = 1
    # Escaping the bad bytes, only to refuse them below, lets the error name their line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while line := file.readline(cut_at or MAX_LINE + 1):
            if NOT_UTF8.search(line):
                raise InputError(f"{path}, line {number}: not UTF-8 text, or holds a NUL. Save it as UTF-8 text.")
            if len(line) > MAX_LINE:
                raise InputError(f"{path}, line {number}: longer than {MAX_LINE:,} characters. Split the record.")
            yield line
            number += line.endswith("\n")


def parse_json(text: str, place: str, advice: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{place}: the JSON is nested too deeply. Flatten the record.") from None
    except ValueError as error:
        # Within a single line, json's own "line 1" would contradict the line of the file.
        cause = str(error) if "\n" in text else str(error).replace("line 1 ", "")
        raise InputError(f"{place}: not valid JSON ({cause}). {advice}") from error
