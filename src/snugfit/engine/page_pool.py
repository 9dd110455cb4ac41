"""Allocates the pages of the KV cache, and keeps full ones for prefix caching."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable

from snugfit.config.constants import pages_for


class PagePool:
    """Each page is free, in use, or evictable: unused, but still in the prefix cache.

    Methods take a sequence's page table, and change it in place.
    """

    def __init__(self, num_pages: int, max_pages_per_seq: int | None = None) -> None:
        self.num_pages = num_pages
        # A sliding-window sequence that reaches this many pages overwrites them in turn.
        self.max_pages_per_seq = num_pages if max_pages_per_seq is None else max_pages_per_seq
        # A heap, so that the lowest pages go first: on a CPU, pages that are never touched take no memory.
        self.free_pages = list(range(num_pages))
        self.evictable_pages = OrderedDict[int, None]()  # least recently used first
        self._ref_counts = Counter[int]()
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def num_available_pages(self) -> int:
        return len(self.free_pages) + len(self.evictable_pages)

    def allocate(self, page_table: list[int], num_tokens: int) -> bool:
        """Extends the page table to hold that many tokens, or leaves it as it is and returns False."""
        num_new_pages = min(pages_for(num_tokens), self.max_pages_per_seq) - len(page_table)
        if num_new_pages <= 0:
            return True
        if num_new_pages > self.num_available_pages:
            return False
        for _ in range(num_new_pages):
            page = heapq.heappop(self.free_pages) if self.free_pages else self._evict()
            self._append(page_table, page)
        return True

    def reuse_prefix(self, page_table: list[int], page_hashes: Iterable[bytes]) -> None:
        """Appends cached pages up to the first miss. They can be shared because they are full, and so never written."""
        for page_hash in page_hashes:
            page = self._page_by_hash.get(page_hash)
            if page is None:
                return
            self.evictable_pages.pop(page, None)
            self._append(page_table, page)

    def cache_page(self, page: int, page_hash: bytes) -> None:
        """It takes the place of an unused page of the same tokens, which would be evicted before the pages after it."""
        if page in self._hash_by_page:
            return
        older = self._page_by_hash.get(page_hash)
        if older is not None:
            if older not in self.evictable_pages:
                return
            self.uncache([older])
        self._page_by_hash[page_hash] = page
        self._hash_by_page[page] = page_hash

    def uncache(self, pages: list[int]) -> None:
        for page in pages:
            if page in self._hash_by_page:
                del self._page_by_hash[self._hash_by_page.pop(page)]
            if page in self.evictable_pages:
                del self.evictable_pages[page]
                heapq.heappush(self.free_pages, page)

    def free(self, page_table: list[int], keep: int = 0) -> None:
        """Frees all but the first `keep` pages."""
        while len(page_table) > keep:
            page = page_table.pop()  # from the end, so that the start of a prompt is evicted last
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            if page in self._hash_by_page:
                self.evictable_pages[page] = None
            else:
                heapq.heappush(self.free_pages, page)

    def _evict(self) -> int:
        page, _ = self.evictable_pages.popitem(last=False)
        page_hash = self._hash_by_page.pop(page)
        del self._page_by_hash[page_hash]
        return page

    def _append(self, page_table: list[int], page: int) -> None:
        self._ref_counts[page] += 1
        page_table.append(page)
