"""From an answer's tokens to its text: incremental detokenization, stop strings, and the finished `Answer`."""

from collections.abc import Callable, Iterable, Iterator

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


def detokenize_stream(decode: Callable[[list[int]], str], prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Yields the text of `tokens` in pieces, none of which is empty."""
    detokenizer = Detokenizer(decode, prompt)
    for token in tokens:
        piece = detokenizer.add(token)
        if piece:
            yield piece
    piece = detokenizer.pending_text()
    if piece:
        yield piece


class StopStrings:
    """Ends a stream of text at its first stop string."""

    def __init__(self, stops: list[str]) -> None:
        self.stops = [stop for stop in stops if stop]
        self.held = ""  # text that may be the start of a stop string; once one is found, the text from there on
        self.has_stopped = False

    def add(self, piece: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        text = self.held + piece
        start = self._find_stop(text)
        if start is None:
            start = self._find_partial_stop(text)
        else:
            self.has_stopped = True
        self.held = text[start:]
        return text[:start]

    def _find_stop(self, text: str) -> int | None:
        """Returns the start of the stop string that ends first."""
        matches = []
        for stop in self.stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start))
        if not matches:
            return None
        _, start = min(matches)
        return start

    def _find_partial_stop(self, text: str) -> int:
        """Returns the start of the longest suffix that begins a stop string, or the text's length if none does."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self.stops):
                return start
        return len(text)


class AnswerText:
    """An answer's text as its tokens come, up to the first stop string."""

    def __init__(self, detokenizer: Detokenizer, stops: list[str], stop_tokens: frozenset[int]) -> None:
        self.detokenizer = detokenizer
        self.stops = StopStrings(stops)
        self.stop_tokens = stop_tokens

    @property
    def has_stopped(self) -> bool:
        return self.stops.has_stopped

    def add(self, tokens: list[int], is_last: bool, may_stop: bool = True) -> str:
        """Returns the new text. With the last tokens, that includes whatever was held back."""
        piece = "".join(self.detokenizer.add(token) for token in tokens if token not in self.stop_tokens)
        if is_last:
            piece += self.detokenizer.pending_text()
        if may_stop:
            piece = self.stops.add(piece)
        if is_last and not self.has_stopped:
            piece += self.stops.held
        return piece


class Answer(str):
    """The model's text, with its tokens and timings."""

    token_ids: list[int]  # with the stop token, if one ended it
    prompt_tokens: int
    finish_reason: str | None  # "stop" or "length"
    prompt_seconds: float  # the time to the first token
    tokens_per_second: float  # of decode: the first token comes from the prefill

    @classmethod
    def _of(cls, text: str, sequence: Sequence) -> "Answer":
        answer = cls(text)
        answer.token_ids = sequence.answer
        answer.prompt_tokens = sequence.num_prompt_tokens
        answer.finish_reason = sequence.finish_reason
        answer.prompt_seconds = sequence.first_token_at - sequence.created_at
        decode_tokens = len(answer.token_ids) - 1
        decode_seconds = sequence.last_token_at - sequence.first_token_at
        answer.tokens_per_second = decode_tokens / decode_seconds if decode_tokens else 1 / answer.prompt_seconds
        return answer

    @property
    def text(self) -> str:
        return str(self)

    @property
    def completion_tokens(self) -> int:
        return len(self.token_ids)
