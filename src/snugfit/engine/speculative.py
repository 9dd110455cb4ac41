"""Proposes draft tokens for speculative decoding, from a draft model, an MTP layer or prompt lookup.

Draft tokens only save steps: every token is still sampled from the target model's logits.
"""

from dataclasses import dataclass, field, replace
from itertools import accumulate
from weakref import WeakKeyDictionary

from snugfit.config.engine_config import SchedulerConfig
from snugfit.engine.model_runner import ModelRunner
from snugfit.engine.mtp import MTPDrafter, MTPRunner
from snugfit.engine.prompt_lookup import PromptLookup
from snugfit.engine.scheduler import Scheduler
from snugfit.engine.sequence import Sequence
from snugfit.kernels.cpu.layers import has_fast_bfloat16
from snugfit.model.forward_context import ScheduledSequence
from snugfit.planner.obstacles import long_rope_obstacle
from snugfit.utils.errors import InputError

_MAX_AUTO_DRAFT_TOKENS = 15
# On a CPU, what one more token adds to a step of one token. In an MoE it also reads other experts.
_DENSE_TOKEN_COST = 0.2
_MOE_TOKEN_COST = 0.45
_SURE_MATCH = 0.5  # a match that is this likely to go on takes the place of an MTP layer's drafts


@dataclass(frozen=True)
class Proposer:
    config: SchedulerConfig
    vocab_size: int  # of the target model
    has_state: bool
    draft: ModelRunner | None = None
    mtp: MTPDrafter | None = None
    token_cost: float = 0.0  # as a fraction of a step of one token. At 0, every match is proposed.
    _lookups: WeakKeyDictionary[Sequence, PromptLookup] = field(default_factory=WeakKeyDictionary)

    @classmethod
    def of(cls, runner: ModelRunner, config: SchedulerConfig, draft: ModelRunner | None) -> "Proposer | None":
        spec = runner.spec
        if not runner.can_rewind:
            return None
        mtp = None
        if isinstance(draft, MTPRunner):
            mtp = MTPDrafter(runner, draft)
            draft = None
        passes_long_rope = long_rope_obstacle(spec, runner.cache_size.max_model_len) is not None
        if config.num_draft_tokens:
            if passes_long_rope:
                limit = spec.long_rope_threshold
                raise InputError(
                    f"With this model's long RoPE, speculative decoding needs --max-model-len {limit} or less."
                )
            return cls(config, spec.vocab_size, spec.has_state, draft, mtp)
        if not config.auto_draft_tokens or passes_long_rope or not (mtp or _are_tokens_cheap(runner)):
            return None
        # It takes only the rows of logits that the plan has for sequences that are not there.
        num_seqs = runner.placement.max_num_seqs
        if num_seqs == 1:
            return None
        config = replace(config, max_num_seqs=num_seqs, num_draft_tokens=min(_MAX_AUTO_DRAFT_TOKENS, num_seqs - 1))
        is_moe = any(block.moe for block in spec.blocks)
        token_cost = _MOE_TOKEN_COST if is_moe else _DENSE_TOKEN_COST
        return cls(config, spec.vocab_size, spec.has_state, mtp=mtp, token_cost=token_cost)

    def propose(self, batch: dict[Sequence, ScheduledSequence], scheduler: Scheduler) -> dict[Sequence, list[int]]:
        """Returns draft tokens for the sequences that will sample a token in this step."""
        counts = self._max_counts(batch)
        if self.draft:
            return self._run_draft_model(self.draft, batch, _with_pages(counts, scheduler))

        # A draft token pays if it is likelier to be accepted than its cost is to that of the step's mean token.
        num_tokens = sum(len(scheduled.tokens) for scheduled in batch.values())
        mean_cost = (1 + (num_tokens - 1) * self.token_cost) / num_tokens
        token_cost = self.token_cost / mean_cost
        mtp_count = 0
        if self.mtp:
            mtp_count = self.mtp.best_count(token_cost) if token_cost else self.config.num_draft_tokens
        min_probability = max(token_cost, _SURE_MATCH) if mtp_count else token_cost

        proposals = {}
        mtp_counts = {}
        for sequence, count in counts.items():
            tokens = self._look_up(sequence, count, min_probability)
            if tokens and len(tokens) >= min(count, mtp_count):
                if scheduler.allocate(sequence, len(tokens)):
                    proposals[sequence] = tokens
            elif len(batch[sequence].tokens) == 1:
                mtp_counts[sequence] = min(count, mtp_count)
        if self.mtp and mtp_count:
            proposals |= self.mtp.propose(_with_pages(mtp_counts, scheduler))
        elif self.mtp:
            self.mtp.probe(list(mtp_counts))
        return proposals

    def _look_up(self, sequence: Sequence, count: int, min_probability: float) -> list[int]:
        if sequence not in self._lookups:
            self._lookups[sequence] = PromptLookup()
        return self._lookups[sequence].propose(sequence.tokens, count, min_probability)

    def _max_counts(self, batch: dict[Sequence, ScheduledSequence]) -> dict[Sequence, int]:
        """Divides what is left of the step's budgets evenly."""
        sampling = [sequence for sequence, scheduled in batch.items() if scheduled.end == len(sequence.tokens)]
        num_scheduled_tokens = sum(len(scheduled.tokens) for scheduled in batch.values())
        if self.has_state and num_scheduled_tokens > len(batch):  # what is kept for rewinding grows with a prefill
            return {}
        token_budget = self.config.max_batched_tokens - num_scheduled_tokens
        logit_budget = self.config.max_logit_rows - len(batch)
        budget = min(token_budget, logit_budget)

        counts = {}
        for sequence in sampling:
            tokens_left = sequence.max_tokens - len(sequence.answer) - 1  # the step yields one without any draft
            count = min(self.config.num_draft_tokens, budget // len(sampling), tokens_left)
            if count > 0:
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


def _with_pages(counts: dict[Sequence, int], scheduler: Scheduler) -> dict[Sequence, int]:
    return {sequence: count for sequence, count in counts.items() if scheduler.allocate(sequence, count)}


def _as_text(scheduled: ScheduledSequence, vocab_size: int) -> ScheduledSequence:
    """The draft model has no images or adapters, and its vocabulary may be padded less than the target's."""
    tokens = [token if 0 <= token < vocab_size else 0 for token in scheduled.tokens]
    return replace(scheduled, tokens=tokens, position_ids=None, adapter=0)


def _are_tokens_cheap(runner: ModelRunner) -> bool:
    """They are on the native kernels. On a GPU, drafting would end the overlap of steps."""
    inventory = runner.device_map.costs.inventory
    if runner.head_is_on_gpu or runner.placement.config.model.dtype:
        return False
    layers = [parameter for block in inventory.blocks for parameter in block.items if parameter.is_linear]
    are_quantized = [layer.is_quantized for layer in layers]
    # On older CPUs, a float layer takes a slower path for more than a few tokens.
    return any(are_quantized) if has_fast_bfloat16() else all(are_quantized)
