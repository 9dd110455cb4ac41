"""Speculative decoding. A guess only saves a step: every token is still drawn from the model's own logits."""

from array import array
from dataclasses import dataclass, replace
from itertools import accumulate

from snugfit.config.engine_config import (
    SchedulerConfig,
)
from snugfit.engine.model_runner import ModelRunner, ScheduledSequence
from snugfit.engine.scheduler import Scheduler
from snugfit.engine.sequence import Sequence

_MATCHES = (4, 3, 2)  # tokens at a sequence's end that are looked for earlier in it


@dataclass(frozen=True)
class Proposer:
    config: SchedulerConfig
    vocab_size: int
    draft: ModelRunner | None

    def propose(self, work: dict[Sequence, ScheduledSequence], scheduler: Scheduler) -> dict[Sequence, list[int]]:
        """For those that this step brings to their end. They get only what the step has to spare."""
        ending = [sequence for sequence, item in work.items() if item.end == len(sequence.tokens)]
        spare = min(
            self.config.max_logit_rows - len(work),
            self.config.max_batched_tokens - sum(len(item.tokens) for item in work.values()),
        )
        counts = {}
        for sequence in ending:
            count = min(
                self.config.num_draft_tokens, spare // len(ending), sequence.max_tokens - len(sequence.answer) - 1
            )
            if count > 0 and scheduler.grow(sequence, count):
                counts[sequence] = count
        if self.draft:
            return self._drafted(self.draft, work, counts)
        return {sequence: ngram_lookup(sequence.tokens, count) for sequence, count in counts.items()}

    def _drafted(
        self, draft: ModelRunner, work: dict[Sequence, ScheduledSequence], counts: dict[Sequence, int]
    ) -> dict[Sequence, list[int]]:
        """The draft takes every step too, in pages of the same numbers. So it needs no scheduler of its own."""
        guesses: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
        while work:
            lasts = [end - 1 for end in accumulate(len(item.tokens) for item in work.values())]
            tokens = draft.forward(list(work.values()), lasts)[:, : self.vocab_size].argmax(1).tolist()
            work = {
                sequence: replace(item, tokens=[token], start=item.end)
                for (sequence, item), token in zip(work.items(), tokens, strict=True)
                if sequence in counts and len(guesses[sequence]) < counts[sequence]
            }
            for sequence, item in work.items():
                guesses[sequence] += item.tokens
        return guesses


def ngram_lookup(tokens: list[int], count: int) -> list[int]:
    """What followed the last time that the sequence read as it now ends."""
    text, size = (packed := array("i", tokens)).tobytes(), packed.itemsize
    for length in _MATCHES:
        if (place := text.rfind(text[-length * size :], 0, -size)) >= 0 and place % size == 0:
            following = tokens[place // size + length :][:count]
            return [max(0, token) for token in following * count][:count]  # a repeat goes on repeating
    return []
