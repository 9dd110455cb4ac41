"""Chooses the tokens of each step: continuous batching, with prompts in chunks."""

from collections import deque

from snugfit.config.constants import PAGE_SIZE
from snugfit.config.engine_config import (
    SchedulerConfig,
)
from snugfit.engine.page_pool import PagePool
from snugfit.engine.sequence import Sequence


class Scheduler:
    """First come, first served. When the cache is full the newest sequence waits, and is computed again later.

    The pool must be able to hold any one sequence, so the oldest always makes progress.
    """

    def __init__(
        self, config: SchedulerConfig, pool: PagePool, sliding_pool: PagePool, enable_prefix_caching: bool
    ) -> None:
        self.pool, self.sliding_pool = pool, sliding_pool  # for layers that see everything, and for sliding ones
        self.config = config
        self.enable_prefix_caching = enable_prefix_caching
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
        self._release(sequence)

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Sequences, each with the position that this step takes it to."""
        self._make_room()
        self._admit()
        step, room, multimodal_items = [], self.config.max_batched_tokens, 1  # all wait while the tower works
        for sequence in self.running:
            unseen = sequence.unencoded_starts
            if (
                end := min(len(sequence.tokens), sequence.num_computed_tokens + room, *unseen[multimodal_items:])
            ) > sequence.num_computed_tokens:
                step.append((sequence, end))
                room, multimodal_items = (
                    room - end + sequence.num_computed_tokens,
                    multimodal_items - sum(start < end for start in unseen),
                )
        return step

    def computed(self, sequence: Sequence, end: int) -> None:
        for index in (
            range(sequence.num_computed_tokens // PAGE_SIZE, end // PAGE_SIZE) if self.enable_prefix_caching else ()
        ):
            self.pool.remember(sequence.pages[index], sequence.page_key(index))
        sequence.num_computed_tokens = end

    def grow(self, sequence: Sequence, beyond: int = 0) -> bool:
        tokens = len(sequence.tokens) + beyond
        return self.pool.grow(sequence.pages, tokens) and self.sliding_pool.grow(sequence.sliding_pages, tokens)

    def _make_room(self) -> None:
        for sequence in list(self.running):
            while sequence in self.running and not self.grow(sequence):
                self.remove(newest := self.running[-1])
                self.waiting.appendleft(newest)
                self.preemptions += 1

    def _admit(self) -> None:
        """Only while the step has room, so that a later sequence can reuse what an earlier one computes."""
        room = self.config.max_batched_tokens - sum(
            len(sequence.tokens) - sequence.num_computed_tokens for sequence in self.running
        )
        while room > 0 and self.waiting and len(self.running) < self.config.max_num_seqs:
            sequence = self.waiting[0]
            if self.enable_prefix_caching:
                self.pool.reuse(sequence.pages, map(sequence.page_key, range(sequence.skippable // PAGE_SIZE)))
            sequence.num_computed_tokens = len(sequence.pages) * PAGE_SIZE
            if not self.grow(sequence):
                self._release(sequence)
                return
            if not sequence.answer:
                sequence.num_cached_tokens = sequence.num_computed_tokens
            room -= len(sequence.tokens) - sequence.num_computed_tokens
            self.running.append(self.waiting.popleft())

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        self.sliding_pool.release(sequence.sliding_pages)
        sequence.num_computed_tokens, sequence.features = 0, {}
