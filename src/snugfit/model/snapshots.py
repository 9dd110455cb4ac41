"""Holds one rank's shard of each snapshot: the sliding-window pages and the state of a sequence at some position."""

from copy import deepcopy
from typing import Any, NamedTuple

import torch

from snugfit.architectures.mixers import MixerCache
from snugfit.config.constants import PAGE_SIZE
from snugfit.kernels.interface import KVCache
from snugfit.model.forward_context import ForwardContext
from snugfit.planner.costs import Costs


class SnapshotCopy(NamedTuple):
    """A copy between a sequence and a snapshot's slot. It is plain data, so that it can be sent to every rank."""

    slot: int
    sequence_id: int
    position: int  # at the end of a page
    sliding_pages: list[int]  # the sequence's


class SnapshotStore:
    """A snapshot's pages lie in each sliding-window layer's KV cache, after those of the running sequences.

    Every copy stays on its device, and the host waits for none.
    """

    def __init__(self, costs: Costs, sliding_caches: list[KVCache], context: ForwardContext) -> None:
        self.sliding_caches = sliding_caches
        self.context = context
        self.states: dict[int, Any] = {}  # by slot
        self._first_page = costs.sliding_pages * costs.cache_size.num_seqs
        self._pages_per_slot = costs.snapshot_pages

    def save(self, copy: SnapshotCopy) -> None:
        sequence_pages, slot_pages = self._last_pages(copy, self._pages_per_slot)
        self._copy_pages(sequence_pages, slot_pages)
        self.states.pop(copy.slot, None)  # freed before the next is made
        state = self.context.caches.get(copy.sequence_id)
        if isinstance(state, MixerCache):
            for key in state.pending:
                state.take_in_pending(key, copy.position)
        if state is not None:
            self.states[copy.slot] = self._clone(state)

    def restore(self, copy: SnapshotCopy) -> None:
        """Pages before the window are filled too. A kernel may read them with a weight of 0, so none may hold NaN."""
        sequence_pages, slot_pages = self._last_pages(copy, len(copy.sliding_pages))
        self._copy_pages(slot_pages, sequence_pages)
        self.context.caches.pop(copy.sequence_id, None)
        if copy.slot in self.states:
            self.context.caches[copy.sequence_id] = self._clone(self.states[copy.slot])

    def _last_pages(self, copy: SnapshotCopy, count: int) -> tuple[list[int], list[int]]:
        """Where the last pages before the position lie in the sequence and in the slot. Both reuse theirs in turn."""
        indices = range(copy.position // PAGE_SIZE)
        indices = indices[max(0, len(indices) - count) :]
        slot_start = self._first_page + copy.slot * self._pages_per_slot
        sequence_pages = [copy.sliding_pages[index % len(copy.sliding_pages)] for index in indices]
        slot_pages = [slot_start + index % self._pages_per_slot for index in indices]
        return sequence_pages, slot_pages

    def _copy_pages(self, sources: list[int], targets: list[int]) -> None:
        pages = torch.tensor([sources, targets], device="cpu")
        devices = {cache.keys.device for cache in self.sliding_caches}
        pages_on = {device: pages.to(device, non_blocking=True) for device in devices}
        for cache in self.sliding_caches:
            source, target = pages_on[cache.keys.device]
            cache.keys[:, target] = cache.keys[:, source]
            cache.values[:, target] = cache.values[:, source]

    def _clone(self, state: Any) -> Any:
        """A cache may refer to the model's config, which need not be copied. Pending tokens are left out."""
        config = self.context.config
        memo = {id(config): config}
        if isinstance(state, MixerCache):
            memo[id(state.pending)] = {}
        return deepcopy(state, memo)
