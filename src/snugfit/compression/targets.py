"""Which layers are quantized, and with what group size. All of it is settled from the headers."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from snugfit.errors import InputError
from snugfit.layouts import Entry, Scheme
from snugfit.model.skeleton import Skeleton

log = logging.getLogger(__name__)

SCHEMES = {"W4A16": 4, "W8A16": 8}
ENGINE_GROUP_SIZES = (128, 64, 32)  # what vLLM's kernels take, beside a whole row
WHOLE_ROW = -1
_LEAST_GROUP_SIZE = 8


def parse_scheme(name: str, group_size: int | None) -> Scheme:
    if name.upper() not in SCHEMES:
        raise InputError(f"--scheme {name} is not known. Choose {' or '.join(SCHEMES)}.")
    if group_size is None:
        group_size = ENGINE_GROUP_SIZES[0]
    if group_size != WHOLE_ROW and group_size < _LEAST_GROUP_SIZE:
        raise InputError(f"--group-size {group_size}: use 32, 64 or 128, or -1 for one scale a row.")
    return Scheme(SCHEMES[name.upper()], None if group_size == WHOLE_ROW else group_size)


def choose_layers(
    skeleton: Skeleton, scheme: Scheme, ignore: Sequence[str], embedding: bool
) -> tuple[dict[str, Entry], Scheme]:
    """The entries to quantize by module name, and the scheme with a group size that divides them."""
    layers = {
        f"{block}.{name}": entry
        for index, block in enumerate(skeleton.block_names)
        for name, entry in skeleton.linears(index)
    }
    if embedding:
        log.warning("A quantized embedding runs in snugfit. transformers does not load it, nor vLLM if it is tied.")
        layers[skeleton.embedding_name] = skeleton.entries[f"{skeleton.embedding_name}.weight"]
    all_names = [name for name, _ in skeleton.model.named_modules()]
    for pattern in ignore:
        hit = {name for name, entry in layers.items() if _matches(pattern, name) or _matches(pattern, entry.stem)}
        if not hit and not any(_matches(pattern, name) for name in all_names):
            log.warning("--ignore %s matches no layer.", pattern)
        layers = {name: entry for name, entry in layers.items() if name not in hit}
    if scheme.group_size:
        layers, scheme = _settle_groups(layers, scheme, scheme.group_size)
    if not layers:
        raise InputError("No layer is left to quantize. Check --ignore, or try --group-size -1.")
    _warn_of_split_stages(skeleton, layers)
    return layers, scheme


def _matches(pattern: str, name: str) -> bool:
    """A `re:` pattern as in llm-compressor, or a name or glob for any run of whole parts of the layer's name."""
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        return re.match(pattern.removeprefix("re:"), name) is not None
    except re.error as error:
        raise InputError(f"--ignore {pattern} is not a valid pattern: {error}.") from None


def _settle_groups(layers: dict[str, Entry], scheme: Scheme, asked: int) -> tuple[dict[str, Entry], Scheme]:
    def divided_by(size: int) -> dict[str, Entry]:
        return {name: entry for name, entry in layers.items() if entry.shape[1] % size == 0}

    size = max([asked, *(size for size in ENGINE_GROUP_SIZES if size < asked)], key=lambda size: len(divided_by(size)))
    if size != asked:
        width = next(entry.shape[1] for entry in layers.values() if entry.shape[1] % asked)
        log.warning("Groups of %d do not divide rows of %d, so groups of %d are used.", asked, width, size)
    if size not in ENGINE_GROUP_SIZES:
        log.warning("vLLM does not load groups of %d. It takes 32, 64, 128 and -1.", size)
    divided = divided_by(size)
    if left := [entry for name, entry in layers.items() if name not in divided]:
        log.warning(
            "%d layers, such as %s, stay in float: groups of %d do not divide rows of %d. --group-size -1 would.",
            *(len(left), left[0].stem, size, left[0].shape[1]),
        )
    return divided, replace(scheme, group_size=size)


def _warn_of_split_stages(skeleton: Skeleton, layers: dict[str, Entry]) -> None:
    for block in skeleton.block_names:
        for stage in skeleton.family.stages:
            if len({f"{block}.{name}" in layers for name in stage}) > 1:
                log.warning(
                    "vLLM will not load this: it fuses %s in %s, and only some are quantized.", ", ".join(stage), block
                )
                return
