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


@dataclass(frozen=True)
class _HeaderCandidate:
    line: int  # from 0
    separator: str
    num_columns: int
    has_schema: bool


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
    has_warned = False
    cells: list[str] = []
    for place, cells in rows:
        # A header of one column does not show the separator, and a spreadsheet that uses another leaves ours unquoted.
        if is_one_column and len(cells) > 1:
            cells = [layout.separator.join(cells)]
            if not has_warned:
                log.warning("%s, %s: there is one column, so %r counts as text.", file.path, place, layout.separator)
                has_warned = True
        surplus_cells = cells[len(header) :]
        if len(cells) < len(header) or any(map(str.strip, surplus_cells)):
            problem = f"{len(cells)} cells, but the header on line {layout.start + 1} has {len(header)}"
            raise _bad_row(file, layout, place, problem)
        yield place, dict(zip(header, cells, strict=False))
    if cells and _FOOTER.fullmatch(cells[0].strip()):
        log.warning("%s, %s: reading %r as a record. Remove the row if it is none.", file.path, place, cells[0])


def _rows(file: DataFile, layout: _Layout) -> Iterator[tuple[str, list[str]]]:
    """Yields the rows that are not blank, each with the place of its first line."""
    place = f"line {layout.start + 1}"
    row_characters = 0

    def lines() -> Iterator[str]:
        nonlocal row_characters
        for line in islice(file.lines(), layout.start, None):
            row_characters += len(line)
            if row_characters > file.max_record:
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
            row_characters = 0
    except csv.Error as error:
        raise _bad_row(file, layout, place, str(error)) from error


def _bad_row(file: DataFile, layout: _Layout, place: str, problem: str) -> _BadRowError:
    return _BadRowError(
        f"{file.path}, {place}: {problem}. Use known column names such as 'text' or give --data-column, give each row "
        f"one cell per column, and quote a cell that holds {layout.separator!r}, a line break or a (doubled) quote."
    )


def _is_plain_tsv(file: DataFile, layout: _Layout) -> bool:
    """Whether quotes are plain text: every line is a whole row, and some line has quotes that CSV does not allow."""
    rows = (cells for _, cells in _rows(file, replace(layout, is_quoted=False)))
    num_columns = len(next(rows))
    if num_columns == 1:  # every line looks whole, even within a quoted cell
        return not _parses(file, layout)
    has_stray_quotes = False
    for cells in rows:
        if len(cells) != num_columns:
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
    """Finds the header: a line that names known fields and has only titles above it, or else the first with cells."""
    head = [line[:PIECE] for line in islice(file.lines(), HEADER_SEARCH_LINES)]
    filled = [index for index, line in enumerate(head) if _has_cells(line)]
    if not filled:
        raise InputError(
            f"{file.path}: no header in the first {HEADER_SEARCH_LINES} lines. Start with the column names."
        )

    separators = "\t,;" if file.path.suffix.lower() == ".tsv" else ",;\t"
    candidates = []
    for index in filled:
        header = head[index]
        above = [head[earlier] for earlier in filled if earlier < index]
        for separator in separators:
            names = _cells(header, separator)
            # A data row may hold a word such as "text" by chance. A name that the user gave is no such accident.
            may_be_header = file.column is not None or all(_is_title(line, header, separator) for line in above)
            has_schema = may_be_header and bool(find_schema(names, file.column))
            candidates.append(_HeaderCandidate(index, separator, num_columns=len(names), has_schema=has_schema))
    # Prefer known names, then the earliest line, then the separator that gives the most columns.
    best = max(candidates, key=lambda candidate: (candidate.has_schema, -candidate.line, candidate.num_columns))
    if best.line > filled[0]:
        log.warning("%s: the header is on line %d; ignoring the lines above it.", file.path, best.line + 1)
    return _Layout(start=best.line, separator=best.separator, is_padded=f"{best.separator} " in head[best.line])


def _is_title(line: str, header: str, separator: str) -> bool:
    """Whether a line above the header has fewer cells than it, and so is no row of the table."""
    columns = _num_cells(header, separator)
    if columns == 1:  # such a header does not show the separator, and no title can have fewer cells
        return all(_num_cells(line, other) <= 1 for other in ",;\t")
    return _num_cells(line, separator) < columns


def _num_cells(line: str, separator: str) -> int:
    """Counts up to the last filled cell. Spreadsheets pad titles, and pandas leaves a header's first cell empty."""
    cells = _cells(line, separator)
    filled = [number for number, cell in enumerate(cells, 1) if cell.strip()]
    return max(filled, default=0)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _has_cells(line: str) -> bool:
    return re.search(r'[^,;"\s]', line) is not None and not _PREAMBLE.match(line)
