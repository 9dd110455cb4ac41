"""Proposes draft tokens for speculative decoding, from a draft model or by n-gram lookup.

Draft tokens only save steps: every token is still sampled from the target model's logits.
"""

from array import array
from dataclasses import dataclass, replace
from itertools import accumulate

from snugfit.config.engine_config import SchedulerConfig
from snugfit.engine.model_runner import ModelRunner
from snugfit.engine.scheduler import Scheduler
from snugfit.engine.sequence import Sequence
from snugfit.model.forward_context import ScheduledSequence

_NGRAM_SIZES = (4, 3, 2)  # in the order in which they are tried


@dataclass(frozen=True)
class Proposer:
    config: SchedulerConfig
    vocab_size: int  # of the target model
    draft: ModelRunner | None

    def propose(self, batch: dict[Sequence, ScheduledSequence], scheduler: Scheduler) -> dict[Sequence, list[int]]:
        """Returns draft tokens for the sequences that will sample a token in this step."""
        counts = self._allocate_draft_tokens(batch, scheduler)
        if self.draft:
            return self._run_draft_model(self.draft, batch, counts)
        return {sequence: ngram_lookup(sequence.tokens, count) for sequence, count in counts.items()}

    def _allocate_draft_tokens(
        self, batch: dict[Sequence, ScheduledSequence], scheduler: Scheduler
    ) -> dict[Sequence, int]:
        """Divides what is left of the step's budgets evenly, and returns the counts that the KV cache has pages for."""
        sampling = [sequence for sequence, scheduled in batch.items() if scheduled.end == len(sequence.tokens)]
        num_scheduled_tokens = sum(len(scheduled.tokens) for scheduled in batch.values())
        token_budget = self.config.max_batched_tokens - num_scheduled_tokens
        logit_budget = self.config.max_logit_rows - len(batch)
        budget = min(token_budget, logit_budget)

        counts = {}
        for sequence in sampling:
            tokens_left = sequence.max_tokens - len(sequence.answer) - 1  # the step yields one without any draft
            count = min(self.config.num_draft_tokens, budget // len(sampling), tokens_left)
            if count > 0 and scheduler.allocate(sequence, num_draft_tokens=count):
                counts[sequence] = count
        return counts

    def _run_draft_model(
        self, draft: ModelRunner, batch: dict[Sequence, ScheduledSequence], counts: dict[Sequence, int]
    ) -> dict[Sequence, list[int]]:
        """The draft model computes every step too, with the target's page tables. So it needs no scheduler."""
        draft_tokens: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
        batch = {sequence: _as_text(scheduled, draft.vocab_size) for sequence, scheduled in batch.items()}
        while batch:
            ends = accumulate(len(scheduled.tokens) for scheduled in batch.values())
            last_rows = [end - 1 for end in ends]
            tokens = draft.forward(list(batch.values()), last_rows)[:, : self.vocab_size].argmax(1).tolist()

            next_batch = {}
            for (sequence, scheduled), token in zip(batch.items(), tokens, strict=True):
                if sequence in counts and len(draft_tokens[sequence]) < counts[sequence]:
                    draft_tokens[sequence].append(token)
                    next_batch[sequence] = replace(scheduled, tokens=[token], start=scheduled.end)
            batch = next_batch
        return draft_tokens


def _as_text(scheduled: ScheduledSequence, vocab_size: int) -> ScheduledSequence:
    """The draft model has no images or adapters, and its vocabulary may be padded less than the target's."""
    tokens = [token if 0 <= token < vocab_size else 0 for token in scheduled.tokens]
    return replace(scheduled, tokens=tokens, position_ids=None, adapter=0)


def ngram_lookup(tokens: list[int], count: int) -> list[int]:
    """Finds the sequence's last n-gram earlier in it, and proposes the `count` tokens that followed there."""
    packed = array("i", tokens)
    token_size = packed.itemsize
    data = packed.tobytes()  # bytes.rfind is far faster than a loop over tokens
    for ngram_size in _NGRAM_SIZES:
        ngram = data[-ngram_size * token_size :]
        offset = data.rfind(ngram, 0, -token_size)
        if offset >= 0 and offset % token_size == 0:
            start = offset // token_size + ngram_size
            following = tokens[start : start + count]
            proposal = (following * count)[:count]  # a match near the end is a repetition, which goes on
            return [max(0, token) for token in proposal]  # image tokens are negative
    return []
