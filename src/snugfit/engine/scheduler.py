"""Chooses the tokens of each step: continuous batching, with prompts in chunks."""

from collections import deque

from snugfit.config.constants import PAGE
from snugfit.engine.page_pool import PagePool
from snugfit.engine.sequence import Sequence


class Scheduler:
    """First come, first served. When the cache is full the newest sequence waits, and is computed again later.

    The pool must be able to hold any one sequence, so the oldest always makes progress.
    """

    def __init__(self, pool: PagePool, rings: PagePool, max_sequences: int, step_tokens: int) -> None:
        self.pool, self.rings = pool, rings  # for layers that see everything, and for sliding ones
        self.max_sequences = max_sequences
        self.step_tokens = step_tokens
        self.shares_prefixes = not rings.most_held  # a ring has forgotten how its sequence began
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
        step, room, sights = [], self.step_tokens, 1  # all wait while the tower works
        for sequence in self.running:
            unseen = sequence.unseen
            if (end := min(len(sequence.tokens), sequence.cached + room, *unseen[sights:])) > sequence.cached:
                step.append((sequence, end))
                room, sights = room - end + sequence.cached, sights - sum(start < end for start in unseen)
        return step

    def computed(self, sequence: Sequence, end: int) -> None:
        for index in range(sequence.cached // PAGE, end // PAGE) if self.shares_prefixes else ():
            self.pool.remember(sequence.pages[index], sequence.page_key(index))
        sequence.cached = end

    def grow(self, sequence: Sequence, beyond: int = 0) -> bool:
        tokens = len(sequence.tokens) + beyond
        return self.pool.grow(sequence.pages, tokens) and self.rings.grow(sequence.ring, tokens)

    def _make_room(self) -> None:
        for sequence in list(self.running):
            while sequence in self.running and not self.grow(sequence):
                self.remove(newest := self.running[-1])
                self.waiting.appendleft(newest)
                self.preemptions += 1

    def _admit(self) -> None:
        """Only while the step has room, so that a later sequence can reuse what an earlier one computes."""
        room = self.step_tokens - sum(len(sequence.tokens) - sequence.cached for sequence in self.running)
        while room > 0 and self.waiting and len(self.running) < self.max_sequences:
            sequence = self.waiting[0]
            if self.shares_prefixes:
                self.pool.reuse(sequence.pages, map(sequence.page_key, range(sequence.skippable // PAGE)))
            sequence.cached = len(sequence.pages) * PAGE
            if not self.grow(sequence):
                self._release(sequence)
                return
            if not sequence.answer:
                sequence.reused = sequence.cached
            room -= len(sequence.tokens) - sequence.cached
            self.running.append(self.waiting.popleft())

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        self.rings.release(sequence.ring)
        sequence.cached, sequence.features = 0, {}
