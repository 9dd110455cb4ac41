"""The markup in which a model writes its reasoning and its tool calls."""

from dataclasses import dataclass

from snugfit.chat.literal_arguments import LiteralArguments
from snugfit.chat.tagged_arguments import TaggedArguments


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str
    resume: str = ""  # follows `close`: whitespace, or the header of the model's next message
    content_open: str = ""  # comes before the text, in a model that writes on channels

    @property
    def markup(self) -> list[str]:
        return [self.open, self.close, self.resume, self.content_open]

    def is_open_in(self, text: str) -> bool:
        return text.rfind(self.open.strip()) > text.rfind(self.close.strip())


@dataclass(frozen=True)
class JsonCalls:
    """A call is one object, as in `<tool_call>{"name": "f", "arguments": {}}</tool_call>`."""

    open: str
    close: str = ""
    name_key: str = "name"
    arguments_key: str = "arguments"

    @property
    def markup(self) -> list[str]:
        return [self.open, self.close]


@dataclass(frozen=True)
class NamedCalls:
    """The markup names the tool, as in `[TOOL_CALLS]f[ARGS]{}`. Here it has the probe's name."""

    open: str  # up to the first call's arguments
    between: str  # from one call's arguments to the next's
    close: str
    arguments: LiteralArguments | TaggedArguments

    @property
    def markup(self) -> list[str]:
        return [self.open, self.between, self.close, *self.arguments.markup]


@dataclass(frozen=True)
class AnswerFormat:
    reasoning: ReasoningFormat | None = None
    calls: JsonCalls | NamedCalls | None = None

    @property
    def has_harmony_channels(self) -> bool:
        return self.reasoning is not None and self.reasoning.content_open == "<|channel|>final<|message|>"

    @property
    def markup(self) -> list[str]:
        """All that an answer is searched for."""
        markup = [text for form in (self.reasoning, self.calls, *COMMON_CALLS) if form for text in form.markup]
        if self.has_harmony_channels:
            markup.append("<|constrain|>")
        return markup


# Templates that leave reasoning or calls out of earlier turns do not show their form. These are the common ones.
COMMON_REASONING = (
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
)
COMMON_CALLS = (
    JsonCalls("<tool_call>", "</tool_call>"),
    JsonCalls("<|tool_call|>", "<|/tool_call|>"),
    JsonCalls("[TOOL_CALLS]"),
    JsonCalls("<|python_tag|>"),
    JsonCalls("functools"),
)
