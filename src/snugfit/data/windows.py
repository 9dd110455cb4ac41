"""From records to windows of tokens: cut, never padded, and the same whatever the records' order."""

import hashlib
import heapq
import json
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Protocol

from snugfit.data.chats import Record, ToolChat
from snugfit.data.lengths import shortened
from snugfit.data.shelf import Shelf, temporary_shelf

Window = list[int]

_LAST_TURN = sys.maxsize


class MultimodalWindow(list[int]):
    """A window with a place for each feature of its pictures."""

    images: list[str | bytes]
    last_feature: int


class Encoder(Protocol):
    start: list[int]

    def encode_record(self, record: Record) -> list[int]: ...


def shuffled_windows(
    records: Iterable[Record], encoder: Encoder, length: int, seed: int, max_records: int
) -> Iterator[Window]:
    """Windows of `max_records` records drawn by the seed: one from each, then the rest in turn, and short text last."""
    with temporary_shelf() as drawn, temporary_shelf() as later:
        _draw((part for record in records for part in shortened(record)), seed, max_records, drawn)
        for position, record in enumerate(drawn):
            tokens = encoder.encode_record(record)
            if isinstance(tokens, MultimodalWindow):  # never cut through a picture
                del tokens[tokens.last_feature + length :]
                yield tokens
                continue
            windows = cut(tokens, encoder.start, length)
            is_text = isinstance(record, str)  # a chat is used from its beginning, however short it is
            if windows and len(windows[-1]) < length and (is_text or len(windows) > 1):
                later.put(_LAST_TURN, position, windows.pop())
            if is_text:
                random.Random(_rank(record, seed)).shuffle(windows)
            yield from windows[:1]
            for turn, window in enumerate(windows[1:]):
                later.put(turn, position, window)
        yield from later


def _draw(records: Iterable[Record], seed: int, max_records: int, shelf: Shelf) -> None:
    """Leaves on the shelf the `max_records` records of lowest rank."""
    highest_first: list[tuple[int, int, bytes]] = []
    for number, record in enumerate(records):
        rank = _rank(record, seed)
        entry = (-int.from_bytes(rank), number, rank)
        if len(highest_first) < max_records:
            heapq.heappush(highest_first, entry)
        elif entry[0] > highest_first[0][0]:
            _, dropped_number, dropped_rank = heapq.heapreplace(highest_first, entry)
            shelf.remove(dropped_rank, dropped_number)
        else:
            continue
        shelf.put(rank, number, record)


def _rank(record: Record, seed: int) -> bytes:
    content = [seed, record, record.tools] if isinstance(record, ToolChat) else [seed, record]
    return hashlib.blake2b(json.dumps(content, sort_keys=True, default=str).encode()).digest()


def cut(tokens: list[int], start: list[int], length: int) -> list[Window]:
    """`tokens` begins with `start`, and so does each window."""
    step = length - len(start)
    return [start + tokens[first : first + step] for first in range(len(start), len(tokens), step)]


def take_tokens(windows: Iterator[Window], tokens: int) -> list[Window]:
    taken = []
    while tokens > 0 and (window := next(windows, None)):
        taken.append(window)
        tokens -= len(window)
    return taken
