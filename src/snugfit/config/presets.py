"""The schemes that users ask for by name."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from snugfit.config.gguf_mixes import MIXES
from snugfit.config.gguf_types import GGUF_SCHEMES, GgufScheme
from snugfit.config.scheme import Scheme
from snugfit.utils.errors import InputError

WHOLE_ROW = -1
DEFAULT_GROUP_SIZE = 128
ENGINE_GROUP_SIZES = (128, 64, 32)  # what vLLM's kernels take, besides a whole row
SCALE_DTYPES = {"nvfp4": "F8_E4M3", "mxfp4": "U8"}  # other kinds' scales are floats
_MIN_GROUP_SIZE = 8
_MIN_FP8_DIVISIBLE_FRACTION = 0.9  # of the layers, above which FP8 keeps the block size that was asked for

# The names are llm-compressor's.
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
_ALIASES |= {f"Q{bits}_K": f"Q{bits}_K_M" for bits in (3, 4, 5)}  # as in llama.cpp


def chosen_scheme(name: str, group_size: int | None) -> tuple[str, Scheme | None]:
    """Applies --group-size to --scheme. Returns the scheme's canonical name too."""
    name, scheme = scheme_named(name)
    if group_size is None:
        return name, scheme
    if not scheme or not has_free_groups(scheme):
        raise InputError(f"--group-size does not apply to {name}, whose scales are laid out in one way only.")
    is_per_row = group_size == WHOLE_ROW and scheme.kind == "int"
    if group_size < _MIN_GROUP_SIZE and not is_per_row:
        raise InputError(f"--group-size {group_size}: use 32, 64 or 128, or with integers -1 for one scale a row.")
    return name, regrouped(scheme, group_size)


def scheme_named(name: str, where: str = "--scheme") -> tuple[str, Scheme | None]:
    """Returns the canonical name and the scheme. For a GGUF mix that is its main type. `where` is for an error."""
    key = str(name).strip().upper().replace("-", "_")
    key = _ALIASES.get(key, key)
    if key in MIXES:
        return key, GGUF_SCHEMES[MIXES[key]]
    if key not in SCHEMES:
        raise InputError(f"{where} {name} is not known. Choose {', '.join(SCHEMES)}, or for GGUF {', '.join(MIXES)}.")
    return key, SCHEMES[key]


def has_free_groups(scheme: Scheme) -> bool:
    """Whether the user may choose the scheme's group size."""
    return scheme.group_size is not None and scheme.kind in ("int", "fp8") and not isinstance(scheme, GgufScheme)


def regrouped(scheme: Scheme, size: int) -> Scheme:
    """Returns the scheme with another group size. FP8's blocks stay square."""
    if scheme.kind == "fp8":
        return replace(scheme, group_size=size, block_rows=size, activation_config=None)
    return replace(scheme, group_size=None if size == WHOLE_ROW else size)


def with_dividing_groups(
    scheme: Scheme, column_counts: Collection[int], allowed: Sequence[int] = ENGINE_GROUP_SIZES
) -> Scheme:
    """Lowers the group size, if a smaller one divides the columns of more layers. `column_counts` has one a layer."""
    requested = scheme.group_size
    if not requested or not has_free_groups(scheme):
        return scheme

    def num_divisible(size: int) -> int:
        return len([columns for columns in column_counts if columns % size == 0])

    # FP8's fast kernels take only the default block size, so a few odd layers are better left in float.
    if scheme.kind == "fp8" and num_divisible(requested) > _MIN_FP8_DIVISIBLE_FRACTION * len(column_counts):
        return scheme
    smaller_sizes = [size for size in allowed if 0 < size < requested]
    best_size = max([requested, *smaller_sizes], key=num_divisible)  # the first wins a tie
    if best_size == requested:
        return scheme
    return regrouped(scheme, best_size)


def check_mean_bits(bits: float, name: str, schemes: Collection[Scheme | None]) -> None:
    """Refuses a --bits that is out of range, or that goes with anything but weight-only integer schemes."""
    if not schemes or not all(scheme and scheme.kind == "int" and not scheme.activations for scheme in schemes):
        raise InputError(f"--bits chooses mixed precision for integer weights, and cannot go with {name}.")
    if not 2 <= bits <= 9:
        raise InputError(f"--bits {bits}: give the mean bits a weight, scales included, from 2.2 to 8.5.")
