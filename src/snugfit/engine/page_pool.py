"""Who holds each page of the cache, and which pages are remembered for prompts that begin alike."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable

from snugfit.config.constants import pages_for


class PagePool:
    """Lends the lowest pages first: on a CPU, pages that are never touched take no memory."""

    def __init__(self, pages: int, max_pages_per_seq: int | None = None) -> None:
        self.size, self.free = pages, list(range(pages))
        self.max_pages_per_seq = (
            pages if max_pages_per_seq is None else max_pages_per_seq
        )  # a sequence then uses its pages in turn
        self.holders = Counter[int]()
        self.idle = OrderedDict[int, None]()  # remembered, held by none, and longest so first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def grow(self, held: list[int], tokens: int) -> bool:
        """Extends `held` to hold that many tokens, or leaves it as it is and returns False."""
        missing = min(pages_for(tokens), self.max_pages_per_seq) - len(held)
        if missing > self.available:
            return False
        for _ in range(missing):
            if self.free:
                page = heapq.heappop(self.free)
            else:
                page = self.idle.popitem(last=False)[0]
                del self._page_of[self._key_of.pop(page)]
            self._lend(page, held)
        return True

    def reuse(self, held: list[int], keys: Iterable[bytes]) -> None:
        """Lends the remembered pages that these keys begin with. They are full, so no one writes to them."""
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                return
            self.idle.pop(page, None)
            self._lend(page, held)

    def remember(self, page: int, key: bytes) -> None:
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, held: list[int]) -> None:
        while held:  # from the end, so that a prompt's start is forgotten last
            self.holders[page := held.pop()] -= 1
            if not self.holders[page]:
                del self.holders[page]
                if page in self._key_of:
                    self.idle[page] = None
                else:
                    heapq.heappush(self.free, page)

    def _lend(self, page: int, held: list[int]) -> None:
        self.holders[page] += 1
        held.append(page)
