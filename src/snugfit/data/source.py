"""A data file, with the column that the user chose and the memory that reading it may take."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from snugfit.data.encoding import encoding_of
from snugfit.utils.errors import DoesNotFitError, InputError, SnugfitError
from snugfit.utils.units import format_size

Rows = Iterator[tuple[str, Any]]  # each value with its place, such as "line 3"

MAX_RECORD = 64 * 2**20  # characters
PIECE = 100_000  # running text is read in pieces of this many characters
_BYTES_PER_CHARACTER = 20  # one emoji makes each take four, and a parser holds several copies


@dataclass(frozen=True)
class DataFile:
    path: Path
    column: str | None
    spare_memory: int

    @cached_property
    def max_record(self) -> int:
        return min(MAX_RECORD, self.spare_memory // _BYTES_PER_CHARACTER)

    def too_long(self, place: str) -> SnugfitError:
        problem = f"{self.path}, {place}: longer than {self.max_record:,} characters"
        if self.max_record == MAX_RECORD:
            return InputError(f"{problem}. Split the record, or save its text as a .txt file.")
        return DoesNotFitError(
            f"{problem}, the most that {format_size(self.spare_memory)} of spare memory can read. "
            "Split the record, save its text as a .txt file, or raise --max-memory."
        )

    def pieces(self) -> Iterator[str]:
        """Yields lines with their line endings. A line longer than PIECE comes in several parts."""
        number = 1
        # Escaping the bad bytes, only to refuse them below, lets the error name their line.
        with self.path.open(encoding=self._encoding, errors="surrogateescape") as file:
            try:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                while piece := file.readline(PIECE):
                    if "\0" in piece:
                        raise InputError(
                            f"{self.path}, line {number}: holds a NUL, as a binary file does, or UTF-16 with no "
                            "byte-order mark. Save it as UTF-8 text."
                        )
                    piece.encode()  # raises if the piece holds an escaped byte
                    yield piece
                    if piece.endswith("\n"):
                        number += 1
            except UnicodeError:
                raise InputError(
                    f"{self.path}, line {number}: not {self._encoding} like the text before it. Save it as UTF-8 text."
                ) from None

    def lines(self) -> Iterator[str]:
        number = 1
        parts: list[str] = []
        size = 0
        for piece in self.pieces():
            parts.append(piece)
            size += len(piece)
            if size > self.max_record:
                raise self.too_long(f"line {number}")
            if piece.endswith("\n"):
                yield _drained(parts)
                number += 1
                size = 0
        if parts:
            yield _drained(parts)

    @cached_property
    def _encoding(self) -> str:
        return encoding_of(self.path)


def _drained(parts: list[str]) -> str:
    """Joins the parts and empties the list, so that a long line is not held twice."""
    line = "".join(parts)
    parts.clear()
    return line
