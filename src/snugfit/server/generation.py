"""One choice of one request: its sequence, and the text that has been made of it so far."""

import asyncio
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from snugfit.engine.sampler import Logprob, logprobs_of
from snugfit.engine.sequence import Sequence
from snugfit.engine.text import AnswerText, Detokenizer
from snugfit.model.tokenizer import Tokenizer


@dataclass
class Delta:
    index: int
    text: str = ""
    scored: list[tuple[int, Logprob]] = field(default_factory=list)  # tokens, if scores were asked for
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.text, self.finish_reason = self.text + later.text, later.finish_reason
        self.scored += later.scored


Outbox = asyncio.Queue[Delta | Exception]


class Generation:
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        tokenizer: Tokenizer,
        stops: list[str],
        continues_text: bool,
        skip_special: bool,
    ) -> None:
        self.index, self.sequence, self.read = index, sequence, sequence.prompt_tokens
        decode = partial(tokenizer.decode, skip_special=skip_special)
        detokenizer = Detokenizer(decode, sequence.tokens if continues_text else [])
        self.text = AnswerText(detokenizer, stops, sequence.stop_tokens)
        self.prompt_scores: list[Logprob | None] = [None]  # nothing predicts the first token

    def score_prompt(self, alternatives: int) -> None:
        tokens, scores, length = self.sequence.tokens, self.prompt_scores, self.sequence.prompt_tokens

        def observe(start: int, logits: Tensor) -> None:
            following = tokens[start + 1 : min(length, start + 1 + len(logits))]
            found = logprobs_of(logits[: len(following)], [max(0, token) for token in following], alternatives)
            scores.extend(score if token >= 0 else None for token, score in zip(following, found, strict=True))

        self.sequence.observe = observe

    def news(self) -> Delta | Exception | None:
        """Since it was last asked. A stop string ends the sequence."""
        sequence, delta = self.sequence, Delta(self.index)
        if sequence.error:
            return sequence.error
        new, first = sequence.tokens[self.read :], self.read - sequence.prompt_tokens
        self.read = len(sequence.tokens)
        may_stop = self.read >= sequence.prompt_tokens + sequence.min_tokens
        delta.text = self.text.add(new, bool(sequence.finish_reason), may_stop)
        if self.text.has_stopped:
            sequence.finish_reason = "stop"
        delta.scored, delta.finish_reason = (
            list(zip(new, sequence.logprobs[first:], strict=False)),
            sequence.finish_reason,
        )
        return delta if new or delta.finish_reason else None
