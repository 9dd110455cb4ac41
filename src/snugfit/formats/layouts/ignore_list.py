"""Compares the `ignore` list of a compressed-tensors config with what is stored."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from snugfit.formats.layouts.compressed_tensors import matches
from snugfit.formats.layouts.entry import Entry
from snugfit.formats.layouts.names import is_router, is_vision, layer_key, usual_names
from snugfit.formats.layouts.roles import role_of

_BLOCK_INDEX = re.compile(r"\.(\d+)\.")


class IgnoreCheck(NamedTuple):
    stale_patterns: list[str]  # that match no float layer
    unlisted_floats: list[str]  # the float linear layers that no pattern matches


def check_ignore_list(patterns: list[str], entries: Iterable[Entry]) -> IgnoreCheck:
    patterns = [pattern for pattern in patterns if "lm_head" not in pattern]
    regexes = [pattern for pattern in patterns if pattern.startswith("re:")]
    names_by_key = defaultdict(set)
    for pattern in patterns:
        names_by_key[layer_key(pattern)].add(pattern)

    used: set[str] = set()
    unlisted = []
    for entry in entries:
        if entry.scheme or len(entry.shape) != 2 or not entry.name.endswith(".weight"):
            continue
        matching = set(names_by_key.get(layer_key(entry.stem), ()))
        for regex in regexes:
            if any(matches(regex, name) for name in usual_names(entry.stem)):
                matching.add(regex)
        used |= matching
        is_linear = "embed" not in entry.name and role_of(entry.name) not in ("embedding", "head")
        if is_linear and not matching and not is_router(entry.name):
            unlisted.append(entry.stem)

    # A list may name a layer twice, as it is stored and as transformers renames it, which only the model can tell.
    listed_blocks = {_block_index(pattern) for pattern in used} - {None}
    lists_vision = any(is_vision(pattern) for pattern in used)
    stale = []
    for pattern in patterns:
        may_be_renamed = _block_index(pattern) in listed_blocks or (lists_vision and is_vision(pattern))
        if pattern not in used and not may_be_renamed:
            stale.append(pattern)
    return IgnoreCheck(stale, unlisted)


def _block_index(name: str) -> str | None:
    match = _BLOCK_INDEX.search(name)
    return match[1] if match else None
