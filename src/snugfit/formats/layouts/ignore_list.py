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
    has_vision = False
    for entry in entries:
        has_vision = has_vision or is_vision(entry.name)
        if entry.scheme or len(entry.shape) != 2 or not entry.name.endswith(".weight"):
            continue
        matching = set(names_by_key.get(layer_key(entry.stem), ()))
        for regex in regexes:
            if any(matches(regex, name) for name in usual_names(entry.stem)):
                matching.add(regex)
        used |= matching
        is_linear = "embed" not in entry.name and "lm_head" not in entry.name and role_of(entry.name) != "embedding"
        if is_linear and not matching and not is_router(entry.name):
            unlisted.append(entry.stem)

    # A list may name a layer twice, as it is stored and as transformers renames it, which only the model can tell.
    listed_blocks = {_block_index(pattern) for pattern in used} - {None}
    stale = []
    for pattern in patterns:
        block = _block_index(pattern)
        is_outer_layer = block is None and pattern not in regexes  # such as a tied output layer, which is not stored
        is_renamed = block in listed_blocks or is_router(f"{pattern}.weight") or (has_vision and is_vision(pattern))
        if pattern not in used and not is_outer_layer and not is_renamed:
            stale.append(pattern)
    return IgnoreCheck(stale, unlisted)


def _block_index(name: str) -> str | None:
    match = _BLOCK_INDEX.search(name)
    return match[1] if match else None
