"""Chooses the tokens of each step: continuous batching with chunked prefill, prefix caching and preemption."""

from bisect import bisect_left
from collections import deque
from collections.abc import Set

from snugfit.config.constants import PAGE_SIZE
from snugfit.config.engine_config import SchedulerConfig
from snugfit.engine.page_pool import PagePool
from snugfit.engine.sequence import Sequence
from snugfit.engine.snapshot_pool import SnapshotPool, will_snapshot_prefix
from snugfit.model.forward_context import ScheduledSequence

_ENCODER_BUDGET = 1  # images in a step, since every sequence waits while the vision encoder runs


class Scheduler:
    """First come, first served. When the KV cache is full, the newest sequence is preempted and later recomputed.

    Prefill and decode are not separate phases: a step computes the tokens that a sequence does not yet have in the
    KV cache, as far as the token budget goes. The pool must be able to hold any one sequence, so that the oldest
    always makes progress.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        pool: PagePool,
        sliding_pool: PagePool,
        enable_prefix_caching: bool,
        snapshots: SnapshotPool | None = None,
    ) -> None:
        self.max_num_seqs = config.max_num_seqs
        self.max_batched_tokens = config.max_batched_tokens
        self.enable_prefix_caching = enable_prefix_caching
        self.pool = pool  # for full-attention layers
        self.sliding_pool = sliding_pool  # for sliding-window layers
        self.snapshots = snapshots  # where cached pages alone do not let a sequence go on from a prefix
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        sequence.is_active = True
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Frees the sequence's pages. Removing it twice does no harm."""
        sequence.is_active = False
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._free(sequence)

    def schedule(self, unchecked_pages: Set[int] = frozenset()) -> dict[Sequence, ScheduledSequence]:
        """Returns the sequences of the next step, each with the tokens to compute.

        The step in flight fills `unchecked_pages`. It may yet turn out to give NaN, so none reuses them until it ends.
        """
        self._allocate_running()
        self._admit_waiting(unchecked_pages)

        scheduled = {}
        token_budget = self.max_batched_tokens
        encoder_budget = _ENCODER_BUDGET
        for sequence in self.running:
            start = sequence.num_computed_tokens
            end = min(sequence.num_tokens, start + token_budget)
            for pause in sequence.snapshot_positions:
                if start < pause < end:
                    end = pause
            image_starts = sequence.unencoded_image_starts()
            if len(image_starts) > encoder_budget:
                end = min(end, image_starts[encoder_budget])
            if end > start:
                scheduled[sequence] = sequence.scheduled_until(end)
                token_budget -= end - start
                encoder_budget -= bisect_left(image_starts, end)
        return scheduled

    def allocate(self, sequence: Sequence, num_draft_tokens: int = 0) -> bool:
        """Gives the sequence pages for all its tokens. Returns False if the KV cache is too full."""
        num_tokens = sequence.num_tokens + num_draft_tokens
        if not self.pool.allocate(sequence.pages, num_tokens):
            return False
        return self.sliding_pool.allocate(sequence.sliding_pages, num_tokens)

    def mark_computed(self, sequence: Sequence, end: int) -> None:
        """Notes that the tokens before `end` are in the KV cache. Pages that are now full join the prefix cache."""
        if self.enable_prefix_caching:
            for index in range(sequence.num_computed_tokens // PAGE_SIZE, end // PAGE_SIZE):
                self.pool.cache_page(sequence.pages[index], sequence.page_hash(index))
        sequence.num_computed_tokens = end
        if self.snapshots:
            self.snapshots.save_if_due(sequence)

    def uncache(self, pages: list[int]) -> None:
        self.pool.uncache(pages)
        if self.snapshots:
            self.snapshots.clear()

    def preempt_all(self) -> None:
        while self.running:
            self._preempt(self.running[-1])

    def _allocate_running(self) -> None:
        index = 0
        while index < len(self.running):
            if self.allocate(self.running[index]):
                index += 1
            else:
                self._preempt(self.running[-1])  # which may be this one

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._free(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _admit_waiting(self, unchecked_pages: Set[int]) -> None:
        """Stops when the token budget is spent, so that a later sequence can reuse the prefix of an earlier one."""
        if not self.waiting:
            return
        token_budget = self.max_batched_tokens
        for sequence in self.running:
            token_budget -= sequence.num_tokens - sequence.num_computed_tokens

        while token_budget > 0 and self.waiting and len(self.running) < self.max_num_seqs:
            sequence = self.waiting[0]
            if sequence.pending_row is not None:  # it was preempted, and its last token is still on the device
                return
            num_shared_tokens = self._reuse_cached_prefix(sequence) if self.enable_prefix_caching else 0
            awaits_snapshot = any(will_snapshot_prefix(running, sequence) for running in self.running)
            awaits_check = not unchecked_pages.isdisjoint(sequence.pages)
            if awaits_snapshot or awaits_check or not self.allocate(sequence):
                self._free(sequence)
                return
            if self.snapshots:
                self.snapshots.begin(sequence, num_shared_tokens)
            if not sequence.answer:  # what a preempted sequence finds again is no cache hit
                sequence.num_cached_tokens = sequence.num_computed_tokens
            token_budget -= len(sequence.tokens) - sequence.num_computed_tokens
            self.running.append(self.waiting.popleft())

    def _reuse_cached_prefix(self, sequence: Sequence) -> int:
        """Returns how many of its tokens are in cached pages. Those after the last snapshot are computed again."""
        max_pages = sequence.max_cached_tokens // PAGE_SIZE
        self.pool.reuse_prefix(sequence.pages, map(sequence.page_hash, range(max_pages)))
        num_shared_tokens = len(sequence.pages) * PAGE_SIZE
        if self.snapshots:
            position = self.snapshots.last_position(sequence, num_shared_tokens)
            self.pool.free(sequence.pages, keep=position // PAGE_SIZE)
        sequence.num_computed_tokens = len(sequence.pages) * PAGE_SIZE
        return num_shared_tokens

    def _free(self, sequence: Sequence) -> None:
        self.pool.free(sequence.pages)
        self.sliding_pool.free(sequence.sliding_pages)
        sequence.num_computed_tokens = 0
        sequence.encoder_cache = {}
