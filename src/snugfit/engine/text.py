"""From an answer's tokens to its text: incremental detokenization, stop strings, and the finished `Answer`."""

from collections.abc import Callable, Iterable
from typing import Any

from snugfit.chat.parts import Parser, Part, PlainParser, text_of, tool_calls_of
from snugfit.engine.sequence import Sequence

_PREFIX_TOKENS = 4  # of the prompt, which decide whether the first token has a leading space
_MAX_PENDING_TOKENS = 32  # that have given no text, or no whole character
_REPLACEMENT_CHARACTER = "\ufffd"  # what part of a character decodes to


class Detokenizer:
    """A token's text depends on the tokens before it, and one character can span several tokens."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self.decode = decode
        self._pending: list[int] = []  # tokens whose text has not been returned
        self._prefix = [token for token in prompt[-_PREFIX_TOKENS:] if token >= 0]  # the tokens before those
        # A prefix that starts inside a character would spoil the bytes that follow.
        while self._prefix and decode(self._prefix).startswith(_REPLACEMENT_CHARACTER):
            del self._prefix[0]

    def add(self, token: int) -> str:
        """Returns the new text, which is empty until a character is complete."""
        self._pending.append(token)
        text = self.pending_text()
        is_incomplete = not text or text.endswith(_REPLACEMENT_CHARACTER)
        if is_incomplete and len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        if text:
            self._prefix = self._pending
        self._pending = []
        return text

    def pending_text(self) -> str:
        if not self._pending:
            return ""
        text = self.decode(self._prefix + self._pending)
        return text[len(self.decode(self._prefix)) :]


class StopStrings:
    """Ends a stream of text at its first stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.stops = [stop for stop in stops if stop]
        self.held = ""  # text that may be the start of a stop string
        self.found: str | None = None

    def add(self, piece: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        text = self.held + piece
        self.found = self._find_stop(text)
        start = text.find(self.found) if self.found else self._find_partial_stop(text)
        self.held = text[start:]
        return text[:start]

    def release(self) -> str:
        """Returns the held text, once no more can follow it."""
        held = self.held
        self.held = ""
        return held

    def _find_stop(self, text: str) -> str | None:
        """Returns the stop string that ends first."""
        matches = []
        for stop in self.stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if not matches:
            return None
        _, _, stop = min(matches)
        return stop

    def _find_partial_stop(self, text: str) -> int:
        """Returns the start of the longest suffix that begins a stop string, or the text's length if none does."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stops):
                return start
        return len(text)


class AnswerText:
    """An answer's parts as its tokens come. Stop strings are looked for in its text, and not in reasoning or calls."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        stops: Iterable[str],
        stop_tokens: frozenset[int],
        parser: Parser | None = None,
        max_calls: int | None = None,
    ) -> None:
        self.stops = StopStrings(stops)
        self.stop_tokens = stop_tokens
        self.has_stopped = False  # at a stop string, or before a call too many
        self.num_reasoning_tokens = 0
        self._detokenizer = detokenizer
        self._parser = parser or PlainParser()
        self._max_calls = max_calls
        self._num_calls = 0

    @property
    def is_reasoning(self) -> bool:
        return self._parser.is_reasoning

    def finish_reason(self, sequence_reason: str | None) -> str | None:
        reason = "stop" if self.has_stopped else sequence_reason
        return "tool_calls" if reason == "stop" and self._num_calls else reason

    def add(self, tokens: list[int], is_last: bool, may_stop: bool = True) -> list[Part]:
        """Returns the new parts. With the last tokens, that includes whatever was held back."""
        parsed = []
        for token in tokens:
            if token in self.stop_tokens:
                continue
            if self.is_reasoning:
                self.num_reasoning_tokens += 1
            parsed += self._parser.add(self._detokenizer.add(token), is_last=False)
        if is_last:
            parsed += self._parser.add(self._detokenizer.pending_text(), is_last=True)

        parts = []
        for part in parsed:
            if not self.has_stopped:
                parts += self._until_stop(part, may_stop)
        if is_last and not self.has_stopped:
            parts.append(Part("content", self.stops.release()))
        return [part for part in parts if part.text]

    def stops_at(self, token: int) -> bool:
        self.add([token], is_last=False)
        return self.has_stopped

    def _until_stop(self, part: Part, may_stop: bool) -> list[Part]:
        if part.kind == "content" and not self.stops.stops:
            return [part]
        if part.kind == "content" and may_stop:
            text = self.stops.add(part.text)
            self.has_stopped = self.stops.found is not None
            return [Part("content", text)]
        released = Part("content", self.stops.release())
        if part.kind == "call" and self._num_calls == self._max_calls:
            self.has_stopped = True
            return [released]
        if part.kind == "call":
            self._num_calls += 1
        return [released, part]


class Answer(str):
    """The model's text, with its tokens and timings."""

    token_ids: list[int]  # with the stop token, if one ended it
    prompt_tokens: int
    finish_reason: str | None  # "stop", "length" or "tool_calls"
    reasoning: str
    tool_calls: list[dict[str, Any]]  # in OpenAI's form
    prompt_seconds: float  # the time to the first token
    tokens_per_second: float  # of decode: the first token comes from the prefill

    @classmethod
    def _of(cls, parts: list[Part], sequence: Sequence, finish_reason: str | None) -> "Answer":
        answer = cls(text_of(parts, "content"))
        answer.reasoning = text_of(parts, "reasoning")
        answer.tool_calls = tool_calls_of(parts)
        answer.token_ids = sequence.answer
        answer.prompt_tokens = sequence.num_prompt_tokens
        answer.finish_reason = finish_reason
        answer.prompt_seconds = sequence.first_token_at - sequence.created_at
        decode_tokens = len(answer.token_ids) - 1
        decode_seconds = sequence.last_token_at - sequence.first_token_at
        answer.tokens_per_second = decode_tokens / decode_seconds if decode_tokens else 1 / answer.prompt_seconds
        return answer

    @property
    def text(self) -> str:
        return str(self)

    @property
    def message(self) -> dict[str, Any]:
        """The answer as the next turn of its chat."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message

    @property
    def completion_tokens(self) -> int:
        return len(self.token_ids)
