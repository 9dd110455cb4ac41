"""Log-probabilities, in the three formats that clients read."""

from functools import lru_cache
from typing import Any

from snugfit.checkpoint.llava import IMAGE_MARK
from snugfit.engine.logprobs import Logprob
from snugfit.engine.prompts import InputProcessor

ScoredTokens = list[tuple[int, Any]]  # each token with its Logprob, or None for a prompt's first token or an image's


class LogprobFormatter:
    def __init__(self, processor: InputProcessor) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        # Some tokenizers drop a first token's leading space, so each token is decoded after this one.
        self.anchor = self.tokenizer.encode_piece("a")[-1:]
        self.token_text = lru_cache(4096)(self._token_text)

    def for_chat(self, scored: ScoredTokens) -> dict[str, Any]:
        content = []
        for token, score in scored:
            entry = self._chat_entry(token, score.logprob)
            entry["top_logprobs"] = [self._chat_entry(other, logprob) for other, logprob in score.top_logprobs]
            content.append(entry)
        return {"content": content, "refusal": None}

    def for_completion(self, scored: ScoredTokens, offset: int) -> dict[str, Any]:
        """`offset` is where the first token starts in the choice's text."""
        texts = [self.token_text(token) for token, _ in scored]
        text_offsets = []
        for text in texts:
            text_offsets.append(max(0, offset))
            offset += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [score.logprob if score else None for _, score in scored],
            "top_logprobs": [self._completion_table(token, score) if score else None for token, score in scored],
            "text_offset": text_offsets,
        }

    def for_prompt(self, scored: ScoredTokens) -> list[dict[int, Any] | None]:
        """vLLM's prompt_logprobs."""
        return [self._prompt_table(token, score) if score else None for token, score in scored]

    def _chat_entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self.token_text(token), "logprob": logprob, "bytes": list(self._token_bytes(token))}

    def _completion_table(self, token: int, score: Logprob) -> dict[str, float]:
        table: dict[str, float] = {}
        for other, logprob in [*score.top_logprobs, (token, score.logprob)]:
            # Tokens that are parts of characters have the same text, and the likeliest keeps the entry.
            table.setdefault(self.token_text(other), logprob)
        return table

    def _prompt_table(self, token: int, score: Logprob) -> dict[int, Any]:
        table = {token: self._prompt_entry(token, score.logprob, score.rank)}
        for rank, (other, logprob) in enumerate(score.top_logprobs, 1):
            table[other] = self._prompt_entry(other, logprob, rank)
        return table

    def _prompt_entry(self, token: int, logprob: float, rank: int) -> dict[str, Any]:
        return {"logprob": logprob, "rank": rank, "decoded_token": self.token_text(token)}

    def _token_text(self, token: int) -> str:
        if token < 0:
            return IMAGE_MARK
        anchor_text = self.tokenizer.decode(self.anchor, skip_special=False)
        text = self.tokenizer.decode([*self.anchor, token], skip_special=False)
        return text[len(anchor_text) :]

    def _token_bytes(self, token: int) -> bytes:
        text = self.token_text(token)
        if "\ufffd" not in text:
            return text.encode()
        vocabulary = self.processor.grammars.vocabulary
        # llguidance keeps the byte 0xFF to mark special tokens, and decodes its token to nothing.
        return vocabulary.decode_bytes([token]) or b"\xff"
