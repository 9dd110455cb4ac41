"""Parses and formats sizes and times."""

import re
from collections.abc import Sequence

from snugfit.utils.errors import InputError

_SIZE = re.compile(r"(?P<number>\d+\.?\d*|\.\d+)(?P<unit>[kmgt]i?b?|b)?", re.IGNORECASE)
_SPACE_BEFORE_UNIT = re.compile(r"\s+(?=[a-z])", re.IGNORECASE)
_POWERS = {"b": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_DECIMAL_UNITS = ("kb", "mb", "gb", "tb")


def parse_sizes(value: str | float | Sequence[str | float], flag: str, max_count: int | None = None) -> list[int]:
    """Parses sizes that commas or spaces separate, into bytes.

    A bare number is GiB. GB is decimal, and GiB and G are binary.
    """
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    words = re.split(r"[,\s]+", _SPACE_BEFORE_UNIT.sub("", text.strip()))
    too_many = max_count and len(words) > max_count
    sizes = []
    for word in words:
        match = _SIZE.fullmatch(word)
        if not match or too_many:
            raise InputError(f"{flag} {text}: give a size such as 7GiB, 900MiB or 1.5, which is in GiB.")
        unit = (match["unit"] or "GiB").lower()
        base = 1000 if unit in _DECIMAL_UNITS else 1024
        sizes.append(int(float(match["number"]) * base ** _POWERS[unit[0]]))
    return sizes


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def format_duration(seconds: float) -> str:
    """Uses one unit, since more would claim a precision that no estimate has."""
    for name, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {name}"
    return f"{max(2, seconds):.0f} seconds"


def format_size(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
