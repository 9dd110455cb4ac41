"""Matches patterns in a text that arrives in pieces.

A parser is a generator that yields whenever it needs more text, so it gives the same result however the text is cut.
"""

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import regex

T = TypeVar("T")
Parsing = Generator[None, None, T]
Pattern = regex.Pattern[str]
Match = regex.Match[str]
Write = Callable[[str], None]

END = "\ufdd1"  # a noncharacter that follows the last piece, so that a pattern can look for the end
SPACE = r"\s{0,256}"  # bounded, since an undecided match is tried again with each piece


class Scanner:
    """A pattern must end in something that it requires, or it would match before all its text has come."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._checkpoint: int | None = None
        self._has_ended = False

    def feed(self, piece: str, is_last: bool) -> None:
        if self._checkpoint is None:
            self._text = self._text[self._position :]
            self._position = 0
        self._text += piece.replace(END, "")
        if is_last:
            self._text += END
            self._has_ended = True

    def match(self, *patterns: Pattern) -> Parsing[Match | None]:
        """Consumes the first of the patterns that matches here."""
        for pattern in patterns:
            found = pattern.match(self._text, self._position, partial=not self._has_ended)
            while found and found.partial:
                yield
                found = pattern.match(self._text, self._position, partial=not self._has_ended)
            if found:
                self._position = found.end()
                return found
        return None

    def read_until(self, patterns: Iterable[Pattern], write: Write) -> Parsing[Match | None]:
        """Writes the text before the next match, and consumes the match. Returns None at the end of the text."""
        while True:
            found = self._search(patterns)
            end = found.start() if found else len(self._text.removesuffix(END))
            if end > self._position:
                write(self._text[self._position : end])
                self._position = end
            if found and not found.partial:
                self._position = found.end()
                return found
            if self._has_ended:
                return None
            yield

    def set_checkpoint(self) -> None:
        self._checkpoint = self._position

    def commit(self) -> None:
        self._checkpoint = None

    def rewind(self) -> None:
        assert self._checkpoint is not None
        self._position = self._checkpoint
        self._checkpoint = None

    def _search(self, patterns: Iterable[Pattern]) -> Match | None:
        """The match that starts first, whole or undecided. Of those that start together, the first pattern's."""
        matches = [pattern.search(self._text, self._position, partial=not self._has_ended) for pattern in patterns]
        return min(filter(None, matches), key=lambda found: found.start(), default=None)


def literal(text: str) -> Pattern:
    return regex.compile(regex.escape(text))


def discard(text: str) -> None:
    """A `Write` for text that is not wanted."""
