"""CSV and TSV: finds the header and the separator, then streams the rows."""

import csv
import logging
from itertools import chain, islice
from pathlib import Path

from snugfit.data.lines import MAX_LINE, Rows, read_lines
from snugfit.data.shapes import find_shape, refuse_repeats
from snugfit.errors import InputError

log = logging.getLogger(__name__)

HEADER_SEARCH_LINES = 20


def read_table(path: Path) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = read_lines(path)
    head = list(islice(lines, HEADER_SEARCH_LINES))
    if not any(map(_has_cells, head)):
        raise InputError(f"{path}: no header in the first {HEADER_SEARCH_LINES} lines. Start with the column names.")
    start, separator = _find_header(head, "\t,;" if path.suffix.lower() == ".tsv" else ",;\t")
    if any(map(_has_cells, head[:start])):
        log.warning("%s: the header is on line %d; ignoring the lines above it.", path, start + 1)
    # A space after a separator is padding if the header has it too, and otherwise part of the text.
    padded = f"{separator} " in head[start]
    reader = csv.reader(chain(head[start:], lines), delimiter=separator, skipinitialspace=padded, strict=True)
    place = f"line {start + 1}"
    try:
        header = next(reader)
        refuse_repeats(header, f"{path}, {place}: ")
        one_column, told = len(header) == 1 and bool(find_shape(header)), False
        while True:
            place = f"line {start + reader.line_num + 1}"  # A row may span lines: name its first.
            if (cells := next(reader, None)) is None:
                return
            if not "".join(cells).strip():
                continue
            # One column shows no separator, and a spreadsheet that uses another one leaves this one unquoted.
            if one_column and len(cells) > 1:
                cells = [separator.join(cells)]
                if not told:
                    log.warning("%s, %s: there is one column, so %r counts as text.", path, place, separator)
                    told = True
            if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
                raise csv.Error(f"{len(cells)} cells, but the header on line {start + 1} has {len(header)}")
            yield place, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(
            f"{path}, {place}: {error}. Use known column names such as 'text', give each row one cell per column, "
            f"and quote a cell that holds {separator!r}, a line break or a (doubled) quote."
        ) from error


def _has_cells(line: str) -> bool:
    return bool(line.strip(',;"\t \n'))


def _find_header(head: list[str], separators: str) -> tuple[int, str]:
    """The first line that names known fields, or else the first that is not blank, and its separator."""
    splits = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for index, line in enumerate(head)
        if _has_cells(line)
        for separator in separators
    ]
    index, separator, _ = min(splits, key=lambda split: (not find_shape(split[2]), split[0], -len(split[2])))
    return index, separator
