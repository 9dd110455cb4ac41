"""Derives a model's answer format from what its chat template writes for an assistant's turn."""

from typing import Any

import regex

from snugfit.chat import probes
from snugfit.chat.answer_format import JsonCalls, NamedCalls, ReasoningFormat
from snugfit.chat.literal_arguments import LiteralArguments
from snugfit.chat.markup import TAG, common_prefix, pieces
from snugfit.chat.probes import ARGUMENTS, FIRST_KEY, FIRST_VALUE, SECOND_KEY, SECOND_VALUE, TOOL_NAME, Render
from snugfit.chat.support import CallSupport
from snugfit.chat.tagged_arguments import TaggedArguments, ValueTags
from snugfit.data import Message

_NUMBER = 271828
_MARKUP_VALUE = "probe<&\n>value"  # which a template may wrap, as in CDATA
_NAME_MEMBER = regex.compile(rf'"(\w+)"\s*:\s*"{TOOL_NAME}"')
_ARGUMENTS_MEMBER = regex.compile(rf'"(\w+)"\s*:\s*\{{\s*"{FIRST_KEY}"')
_LITERAL_START = regex.compile(r"""[({]\s*["']?\Z""")


class TurnWriter:
    """Gives the text that a template writes after the user's question."""

    def __init__(self, render: Render, support: CallSupport | None) -> None:
        self._render = render
        self.support = support
        self.generation_prompt = self._after_question([], add_generation_prompt=True)
        self.answer = self.turn(probes.ANSWER)
        self.end_of_turn = self.answer.partition(probes.ANSWER_TEXT)[2]

    def turn(self, message: Message) -> str:
        return self._after_question([message], add_generation_prompt=False)

    def calls(self, *each_arguments: dict[str, Any]) -> str:
        """A turn with these calls, from where it differs from a turn with text."""
        if not self.support:
            return ""
        text = self.turn(self.support.probe_turn(*each_arguments))
        header = common_prefix(text, self.answer)
        if text.startswith(self.generation_prompt) and self.answer.startswith(self.generation_prompt):
            header = max(header, self.generation_prompt, key=len)  # it may end inside a piece, as "Assistant:" does
        return text.removeprefix(header.rstrip())

    def _after_question(self, messages: list[Message], add_generation_prompt: bool) -> str:
        switches = dict.fromkeys(probes.THINKING_SWITCHES, True)
        text = self._render([probes.QUESTION, *messages], add_generation_prompt, tools=probes.TOOLS, **switches)
        return text.rpartition(probes.QUESTION_TEXT)[2]


def derive_reasoning(writer: TurnWriter) -> ReasoningFormat | None:
    text = writer.turn(probes.ANSWER | probes.THOUGHT)
    if probes.THOUGHT_TEXT not in text and writer.support:  # some keep only the reasoning that led to a call
        text = writer.turn(writer.support.probe_turn(ARGUMENTS) | probes.THOUGHT)
    before, _, after = text.partition(probes.THOUGHT_TEXT)
    close = regex.match(rf"\s*(?:{TAG.pattern})", after)
    tags_before = list(TAG.finditer(before))
    if not close or not tags_before:
        return None

    opening = before.removeprefix(common_prefix(before, writer.generation_prompt, writer.answer)).rstrip()
    if not opening:  # every turn has it
        opening = before[tags_before[-1].start() :].rstrip()
    if probes.ANSWER_TEXT not in after:
        return ReasoningFormat(opening, close[0])
    bridge = after[close.end() :].partition(probes.ANSWER_TEXT)[0]
    resume = _repeated_header(bridge, writer.generation_prompt) if bridge.strip() else bridge
    return ReasoningFormat(opening, close[0], resume, content_open=bridge.removeprefix(resume))


def _repeated_header(bridge: str, generation_prompt: str) -> str:
    """The start of the bridge that opens a new message, as the generation prompt does."""
    header = bridge
    while not generation_prompt.endswith(header):
        header = header[:-1]
    return header


