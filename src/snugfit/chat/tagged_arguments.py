"""Reads arguments that each have tags of their own, such as `<parameter=city>Brest</parameter>`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from snugfit.chat.literal_arguments import MalformedError
from snugfit.chat.markup import loose_pattern
from snugfit.chat.scanner import END, SPACE, Parsing, Pattern, Scanner, Write, literal
from snugfit.chat.values import STRING, Types, ValueWriter, argument_types, as_json

_KEY = r'(?P<key>[^\n<>"]{1,256})'


@dataclass(frozen=True)
class ValueTags:
    """The text around a value. A format may have several, for strings and for other values."""

    open: str  # from the end of the key
    close: str
    is_string: bool | None = None  # None if these tags do not tell


@dataclass(frozen=True)
class TaggedArguments:
    key_open: str
    value_tags: tuple[ValueTags, ...]  # the longest first
    call_close: str  # the first tag after the last argument

    @property
    def markup(self) -> list[str]:
        around_values = [text for tags in self.value_tags for text in (tags.open, tags.close)]
        return [self.key_open, *around_values, self.call_close]

    @property
    def start(self) -> str:
        """A pattern for what an argument or the call's end begins with."""
        return f"(?:{loose_pattern(self.key_open)}|{loose_pattern(self.call_close)})"

    @cached_property
    def _openings(self) -> dict[Pattern, ValueTags]:
        key = SPACE + loose_pattern(self.key_open) + _KEY
        return {regex.compile(key + loose_pattern(tags.open)): tags for tags in self.value_tags}

    def read(self, scanner: Scanner, write: Write, parameters: dict[str, Any]) -> Parsing[None]:
        write("{")
        separator = ""
        while found := (yield from scanner.match(*self._openings)):
            tags = self._openings[found.re]
            key = found["key"].strip()
            write(f"{separator}{as_json(key)}: ")
            yield from self._read_value(scanner, ValueWriter(write, _types(tags, parameters, key)), tags)
            separator = ", "
        # An answer that ends here may have been cut before its other arguments.
        if not (yield from scanner.match(regex.compile(f"(?={SPACE}{loose_pattern(self.call_close)})"))):
            raise MalformedError
        write("}")

    def _read_value(self, scanner: Scanner, value: ValueWriter, tags: ValueTags) -> Parsing[None]:
        """Only the template's own whitespace is removed. A closing tag that no other tag follows is text."""
        space_before = tags.open[len(tags.open.rstrip()) :]
        space_after = tags.close[: len(tags.close) - len(tags.close.lstrip())]
        if space_before:
            yield from scanner.match(literal(space_before))
        close = f"(?:{regex.escape(space_after)})?{loose_pattern(tags.close)}(?={SPACE}(?:{self.start}|{END}))"
        if not (yield from scanner.read_until([regex.compile(close)], value.add)):
            raise MalformedError
        value.close()


def _types(tags: ValueTags, parameters: dict[str, Any], key: str) -> Types:
    types = argument_types(parameters, key)
    if tags.is_string and ("string" in types or not types):
        return STRING
    if tags.is_string is False and types != STRING:
        return frozenset()
    return types
