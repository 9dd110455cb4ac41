"""Which pages of the cache are free."""

import heapq

from snugfit.placement.limits import pages_for


class PagePool:
    """Lends the lowest pages first: on a CPU, pages that are never touched take no memory."""

    def __init__(self, pages: int, most_held: int | None = None) -> None:
        self.free = list(range(pages))
        self.most_held = pages if most_held is None else most_held  # a sequence then uses its pages in turn

    def grow(self, held: list[int], tokens: int) -> bool:
        """Extends `held` to hold that many tokens, or leaves it as it is and returns False."""
        missing = min(pages_for(tokens), self.most_held) - len(held)
        if missing > len(self.free):
            return False
        held.extend(heapq.heappop(self.free) for _ in range(missing))
        return True

    def release(self, held: list[int]) -> None:
        while held:
            heapq.heappush(self.free, held.pop())