def derive_calls(writer: TurnWriter, reasoning: ReasoningFormat | None) -> JsonCalls | NamedCalls | None:
    text = _without_reasoning_markup(writer.calls(ARGUMENTS), reasoning)
    if not all(word in text for word in (TOOL_NAME, FIRST_KEY, FIRST_VALUE, SECOND_KEY, SECOND_VALUE)):
        return None
    head = text.partition(FIRST_KEY)[0]
    tail = text.partition(SECOND_VALUE)[2]

    name_member = _NAME_MEMBER.search(text)
    arguments_member = _ARGUMENTS_MEMBER.search(text)
    if name_member and arguments_member:
        opening = head.partition("{")[0].strip().removesuffix("[").strip()
        return JsonCalls(opening, "".join(TAG.findall(tail)), name_member[1], arguments_member[1])

    if TOOL_NAME not in head:  # arguments cannot be typed or streamed before their tool is known
        return None
    arguments: LiteralArguments | TaggedArguments
    literal_start = _LITERAL_START.search(head)
    if literal_start:
        quote = regex.split(r"[:=]\s*", _between(text, FIRST_KEY, FIRST_VALUE), maxsplit=1)[-1]
        arguments = LiteralArguments(raw_quote="" if quote in ('"', "'") else quote)
        before_key = literal_start[0]
        after_value = regex.split(r"(?<=[)}])", tail, maxsplit=1)[0]
    else:
        separator = _between(text, FIRST_VALUE, SECOND_KEY)
        after_value = common_prefix(separator, tail).rstrip()
        before_key = separator.removeprefix(after_value).lstrip()
        closing = pieces(tail.removeprefix(after_value).strip())
        if not (after_value and before_key and closing):
            return None
        arguments = TaggedArguments(before_key, _value_tags(writer, before_key), call_close=closing[0])

    two_calls = writer.calls(ARGUMENTS, ARGUMENTS)
    between = _between(two_calls, SECOND_VALUE, FIRST_KEY)
    if TOOL_NAME not in between:
        between = ""
    if between:  # some templates close a list of calls only if it has several
        tail = two_calls.rpartition(SECOND_VALUE)[2]
    return NamedCalls(
        open=head.removesuffix(before_key),
        between=between.removeprefix(after_value).removesuffix(before_key),
        close=tail.removeprefix(after_value),
        arguments=arguments,
    )


def _value_tags(writer: TurnWriter, key_open: str) -> tuple[ValueTags, ...]:
    def tags_around(value: Any) -> tuple[str, str]:
        text = writer.calls(ARGUMENTS | {FIRST_KEY: value})
        opening = _between(text, FIRST_KEY, str(value))
        closing = _between(text, str(value), SECOND_KEY).removesuffix(key_open).rstrip()
        return opening, closing

    of_string = tags_around(FIRST_VALUE)
    of_number = tags_around(_NUMBER)
    of_markup = tags_around(_MARKUP_VALUE)
    if of_string == of_number:
        found = [ValueTags(*of_string)]
    else:
        found = [ValueTags(*of_string, is_string=True), ValueTags(*of_number, is_string=False)]
    if of_markup != of_string:
        found.append(ValueTags(*of_markup, is_string=True))
    usable = [tags for tags in found if tags.open and tags.close]
    return tuple(sorted(usable, key=lambda tags: -len(tags.open)))


def _without_reasoning_markup(text: str, reasoning: ReasoningFormat | None) -> str:
    """A template may write an empty thought, or an empty message, before the calls."""
    if reasoning:
        for markup in (reasoning.open, reasoning.close, reasoning.resume):
            if text.lstrip().startswith(markup.strip()) and markup.strip():
                text = text.lstrip().removeprefix(markup.strip())
    return text


def _between(text: str, first: str, second: str) -> str:
    """Empty unless the text has both, in that order."""
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else ""
