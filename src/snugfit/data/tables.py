"""CSV and TSV: finds the header, the separator and the quoting, then streams the rows."""

import csv
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from snugfit.data.fields import find_schema, refuse_repeats
from snugfit.data.source import MAX_RECORD, PIECE, DataFile, Rows
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

HEADER_SEARCH_LINES = 20
_PREAMBLE = re.compile(r'"?sep=.\W*$|#TYPE [\w.]+')  # Excel's and PowerShell's
_FOOTER = re.compile(r"(grand )?totals?:?|```", re.IGNORECASE)
_WELL_QUOTED = re.compile(r'[^"]*+| *"(?:[^"]++|"")*+"')


@dataclass(frozen=True)
class _Layout:
    start: int  # lines above the header
    separator: str
    is_padded: bool  # a space after a separator is padding if the header has it too, and otherwise part of the text
    is_quoted: bool = True


class _BadRowError(InputError):
    pass


def read_table(file: DataFile) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    layout = _find_layout(file)
    if layout.separator == "\t" and _is_plain_tsv(file, layout):
        layout = replace(layout, is_quoted=False)
    rows = _rows(file, layout)
    place, header = next(rows)
    refuse_repeats(header, file.column, f"{file.path}, {place}: ")
    is_one_column = len(header) == 1 and bool(find_schema(header, file.column))
    told = False
    cells: list[str] = []
    for place, cells in rows:
        # One column shows no separator, and a spreadsheet that uses another one leaves this one unquoted.
        if is_one_column and len(cells) > 1:
            cells = [layout.separator.join(cells)]
            if not told:
                log.warning("%s, %s: there is one column, so %r counts as text.", file.path, place, layout.separator)
                told = True
        if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            problem = f"{len(cells)} cells, but the header on line {layout.start + 1} has {len(header)}"
            raise _bad_row(file, layout, place, problem)
        yield place, dict(zip(header, cells, strict=False))
    if cells and _FOOTER.fullmatch(cells[0].strip()):
        log.warning("%s, %s: reading %r as a record. Remove the row if it is none.", file.path, place, cells[0])


def _rows(file: DataFile, layout: _Layout) -> Iterator[tuple[str, list[str]]]:
    """Those that are not blank, each with its first line."""
    place = f"line {layout.start + 1}"
    size = 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in islice(file.lines(), layout.start, None):
            size += len(line)
            if size > file.max_record:
                raise file.too_long(place)
            yield line

    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if layout.is_quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines(), delimiter=layout.separator, skipinitialspace=layout.is_padded, quoting=quoting, strict=True
    )
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield place, cells
            place = f"line {layout.start + reader.line_num + 1}"
            size = 0
    except csv.Error as error:
        raise _bad_row(file, layout, place, str(error)) from error


def _bad_row(file: DataFile, layout: _Layout, place: str, problem: str) -> _BadRowError:
    return _BadRowError(
        f"{file.path}, {place}: {problem}. Use known column names such as 'text' or give --data-column, give each row "
        f"one cell per column, and quote a cell that holds {layout.separator!r}, a line break or a (doubled) quote."
    )


def _is_plain_tsv(file: DataFile, layout: _Layout) -> bool:
    """Whether quotes are text: each line is a whole row, and one has quotes where no writer of CSV puts them."""
    rows = (cells for _, cells in _rows(file, replace(layout, is_quoted=False)))
    width = len(next(rows))
    if width == 1:  # every line looks whole, even within a quoted cell
        return not _parses(file, layout)
    has_stray_quotes = False
    for cells in rows:
        if len(cells) != width:
            return False
        if not all(map(_WELL_QUOTED.fullmatch, cells)):
            has_stray_quotes = True
    return has_stray_quotes


def _parses(file: DataFile, layout: _Layout) -> bool:
    try:
        for _ in _rows(file, layout):
            pass
    except _BadRowError:
        return False
    return True


def _find_layout(file: DataFile) -> _Layout:
    """The header names known fields and has only titles above it, or else is the first line that is not blank."""
    head = [line[:PIECE] for line in islice(file.lines(), HEADER_SEARCH_LINES)]
    filled = [index for index, line in enumerate(head) if _has_cells(line)]
    if not filled:
        raise InputError(
            f"{file.path}: no header in the first {HEADER_SEARCH_LINES} lines. Start with the column names."
        )

    def unlikeness(choice: tuple[int, str]) -> tuple[bool, int, int]:
        index, separator = choice
        names = _cells(head[index], separator)
        above = [head[earlier] for earlier in filled if earlier < index]
        # A row may hold a word such as "text" too. A name that the user gave is no such accident.
        may_be_header = file.column is not None or all(_is_title(line, head[index], separator) for line in above)
        return not (may_be_header and find_schema(names, file.column)), index, -len(names)

    separators = "\t,;" if file.path.suffix.lower() == ".tsv" else ",;\t"
    start, separator = min(((index, separator) for index in filled for separator in separators), key=unlikeness)
    if start > filled[0]:
        log.warning("%s: the header is on line %d; ignoring the lines above it.", file.path, start + 1)
    return _Layout(start, separator, is_padded=f"{separator} " in head[start])


def _is_title(line: str, header: str, separator: str) -> bool:
    columns = _width(header, separator)
    if columns == 1:  # it shows no separator, and no title can be narrower
        return all(_width(line, other) <= 1 for other in ",;\t")
    return _width(line, separator) < columns


def _width(line: str, separator: str) -> int:
    """Up to the last filled cell: a spreadsheet pads a title, and pandas leaves the header's first cell empty."""
    return max((number for number, cell in enumerate(_cells(line, separator), 1) if cell.strip()), default=0)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _has_cells(line: str) -> bool:
    return re.search(r'[^,;"\s]', line) is not None and not _PREAMBLE.match(line)
