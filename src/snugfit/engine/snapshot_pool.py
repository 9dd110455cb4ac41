"""Decides where a sequence's sliding-window pages and state are kept for prefix caching, and which to evict.

Full-attention pages can be reused up to any page. Sliding windows and recurrent state are overwritten as a sequence
goes on, so a prefix is reused only up to a position at which they were copied: a snapshot.
"""

from collections import OrderedDict
from dataclasses import dataclass

from snugfit.config.constants import PAGE_SIZE
from snugfit.engine.sequence import Sequence
from snugfit.model.snapshots import SnapshotCopy

_REWRITTEN_TOKENS = 16  # at a prompt's end, which the next turn may lack: templates drop such as an empty thought
_MIN_SHARED_TOKENS = 4 * PAGE_SIZE  # that a snapshot where two prompts part must save


@dataclass
class _Snapshot:
    slot: int
    rolling_for: int | None = None  # the id of the sequence whose next snapshot replaces it
    restored_by: int | None = None
    is_shared: bool = False  # whether several prompts go on from it


class SnapshotPool:
    """An LRU cache of snapshots, each under the hash of the page that it ends.

    A sequence leaves one near its prompt's end, and one where its prompt parts from an earlier one, as after a system
    prompt. A third rolls on with each page that ends a step, and so comes to rest near the answer's end.

    It holds no tensors. The model runner makes the copies, between two steps.
    """

    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self._snapshots = OrderedDict[bytes, _Snapshot]()  # the next to be evicted first
        self._free_slots = list(reversed(range(num_slots)))
        self._saves: list[SnapshotCopy] = []
        self._restores: list[SnapshotCopy] = []

    def last_position(self, sequence: Sequence, end: int) -> int:
        """The last position up to `end` at which the sequence's tokens have a snapshot, or 0."""
        for position in range(_page_start(end), 0, -PAGE_SIZE):
            if _key(sequence, position) in self._snapshots:
                return position
        return 0

    def begin(self, sequence: Sequence, num_shared_tokens: int) -> None:
        """Restores an admitted sequence, and plans its snapshots. An earlier prompt began with its shared tokens."""
        start = sequence.num_computed_tokens
        if start:
            self._restore(sequence)

        prompt_end = _page_start(min(sequence.num_prompt_tokens - _REWRITTEN_TOKENS, sequence.max_cached_tokens))
        positions = {prompt_end}
        if start + _MIN_SHARED_TOKENS <= num_shared_tokens < prompt_end:
            positions.add(num_shared_tokens)
        for item in sequence.multimodal_items:
            if item.positions.start < prompt_end < item.positions.stop:  # a step may be unable to stop in an image
                positions.add(_page_start(item.positions.start))
        sequence.snapshot_positions = sorted(position for position in positions if position > start)

    def save_if_due(self, sequence: Sequence) -> None:
        """Call it whenever `num_computed_tokens` has grown."""
        position = sequence.num_computed_tokens
        is_planned = position in sequence.snapshot_positions
        # A single slot is better spent on the prompt, which the next turn is surer to repeat.
        may_roll = self.num_slots > 1 and sequence.max_tokens > 0
        if not is_planned and (position % PAGE_SIZE or not may_roll):
            return

        key = _key(sequence, position)
        if key not in self._snapshots:
            slot = self._take_slot(sequence)
            self._snapshots[key] = _Snapshot(slot, rolling_for=sequence.id)
            self._saves.append(_copy(sequence, slot))
        self._snapshots.move_to_end(key)
        if is_planned:
            self._snapshots[key].rolling_for = None
            self._snapshots[key].is_shared |= position != sequence.snapshot_positions[-1]
            self._demote_last_turn(sequence)

    def take_copies(self) -> tuple[list[SnapshotCopy], list[SnapshotCopy]]:
        """The saves that the last step left, and the restores that the next one needs."""
        copies = (self._saves, self._restores)
        self._saves = []
        self._restores = []
        return copies

    def clear(self) -> None:
        self._snapshots.clear()
        self._free_slots = list(reversed(range(self.num_slots)))
        self.take_copies()

    def _restore(self, sequence: Sequence) -> None:
        key = _key(sequence, sequence.num_computed_tokens)
        self._snapshots.move_to_end(key)
        snapshot = self._snapshots[key]
        self._restores.append(_copy(sequence, snapshot.slot))
        if snapshot.rolling_for == sequence.id:  # it was preempted
            return
        snapshot.rolling_for = None
        snapshot.is_shared |= snapshot.restored_by not in (None, sequence.id)
        snapshot.restored_by = sequence.id

    def _take_slot(self, sequence: Sequence) -> int:
        for key, snapshot in self._snapshots.items():
            if snapshot.rolling_for == sequence.id:
                return self._snapshots.pop(key).slot
        if self._free_slots:
            return self._free_slots.pop()
        _, evicted = self._snapshots.popitem(last=False)
        return evicted.slot

    def _demote_last_turn(self, sequence: Sequence) -> None:
        """The snapshot that a chat went on from is evicted first, once the chat has a later one."""
        for key, snapshot in list(self._snapshots.items()):
            if snapshot.restored_by == sequence.id and not snapshot.is_shared:
                self._snapshots.move_to_end(key, last=False)


def will_snapshot_prefix(running: Sequence, waiting: Sequence) -> bool:
    """Whether the running sequence is about to leave a snapshot that spares the waiting one some tokens."""
    start = max(running.num_computed_tokens, waiting.num_computed_tokens)
    return any(
        start < position <= waiting.max_cached_tokens and _key(running, position) == _key(waiting, position)
        for position in running.snapshot_positions
    )


def _page_start(position: int) -> int:
    return position - position % PAGE_SIZE


def _key(sequence: Sequence, position: int) -> bytes:
    return sequence.page_hash(position // PAGE_SIZE - 1)


def _copy(sequence: Sequence, slot: int) -> SnapshotCopy:
    return SnapshotCopy(slot, sequence.id, sequence.num_computed_tokens, list(sequence.sliding_pages))
