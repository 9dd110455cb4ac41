"""From a sequence's tokens to text, as they arrive and once they end."""

from collections.abc import Callable, Iterable, Iterator

from snugfit.engine.sequence import Sequence

_CONTEXT = 4  # tokens of the prompt that decide the first token's leading space


def pieces(decode: Callable[[list[int]], str], prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """A token's text depends on those before it, and one character can span several tokens."""
    shown, pending = prompt[-_CONTEXT:], []
    for token in tokens:
        pending.append(token)
        piece = decode(shown + pending)[len(decode(shown)) :]
        if piece and not piece.endswith("\ufffd"):
            yield piece
            shown, pending = pending, []
    if piece := decode(shown + pending)[len(decode(shown)) :]:
        yield piece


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
