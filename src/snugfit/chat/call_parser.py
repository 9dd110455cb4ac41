"""Reads tool calls, in the model's own format and as JSON objects."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

import regex

from snugfit.chat.answer_format import COMMON_CALLS, AnswerFormat, JsonCalls, NamedCalls
from snugfit.chat.literal_arguments import LiteralArguments, LiteralReader, MalformedError
from snugfit.chat.markup import TAG, loose_pattern, name_pattern, pieces
from snugfit.chat.parts import PartWriter
from snugfit.chat.probes import TOOL_NAME, Tools
from snugfit.chat.scanner import SPACE, Match, Parsing, Pattern, Scanner, discard
from snugfit.chat.values import parameters_by_name, typed_arguments

_LIST_START = regex.compile(r"[\s\[,;]{0,256}(?=\{)")
_LIST_END = regex.compile(rf"{SPACE}\]")
_OTHER_KEYS = ("type", "id", "function", "tool_call_id")  # that a call's object may begin with


class CallPatterns:
    """The patterns of a format's calls to one request's tools. Only a call to one of these is a call."""

    def __init__(self, answer_format: AnswerFormat, tools: Tools) -> None:
        self.parameters = parameters_by_name(tools)
        names = list(self.parameters)
        calls = answer_format.calls

        self.openings: dict[Pattern, JsonCalls | NamedCalls] = {}
        self.between: list[Pattern] = []
        json_formats = list(COMMON_CALLS)
        if isinstance(calls, JsonCalls):
            json_formats.insert(0, calls)
        elif calls:
            start = f"(?={SPACE}{calls.arguments.start})"
            for opening in _named_openings(answer_format, calls, names):
                self.openings[_compile(opening + start)] = calls
            if calls.between:
                self.between.append(_compile(SPACE + loose_pattern(calls.between, names) + start))
        for json_format in json_formats:
            if json_format.open:
                self.openings[_compile(loose_pattern(json_format.open, names))] = json_format

        self.name_keys = [json_formats[0].name_key, "name"]
        self.arguments_keys = [json_formats[0].arguments_key, "arguments", "parameters"]
        name = f'{_key_pattern(self.name_keys)}"{name_pattern(names)}"'
        arguments = _key_pattern(self.arguments_keys)
        self.json_head = _compile(rf"\{{{name}{SPACE},{arguments}(?=\{{)")
        first_key = _key_pattern([*self.name_keys, *self.arguments_keys, *_OTHER_KEYS])
        self.json_start = regex.compile(rf"\{{(?={first_key})")


@lru_cache(32)
def _compile(pattern: str) -> Pattern:
    """An agent repeats its tools. The library's own cache would keep 500 patterns, of up to megabytes each."""
    return regex.compile(pattern, cache_pattern=False)


def _named_openings(answer_format: AnswerFormat, calls: NamedCalls, names: list[str]) -> list[str]:
    openings = [loose_pattern(calls.open, names)]
    outer_tag = TAG.match(calls.open.lstrip())
    inner = calls.open.lstrip()[outer_tag.end() :].lstrip() if outer_tag else ""
    if inner.startswith("<") and TOOL_NAME in inner:  # models forget the outer of two tags
        openings.append(loose_pattern(inner, names))
    if answer_format.has_harmony_channels:  # the model orders a call's header otherwise than its template does
        channel = rf"<\|channel\|>\w{{1,32}}{SPACE}"
        rest = r"(?:[\w ]|<\|channel\|>|<\|constrain\|>){0,64}<\|message\|>"
        openings.append(rf"(?:{channel})?to=functions\.{name_pattern(names)}{rest}")
    return openings


def _key_pattern(keys: list[str]) -> str:
    return f'{SPACE}"(?:{"|".join(keys)})"{SPACE}:{SPACE}'


class CallParser:
    def __init__(self, patterns: CallPatterns, scanner: Scanner, writer: PartWriter) -> None:
        self._patterns = patterns
        self._scanner = scanner
        self._writer = writer

    def read_calls(self, opening: Match) -> Parsing[bool]:
        """Reads what follows an opening, and returns whether that was a call. If not, nothing is consumed."""
        calls = self._patterns.openings[opening.re]
        if isinstance(calls, NamedCalls):
            yield from self._read_named_calls(calls, opening)
        elif not (yield from self.read_json_calls()):
            return False
        for piece in pieces(calls.close):  # a model may leave out any of them
            if piece.strip():
                yield from self._scanner.match(regex.compile(SPACE + regex.escape(piece)))
        return True

    def _read_named_calls(self, calls: NamedCalls, opening: Match | None) -> Parsing[None]:
        while opening:
            name = opening["name"]
            self._writer.call(name)
            with suppress(MalformedError):  # its arguments are left unclosed, so that no client runs it
                yield from calls.arguments.read(self._scanner, self._writer.arguments, self._patterns.parameters[name])
            opening = yield from self._scanner.match(*self._patterns.between)

    def read_json_calls(self) -> Parsing[bool]:
        """Reads one call's object or a list of them, and returns whether there was any."""
        has_call = False
        while (yield from self._read_json_call()):
            has_call = True
        if has_call:
            yield from self._scanner.match(_LIST_END)
        return has_call

    def _read_json_call(self) -> Parsing[bool]:
        self._scanner.set_checkpoint()
        yield from self._scanner.match(_LIST_START)
        found = yield from self._scanner.match(self._patterns.json_head, self._patterns.json_start)
        if found and found.re is self._patterns.json_head:
            self._scanner.commit()
            yield from self._stream_json_call(found["name"])
            return True
        if found and (yield from self._read_whole_json_call()):
            self._scanner.commit()
            return True
        self._scanner.rewind()
        return False

    def _stream_json_call(self, name: str) -> Parsing[None]:
        self._writer.call(name)
        with suppress(MalformedError):
            yield from LiteralArguments().read(self._scanner, self._writer.arguments, self._patterns.parameters[name])
            yield from LiteralReader(self._scanner, discard).read_members({}, follows_member=True)

    def _read_whole_json_call(self) -> Parsing[bool]:
        """For an object that does not begin with the tool's name, and so is known to be a call only at its end."""
        texts = ["{"]
        try:
            yield from LiteralReader(self._scanner, texts.append).read_members({})
        except MalformedError:
            return False
        call = json.loads("".join(texts))
        if isinstance(call.get("function"), dict):
            call = call["function"]
        name = _first_value(call, self._patterns.name_keys)
        arguments = _first_value(call, self._patterns.arguments_keys)
        has_other_keys = call.keys() - {*self._patterns.name_keys, *_OTHER_KEYS}
        if not isinstance(name, str) or name not in self._patterns.parameters or (arguments is None and has_other_keys):
            return False
        self._writer.call(name)
        self._writer.arguments(typed_arguments(arguments or {}, self._patterns.parameters[name]))
        return True


def _first_value(call: dict[str, Any], keys: list[str]) -> Any:
    return next((call[key] for key in keys if key in call), None)
