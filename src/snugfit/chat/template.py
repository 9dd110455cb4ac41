"""All that is known of one chat template. Each fact is found when it is first needed."""

import json
import logging
from collections.abc import Container
from functools import cached_property

from snugfit.chat import probes
from snugfit.chat.answer_format import COMMON_CALLS, COMMON_REASONING, AnswerFormat, ReasoningFormat
from snugfit.chat.answer_parser import AnswerParser, AnswerPatterns, AnswerStart
from snugfit.chat.derive import TurnWriter, derive_calls, derive_reasoning
from snugfit.chat.effort import EffortLevels
from snugfit.chat.markup import pieces
from snugfit.chat.parts import Parser, tool_calls_of
from snugfit.chat.probes import Render
from snugfit.chat.support import TemplateSupport

log = logging.getLogger(__name__)


class ChatTemplate:
    def __init__(self, render: Render, source: str, vocabulary: Container[str]) -> None:
        self._render = render
        self._source = source
        self.vocabulary = vocabulary  # the added tokens

    @cached_property
    def support(self) -> TemplateSupport:
        return TemplateSupport.of(self._render)

    @cached_property
    def efforts(self) -> EffortLevels:
        return EffortLevels.of(self._render, self._source)

    @cached_property
    def answer_format(self) -> AnswerFormat:
        reasoning = derive_reasoning(self._writer) or self._common_reasoning()
        derived = AnswerFormat(reasoning, derive_calls(self._writer, reasoning))
        parser = AnswerParser(AnswerPatterns(derived, probes.TOOLS), AnswerStart())
        if derived.calls and self.is_read_by(parser):
            return derived
        if self.support.calls:
            log.warning("The chat template writes tool calls in a form that cannot be derived from it.")
        return AnswerFormat(reasoning)

    def is_read_by(self, parser: Parser) -> bool:
        """The round trip: whether what the template writes for a call is read back as that call."""
        parts = parser.add(self._writer.calls(probes.ARGUMENTS), is_last=True)
        functions = [call["function"] for call in tool_calls_of(parts)]
        return functions == [{"name": probes.TOOL_NAME, "arguments": json.dumps(probes.ARGUMENTS)}]

    def call_starts(self, tool_names: list[str]) -> list[str]:
        """What the model's calls to these tools begin with. Empty if they are bare JSON."""
        calls = self.answer_format.calls
        if not calls:
            known = [common.open for common in COMMON_CALLS if common.open in self.vocabulary]
            return known or [COMMON_CALLS[0].open]
        if not calls.open:
            return []
        first_piece = pieces(calls.open.strip())[0]
        before_name, has_name, _ = calls.open.partition(probes.TOOL_NAME)
        if first_piece in self.vocabulary:
            starts = [first_piece]
        elif has_name:
            starts = [before_name + name for name in tool_names]
        else:
            starts = [calls.open]
        if self.answer_format.has_harmony_channels:
            starts.append("<|channel|>commentary")
        return starts

    @property
    def call_example(self) -> str:
        """For a model whose template does not tell it of its tools."""
        if not self.answer_format.calls:
            return '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'
        text = self._writer.calls({"KEY": "VALUE"}).removesuffix(self._writer.end_of_turn)
        return text.replace(probes.TOOL_NAME, "NAME").strip()

    @cached_property
    def _writer(self) -> TurnWriter:
        return TurnWriter(self._render, self.support.calls)

    def _common_reasoning(self) -> ReasoningFormat | None:
        for reasoning in COMMON_REASONING:
            is_in_source = reasoning.open in self._source or reasoning.close in self._source
            if is_in_source or reasoning.close in self.vocabulary:
                return reasoning
        return None
