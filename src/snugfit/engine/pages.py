"""Which pages of the cache are free."""

import heapq

from snugfit.kernels.interface import PAGE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PagePool:
    """Lends the lowest pages first: on a CPU, pages that are never touched take no memory."""

    def __init__(self, pages: int) -> None:
        self.free = list(range(pages))

    def grow(self, held: list[int], tokens: int) -> bool:
        """Extends `held` to hold that many tokens, or leaves it as it is and returns False."""
        missing = pages_for(tokens) - len(held)
        if missing > len(self.free):
            return False
        held.extend(heapq.heappop(self.free) for _ in range(missing))
        return True

    def release(self, held: list[int]) -> None:
        while held:
            heapq.heappush(self.free, held.pop())
