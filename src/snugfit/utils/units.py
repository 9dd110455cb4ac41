"""Sizes and times: as people write and read them, and in whole steps."""

import re
from collections.abc import Sequence

from snugfit.utils.errors import InputError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)(?:([kmgt])(i?b|i?)|(b))?", re.IGNORECASE)


def parse_sizes(value: str | float | Sequence[str | float], flag: str, max_count: int | None = None) -> list[int]:
    """Commas or spaces separate them. A bare number is GiB; GB is decimal, and GiB and G are binary."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    sizes: list[int] = []
    for word in re.split(r"[,\s]+", re.sub(r"\s+(?=[a-z])", "", text.strip(), flags=re.IGNORECASE)):
        if not (match := _SIZE.fullmatch(word)) or (max_count and len(sizes) == max_count):
            raise InputError(f"{flag} {text}: give a size such as 7GiB, 900MiB or 1.5, which is in GiB.")
        power = 0 if match[4] else "kmgt".index((match[2] or "g").lower()) + 1
        sizes.append(int(float(match[1]) * (1000 if (match[3] or "").lower() == "b" else 1024) ** power))
    return sizes


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def format_duration(seconds: float) -> str:
    """In one unit, as more would claim a precision that no estimate has."""
    for name, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {name}"
    return f"{max(2, seconds):.0f} seconds"


def format_size(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
