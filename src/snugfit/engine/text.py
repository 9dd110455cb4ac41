"""From a sequence's tokens to text, as they arrive and once they end."""

from collections.abc import Callable, Iterable, Iterator

from snugfit.engine.sequence import Sequence

_CONTEXT = 4  # tokens of the prompt that decide the first token's leading space
_MAX_PENDING = 32  # tokens that make no text, or no whole character


class Detokenizer:
    """A token's text depends on those before it, and one character can span several tokens."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self.decode, self.shown = decode, [token for token in prompt[-_CONTEXT:] if token >= 0]
        while self.shown and decode(self.shown).startswith("\ufffd"):  # it would spoil the bytes that follow
            del self.shown[0]
        self.pending: list[int] = []

    def add(self, token: int) -> str:
        self.pending.append(token)
        piece = self.rest()
        if len(self.pending) < _MAX_PENDING and (not piece or piece.endswith("\ufffd")):
            return ""
        self.shown, self.pending = self.pending if piece else self.shown, []
        return piece

    def rest(self) -> str:
        return self.decode(self.shown + self.pending)[len(self.decode(self.shown)) :] if self.pending else ""


def pieces(decode: Callable[[list[int]], str], prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    detokenizer = Detokenizer(decode, prompt)
    yield from filter(None, map(detokenizer.add, tokens))
    yield from filter(None, [detokenizer.rest()])


class StopStrings:
    """Holds back what may be the start of one."""

    def __init__(self, stops: list[str]) -> None:
        self.stops, self.held, self.has_stopped = [stop for stop in stops if stop], "", False

    def add(self, piece: str) -> str:
        text = self.held + piece
        if found := [(place + len(stop), place) for stop in self.stops if (place := text.find(stop)) >= 0]:
            self.held, self.has_stopped = text[min(found)[1] :], True
            return text[: min(found)[1]]
        start = next((n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self.stops)), len(text))
        self.held = text[start:]
        return text[:start]


class AnswerText:
    """An answer's text as its tokens come, up to the first stop string."""

    def __init__(self, detokenizer: Detokenizer, stops: list[str], stop_tokens: frozenset[int]) -> None:
        self.detokenizer, self.stops, self.stop_tokens = detokenizer, StopStrings(stops), stop_tokens

    @property
    def has_stopped(self) -> bool:
        return self.stops.has_stopped

    def add(self, tokens: list[int], is_last: bool, may_stop: bool = True) -> str:
        piece = "".join(self.detokenizer.add(token) for token in tokens if token not in self.stop_tokens)
        piece += self.detokenizer.rest() if is_last else ""
        piece = self.stops.add(piece) if may_stop else piece
        return piece + self.stops.held if is_last and not self.has_stopped else piece


class Answer(str):
    """The model's text, with how it was made."""

    token_ids: list[int]  # with the stop token, if one ended it
    prompt_tokens: int
    finish_reason: str | None  # "stop" or "length"
    prompt_seconds: float  # until the first token
    tokens_per_second: float  # after the first token, which the prompt's pass yields

    @classmethod
    def _of(cls, text: str, sequence: Sequence) -> "Answer":
        answer = cls(text)
        answer.token_ids = sequence.answer
        answer.prompt_tokens = sequence.prompt_tokens
        answer.finish_reason = sequence.finish_reason
        answer.prompt_seconds = sequence.first_token_at - sequence.created_at
        later_tokens, later_seconds = len(answer.token_ids) - 1, sequence.last_token_at - sequence.first_token_at
        answer.tokens_per_second = later_tokens / later_seconds if later_tokens else 1 / answer.prompt_seconds
        return answer

    @property
    def text(self) -> str:
        return str(self)

    @property
    def completion_tokens(self) -> int:
        return len(self.token_ids)
