"""Samples records and splits them into token windows. None is padded, and the records' order does not matter."""

import hashlib
import heapq
import json
import random
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from snugfit.data.chats import Record, ToolChat
from snugfit.data.lengths import shortened
from snugfit.data.shelf import Shelf, temporary_shelf

Window = list[int]

_LAST_ROUND = sys.maxsize


class MultimodalWindow(list[int]):
    """A window with one placeholder token for each feature of its images."""

    images: list[str | bytes]
    text: str  # that it was made of, with a mark for each image
    last_feature: int
    position_ids: list[list[int]] | None  # with M-RoPE, each token's position on each axis
    parts: list[list[range]] | None  # for each image, the positions of the parts that can be encoded alone


class Encoder(Protocol):
    start: list[int]  # the tokens that begin every record, such as BOS

    def encode_record(self, record: Record) -> list[int]: ...


class _Drawn(NamedTuple):
    """An entry of a min-heap whose top is the drawn record with the highest hash."""

    negated_hash: int
    number: int  # tells equal records apart
    digest: bytes


def shuffled_windows(
    records: Iterable[Record], encoder: Encoder, length: int, seed: int, max_records: int
) -> Iterator[Window]:
    """Yields the windows of `max_records` records that the seed draws.

    They come in rounds, each with one window from every record, so that any prefix covers many records.
    Windows of leftover tokens, which are shorter than `length`, come last.
    """
    with temporary_shelf() as drawn, temporary_shelf() as later_rounds:
        short_records = (part for record in records for part in shortened(record))
        _draw(short_records, seed, max_records, drawn)
        for position, record in enumerate(drawn):
            tokens = encoder.encode_record(record)
            if isinstance(tokens, MultimodalWindow):  # it stays one window, so that no image is split
                del tokens[tokens.last_feature + length :]
                yield tokens
                continue
            windows = _split_into_windows(tokens, encoder.start, length)
            is_text = isinstance(record, str)
            # A chat is used from its beginning, however short it is, so its first window is never put off.
            if windows and len(windows[-1]) < length and (is_text or len(windows) > 1):
                later_rounds.put(_LAST_ROUND, position, windows.pop())
            if is_text:
                random.Random(_seeded_hash(record, seed)).shuffle(windows)
            yield from windows[:1]
            for round_number, window in enumerate(windows[1:]):
                later_rounds.put(round_number, position, window)
        yield from later_rounds


def _draw(records: Iterable[Record], seed: int, max_records: int, shelf: Shelf) -> None:
    """Leaves on the shelf the `max_records` records with the lowest hashes, in the order of their hashes."""
    heap: list[_Drawn] = []
    for number, record in enumerate(records):
        digest = _seeded_hash(record, seed)
        entry = _Drawn(-int.from_bytes(digest), number, digest)
        if len(heap) < max_records:
            heapq.heappush(heap, entry)
        elif entry.negated_hash > heap[0].negated_hash:
            dropped = heapq.heapreplace(heap, entry)
            shelf.remove(dropped.digest, dropped.number)
        else:
            continue
        shelf.put(digest, number, record)


def _seeded_hash(record: Record, seed: int) -> bytes:
    content = [seed, record, record.tools] if isinstance(record, ToolChat) else [seed, record]
    serialized = json.dumps(content, sort_keys=True, default=str)
    return hashlib.blake2b(serialized.encode()).digest()


def _split_into_windows(tokens: list[int], start: list[int], length: int) -> list[Window]:
    """`tokens` begins with `start`, and so does each window."""
    stride = length - len(start)
    return [start + tokens[first : first + stride] for first in range(len(start), len(tokens), stride)]


def take_tokens(windows: Iterator[Window], tokens: int) -> list[Window]:
    """Takes whole windows until they hold at least `tokens` tokens, or none is left."""
    taken = []
    while tokens > 0:
        window = next(windows, None)
        if not window:
            break
        taken.append(window)
        tokens -= len(window)
    return taken
