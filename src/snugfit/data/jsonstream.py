"""Steps through a JSON document, with one value in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from snugfit.data.source import DataFile
from snugfit.utils.errors import InputError

READ_AHEAD = 2**16
_MARGIN = 16  # within this many characters of the buffer's end, a number, word or escape may be truncated
_SPACE = re.compile(r"[ \t\n\r]*")
_JSON_PARSER = json.JSONDecoder()


class JsonStream:
    def __init__(self, file: DataFile) -> None:
        self._file = file
        self._pieces = file.pieces()
        self._buffer = ""
        self._position = 0
        self._dropped_characters = 0
        self.lines_dropped = 0

    @property
    def offset(self) -> int:
        return self._dropped_characters + self._position

    @property
    def line(self) -> int:
        return 1 + self.lines_dropped + self._buffer.count("\n", 0, self._position)

    def peek(self) -> str:
        """The next character that is not whitespace, or an empty string at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            if space:
                self._position = space.end()
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _JSON_PARSER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                problem = error.msg
                end = error.pos
            except RecursionError:
                raise self.error("nested too deeply") from None
            except ValueError as error:  # an integer of thousands of digits
                raise self.error(str(error)) from None
            else:
                problem = ""
            may_be_truncated = end > len(self._buffer) - _MARGIN or problem.startswith("Unterminated string")
            if may_be_truncated and self._read_more():
                continue
            self._position = end
            if problem:
                raise self.error(problem)
            return value

    def labels(self) -> Iterator[str]:
        """Enters a list or an object and yields each index or key. The caller must read the value that follows it."""
        is_object = self.peek() == "{"
        closing = "}" if is_object else "]"
        self._position += 1
        index = 0
        while self.peek() != closing:
            if index:
                self._expect(",")
            yield self._key() if is_object else str(index)
            index += 1
        self._position += 1

    def error(self, problem: str) -> InputError:
        return InputError(
            f"{self._file.path}: not valid JSON ({problem}: line {self.line}). "
            "Mend it there; JSON allows no comments or trailing commas."
        )

    def _key(self) -> str:
        if self.peek() != '"':
            raise self.error("Expecting a name in double quotes")
        key = self.value()
        self._expect(":")
        return key

    def _expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self.error(f"Expecting {mark!r}")
        self._position += 1

    def _read_more(self) -> bool:
        """Doubles the unread part of the buffer, so that a long value is parsed only a few times. False at the end."""
        unread = len(self._buffer) - self._position
        if unread > self._file.max_record:
            raise self._file.too_long(f"line {self.line}")
        wanted = min(max(READ_AHEAD, unread), self._file.max_record + 1 - unread)
        pieces = []
        while wanted > 0:
            piece = next(self._pieces, "")
            if not piece:
                break
            pieces.append(piece)
            wanted -= len(piece)
        if not pieces:
            return False
        self.lines_dropped = self.line - 1
        self._dropped_characters = self.offset
        self._buffer = "".join([self._buffer[self._position :], *pieces])
        self._position = 0
        return True
