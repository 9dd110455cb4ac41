"""From records to windows of tokens: cut, never padded, and the same whatever the records' order."""

import hashlib
import heapq
import json
import random
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Protocol

from snugfit.data import Record

Window = list[int]


class Illustrated(list[int]):
    """A window with a place for each feature of its pictures."""

    pictures: list[str | bytes]
    last_feature: int


class Encoder(Protocol):
    start: list[int]

    def encode_record(self, record: Record) -> list[int]: ...


def shuffled_windows(
    records: Iterable[Record], encoder: Encoder, length: int, seed: int, most: int
) -> Iterator[Window]:
    """Windows of `most` records drawn by the seed: one from each, then the rest in turn, and short text last."""

    def rank(record: Record) -> bytes:
        return hashlib.blake2b(json.dumps([seed, record], sort_keys=True, default=str).encode()).digest()

    others, tails = [], []
    for record in heapq.nsmallest(most, records, key=rank):
        tokens = encoder.encode_record(record)
        if isinstance(tokens, Illustrated):  # never cut through a picture
            del tokens[tokens.last_feature + length :]
            yield tokens
            continue
        windows = cut(tokens, encoder.start, length)
        is_text = isinstance(record, str)  # a chat is used from its beginning, however short it is
        if windows and len(windows[-1]) < length and (is_text or len(windows) > 1):
            tails.append(windows.pop())
        if is_text:
            random.Random(rank(record)).shuffle(windows)
        yield from windows[:1]
        others.append(windows[1:])
    yield from (window for turn in zip_longest(*others) for window in turn if window)
    yield from tails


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
