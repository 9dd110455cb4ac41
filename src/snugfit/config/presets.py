"""The schemes that users ask for by name."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from snugfit.config.scheme import Scheme
from snugfit.utils.errors import InputError

WHOLE_ROW = -1
DEFAULT_GROUP_SIZE = 128
ENGINE_GROUP_SIZES = (128, 64, 32)  # what vLLM's kernels take, beside a whole row
SCALE_DTYPES = {"nvfp4": "F8_E4M3", "mxfp4": "U8"}  # other kinds' scales are floats
_MIN_GROUP_SIZE = 8

# Under llm-compressor's names.
SCHEMES: dict[str, Scheme | None] = {
    **{f"W{bits}A16": Scheme(bits, DEFAULT_GROUP_SIZE) for bits in range(2, 9)},
    "W4A16_ASYM": Scheme(4, DEFAULT_GROUP_SIZE, symmetric=False),
    "W4A8": Scheme(4, DEFAULT_GROUP_SIZE, activations="dynamic"),
    "W8A8": Scheme(8, None, activations="dynamic"),
    "FP8": Scheme(8, None, "fp8", block_rows=None, activations="static"),
    "FP8_DYNAMIC": Scheme(8, None, "fp8", activations="dynamic"),
    "FP8_BLOCK": Scheme(8, DEFAULT_GROUP_SIZE, "fp8", block_rows=DEFAULT_GROUP_SIZE, activations="dynamic"),
    "NVFP4": Scheme(4, 16, "nvfp4", activations="static"),
    "NVFP4A16": Scheme(4, 16, "nvfp4"),
    "MXFP4": Scheme(4, 32, "mxfp4", activations="dynamic"),
    "MXFP4A16": Scheme(4, 32, "mxfp4"),
    "UNQUANTIZED": None,
}
_ALIASES = {"INT8": "W8A8", "FP8_STATIC": "FP8", "NONE": "UNQUANTIZED", "W16A16": "UNQUANTIZED"}


def chosen_scheme(name: str, group_size: int | None) -> tuple[str, Scheme | None]:
    name, scheme = scheme_named(name)
    if group_size is None:
        return name, scheme
    if not scheme or not has_free_groups(scheme):
        raise InputError(f"--group-size does not apply to {name}, whose scales are laid out in one way only.")
    if group_size < _MIN_GROUP_SIZE and (group_size != WHOLE_ROW or scheme.kind != "int"):
        raise InputError(f"--group-size {group_size}: use 32, 64 or 128, or with integers -1 for one scale a row.")
    return name, regrouped(scheme, group_size)


def scheme_named(name: str, where: str = "--scheme") -> tuple[str, Scheme | None]:
    key = str(name).strip().upper().replace("-", "_")
    key = _ALIASES.get(key, key)
    if key not in SCHEMES:
        raise InputError(f"{where} {name} is not known. Choose {', '.join(SCHEMES)}.")
    return key, SCHEMES[key]


def has_free_groups(scheme: Scheme) -> bool:
    return scheme.group_size is not None and scheme.kind in ("int", "fp8")


def regrouped(scheme: Scheme, size: int) -> Scheme:
    """FP8's blocks stay square."""
    if scheme.kind == "fp8":
        return replace(scheme, group_size=size, block_rows=size, activation_config=None)
    return replace(scheme, group_size=None if size == WHOLE_ROW else size)


def with_dividing_groups(
    scheme: Scheme, widths: Collection[int], allowed: Sequence[int] = ENGINE_GROUP_SIZES
) -> Scheme:
    """In the groups that divide most of these rows, and no larger than those asked for."""
    if not (has_free_groups(scheme) and (asked := scheme.group_size)):
        return scheme
    sizes = [asked, *(size for size in allowed if 0 < size < asked)]
    divided = {size: sum(width % size == 0 for width in widths) for size in sizes}
    size = max(sizes, key=divided.__getitem__)
    # FP8's fast kernels take only the usual block, so a few odd layers are better left in float.
    keeps = size == asked or (scheme.kind == "fp8" and divided[asked] > 0.9 * len(widths))
    return scheme if keeps else regrouped(scheme, size)


def check_mean_bits(bits: float, name: str, schemes: Collection[Scheme | None]) -> None:
    if not schemes or not all(scheme and scheme.kind == "int" and not scheme.activations for scheme in schemes):
        raise InputError(f"--bits chooses widths of integer weights, and cannot go with {name}.")
    if not 2 <= bits <= 9:
        raise InputError(f"--bits {bits}: give the mean bits a weight, scales included, from 2.2 to 8.5.")
