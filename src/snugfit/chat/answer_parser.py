"""Splits an answer into reasoning, text and tool calls, as it comes."""

from collections.abc import Iterable
from dataclasses import dataclass

import regex

from snugfit.chat.answer_format import AnswerFormat
from snugfit.chat.call_parser import CallParser, CallPatterns
from snugfit.chat.markup import loose_pattern
from snugfit.chat.parts import Part, PartWriter
from snugfit.chat.probes import Tools
from snugfit.chat.scanner import Match, Parsing, Pattern, Scanner, literal

_NOT_SPACE = regex.compile(r"(?=\S)")
_HARMONY_HEADER = regex.compile(r"<\|channel\|>(?:[^<]|<\|constrain\|>){0,256}<\|message\|>")


@dataclass(frozen=True)
class AnswerStart:
    """Where the prompt leaves the answer."""

    is_reasoning: bool = False
    may_reason: bool = True  # False if the prompt has closed the thought itself
    continues_text: bool = False


class AnswerPatterns:
    """What all the answers to one request are searched for."""

    def __init__(self, answer_format: AnswerFormat, tools: Tools, special_tokens: Iterable[str] = ()) -> None:
        self.calls = CallPatterns(answer_format, tools) if tools else None
        self.special_tokens = frozenset(special_tokens)
        self.reasoning_open: list[Pattern] = []
        self.reasoning_close: list[Pattern] = []
        self.headers: list[Pattern] = []  # markup that is no part of the text, and after which a message begins

        reasoning = answer_format.reasoning
        if reasoning:
            self.reasoning_open.append(regex.compile(loose_pattern(reasoning.open)))
            self.reasoning_close.append(literal(reasoning.close.strip()))
        if reasoning and reasoning.content_open:
            markups = (reasoning.close, reasoning.resume, reasoning.content_open)
            self.headers += [regex.compile(loose_pattern(markup)) for markup in markups if markup.strip()]
        if answer_format.has_harmony_channels:
            self.headers.append(_HARMONY_HEADER)
        self.stray_tokens = [literal(token) for token in sorted(self.special_tokens)]


class AnswerParser:
    """Reasoning opens only at the start of a message, and nothing inside it or inside an argument is markup."""

    def __init__(self, patterns: AnswerPatterns, start: AnswerStart, is_structured: bool = False) -> None:
        self.is_reasoning = start.is_reasoning
        self._patterns = patterns
        self._is_structured = is_structured  # then markup in the text is inside one of its strings
        self._scanner = Scanner()
        self._writer = PartWriter()
        self._calls = CallParser(patterns.calls, self._scanner, self._writer) if patterns.calls else None
        self._openings = list(patterns.calls.openings) if patterns.calls else []
        self._parsing = self._parse(start)

    def add(self, piece: str, is_last: bool) -> list[Part]:
        self._scanner.feed(piece, is_last)
        next(self._parsing, None)
        may_call = self._calls and not self._is_structured
        if is_last or (self._writer.has_content and not may_call):
            self._writer.flush_space()
        return self._writer.take()

    def _parse(self, start: AnswerStart) -> Parsing[None]:
        if start.is_reasoning:
            yield from self._read_reasoning()
        is_at_start = start.is_reasoning or not start.continues_text
        while True:
            while is_at_start:
                is_at_start = yield from self._read_start()
            openings = [] if self._is_structured else self._openings
            patterns = [*openings, *self._patterns.headers, *self._patterns.stray_tokens]
            found = yield from self._scanner.read_until(patterns, self._writer.content)
            if not found:
                return
            is_at_start = found.re in self._patterns.headers
            if self._calls and found.re in openings:
                is_at_start = yield from self._read_calls(self._calls, found)

    def _read_start(self) -> Parsing[bool]:
        """Reads a thought, a header or calls, and returns whether there was one."""
        yield from self._scanner.read_until([_NOT_SPACE], self._writer.content)
        if (yield from self._scanner.match(*self._patterns.reasoning_open)):
            yield from self._read_reasoning()
            return True
        if self._calls:
            opening = yield from self._scanner.match(*self._openings)
            if opening:
                return (yield from self._read_calls(self._calls, opening))
            if (yield from self._calls.read_json_calls()):
                return True
        if not (yield from self._scanner.match(*self._patterns.headers)):
            return False
        self._writer.start_message()
        return True

    def _read_calls(self, calls: CallParser, opening: Match) -> Parsing[bool]:
        has_call = yield from calls.read_calls(opening)
        if not has_call and opening[0] not in self._patterns.special_tokens:
            self._writer.content(opening[0])
        return has_call

    def _read_reasoning(self) -> Parsing[None]:
        self.is_reasoning = True
        self._writer.start_message()
        if (yield from self._scanner.read_until(self._patterns.reasoning_close, self._writer.reasoning)):
            self.is_reasoning = False
