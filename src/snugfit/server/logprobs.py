"""Scores, in the three shapes that clients read."""

from functools import lru_cache
from itertools import accumulate
from typing import Any

from snugfit.checkpoint.llava import IMAGE_MARK
from snugfit.engine.prompts import InputProcessor
from snugfit.engine.sampler import Logprob

Scored = list[tuple[int, Any]]  # tokens, each with its Score or None


class LogprobFormatter:
    def __init__(self, prompts: InputProcessor) -> None:
        self.prompts, self.tokenizer = prompts, prompts.tokenizer
        self.anchor = self.tokenizer.encode_piece("a")[-1:]  # some tokenizers drop a first token's space
        self.text = lru_cache(4096)(self._text)

    def for_chat(self, scored: Scored) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self.text(token), "logprob": logprob, "bytes": list(self._bytes(token))}

        return {
            "content": [
                entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top_logprobs]}
                for token, score in scored
            ]
        }

    def for_completion(self, scored: Scored, offset: int) -> dict[str, Any]:
        def table(token: int, score: Logprob) -> dict[str, float]:
            found: dict[str, float] = {}
            for other, logprob in [*score.top_logprobs, (token, score.logprob)]:
                found.setdefault(self.text(other), logprob)  # parts of characters are spelt alike
            return found

        texts = [self.text(token) for token, _ in scored]
        return {
            "tokens": texts,
            "token_logprobs": [score and score.logprob for _, score in scored],
            "top_logprobs": [score and table(token, score) for token, score in scored],
            "text_offset": [max(0, start) for start in accumulate(map(len, texts), initial=offset)][:-1],
        }

    def for_prompt(self, scored: Scored) -> list[dict[int, Any] | None]:
        """vLLM's prompt_logprobs."""

        def table(token: int, score: Logprob) -> dict[int, Any]:
            ranked = [
                (token, score.logprob, score.rank),
                *((*other, n) for n, other in enumerate(score.top_logprobs, 1)),
            ]
            return {one: {"logprob": p, "rank": rank, "decoded_token": self.text(one)} for one, p, rank in ranked}

        return [score and table(token, score) for token, score in scored]

    def _text(self, token: int) -> str:
        if token < 0:
            return IMAGE_MARK
        return self.tokenizer.decode([*self.anchor, token], False)[len(self.tokenizer.decode(self.anchor, False)) :]

    def _bytes(self, token: int) -> bytes:
        text = self.text(token)
        if "\ufffd" not in text:
            return text.encode()
        # llguidance keeps the byte 0xFF to mark special tokens, and decodes its token to nothing.
        return self.prompts.grammars.vocabulary.decode_bytes([token]) or b"\xff"
