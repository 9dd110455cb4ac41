"""Chooses the tokens of each step: continuous batching, with prompts in chunks."""

from collections import deque

from snugfit.engine.pages import PagePool
from snugfit.engine.sequence import Sequence


class Scheduler:
    """First come, first served. When the cache is full the newest sequence waits, and is computed again later.

    The pool must be able to hold any one sequence, so the oldest always makes progress.
    """

    def __init__(self, pool: PagePool, rings: PagePool, max_sequences: int, step_tokens: int) -> None:
        self.pool, self.rings = pool, rings  # for layers that see everything, and for sliding ones
        self.max_sequences = max_sequences
        self.step_tokens = step_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
        self.pool.release(sequence.pages)
        self.rings.release(sequence.ring)
        sequence.cached = 0

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Sequences, each with the position that this step takes it to."""
        self._make_room()
        self._admit()
        step, room = [], self.step_tokens
        for sequence in self.running:
            if count := min(len(sequence.tokens) - sequence.cached, room):
                step.append((sequence, sequence.cached + count))
                room -= count
        return step

    def _make_room(self) -> None:
        for sequence in list(self.running):
            while sequence in self.running and not self._grow(sequence):
                newest = self.running[-1]
                self.remove(newest)
                self.waiting.appendleft(newest)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_sequences:
            if not self._grow(self.waiting[0]):
                self.pool.release(self.waiting[0].pages)
                return
            self.running.append(self.waiting.popleft())

    def _grow(self, sequence: Sequence) -> bool:
        tokens = len(sequence.tokens)
        return self.pool.grow(sequence.pages, tokens) and self.rings.grow(sequence.ring, tokens)
