"""Reads arguments that are written as one literal, and writes them as JSON.

That is JSON itself, Python's `(city='Brest', days=3)`, and Gemma's `{city:<|"|>Brest<|"|>,days:3}`.
"""

import json
from dataclasses import dataclass
from typing import Any

import regex

from snugfit.chat.scanner import SPACE, Parsing, Pattern, Scanner, Write, literal
from snugfit.chat.values import STRING, Types, ValueWriter, argument_types, as_json, typed_json

MAX_DEPTH = 64

_SKIP_SPACE = regex.compile(rf"{SPACE}(?=\S)")
_OPEN_ARGUMENTS = regex.compile(rf"{SPACE}[({{]")
_OPEN_OBJECT = regex.compile(r"\{")
_OPEN_ARRAY = regex.compile(r"[\[(]")
_CLOSE = regex.compile(rf"{SPACE}(?:,{SPACE})?[)\]}}]")
_COMMA = regex.compile(rf"{SPACE},")
_COLON = regex.compile(rf"{SPACE}[:=]")
_BARE_KEY = regex.compile(r"""[^\s:=,(){}\[\]"'<][^\n:=,(){}\[\]"'<]{0,256}(?=[:=])""")
_BARE_VALUE = regex.compile(r"[\w.+-]{1,1024}(?=[^\w.+-])")
_QUOTE = regex.compile("[\"']")
# Templates do not escape an apostrophe, so only one that a delimiter follows ends a string.
_CLOSING_QUOTES = {'"': literal('"'), "'": regex.compile(rf"'(?={SPACE}[,:)\]}}])")}
_SURROGATE_PAIR = regex.compile(r"\\u[dD][89abAB][[:xdigit:]]{2}\\u[dD][c-fC-F][[:xdigit:]]{2}")
_CODE_POINT = regex.compile(r"\\(?:u[[:xdigit:]]{4}|x[[:xdigit:]]{2})")
_SHORT_ESCAPE = regex.compile(r"""\\["'\\/bfnrt]""")


class MalformedError(Exception):
    """The text does not go on as a literal."""


@dataclass(frozen=True)
class LiteralArguments:
    raw_quote: str = ""  # a format's own mark around a string, within which nothing is escaped

    start = r"[({]"  # a pattern for what the arguments begin with

    @property
    def markup(self) -> list[str]:
        return [self.raw_quote]

    def read(self, scanner: Scanner, write: Write, parameters: dict[str, Any]) -> Parsing[None]:
        if not (yield from scanner.match(_OPEN_ARGUMENTS)):
            raise MalformedError
        reader = LiteralReader(scanner, write, self.raw_quote)
        write("{")
        yield from reader.read_members(parameters)


class LiteralReader:
    def __init__(self, scanner: Scanner, write: Write, raw_quote: str = "") -> None:
        self._scanner = scanner
        self._write = write
        self._quotes = [literal(raw_quote), _QUOTE] if raw_quote else [_QUOTE]
        self._depth = 0

    def read_members(self, schema: dict[str, Any], follows_member: bool = False) -> Parsing[None]:
        """Reads the rest of an object, to its closing bracket."""
        while not (yield from self._scanner.match(_CLOSE)):
            if follows_member:
                yield from self._read_comma()
            key = yield from self._read_key()
            self._write(f"{as_json(key)}: ")
            yield from self._read_value(argument_types(schema, key))
            follows_member = True
        self._write("}")

    def _read_items(self) -> Parsing[None]:
        follows_item = False
        while not (yield from self._scanner.match(_CLOSE)):
            if follows_item:
                yield from self._read_comma()
            yield from self._read_value(frozenset())
            follows_item = True
        self._write("]")

    def _read_comma(self) -> Parsing[None]:
        if not (yield from self._scanner.match(_COMMA)):
            raise MalformedError
        self._write(", ")

    def _read_key(self) -> Parsing[str]:
        yield from self._scanner.match(_SKIP_SPACE)
        found = yield from self._scanner.match(*self._quotes, _BARE_KEY)
        if not found:
            raise MalformedError
        pieces: list[str] = []
        if found.re is _BARE_KEY:
            pieces.append(found[0].rstrip())
        else:
            yield from self._read_string(found[0], pieces.append)
        if not (yield from self._scanner.match(_COLON)):
            raise MalformedError
        return "".join(pieces)

    def _read_value(self, types: Types) -> Parsing[None]:
        yield from self._scanner.match(_SKIP_SPACE)
        found = yield from self._scanner.match(*self._quotes, _OPEN_OBJECT, _OPEN_ARRAY, _BARE_VALUE)
        if not found or self._depth == MAX_DEPTH:
            raise MalformedError
        self._depth += 1
        if found.re is _OPEN_OBJECT:
            self._write("{")
            yield from self.read_members({})
        elif found.re is _OPEN_ARRAY:
            self._write("[")
            yield from self._read_items()
        elif found.re is _BARE_VALUE:
            is_number_for_string = types == STRING and found[0][-1].isdigit()
            self._write(typed_json(found[0], STRING if is_number_for_string else frozenset()))
        else:
            may_be_string = "string" in types or not types
            value = ValueWriter(self._write, STRING if may_be_string else types)
            yield from self._read_string(found[0], value.add)
            value.close()
        self._depth -= 1

    def _read_string(self, quote: str, write: Write) -> Parsing[None]:
        patterns: list[Pattern] = [self._quotes[0]]
        if quote in _CLOSING_QUOTES:
            patterns = [_CLOSING_QUOTES[quote], _SURROGATE_PAIR, _CODE_POINT, _SHORT_ESCAPE]
        while found := (yield from self._scanner.read_until(patterns, write)):
            if found.re is patterns[0]:
                return
            write(_unescaped(found[0]))
        raise MalformedError


def _unescaped(escape: str) -> str:
    if escape == r"\'":
        return "'"
    escape = escape.replace(r"\x", r"\u00")
    return json.loads(f'"{escape}"')
