"""What a format can hold, and the scheme that a layer gets in it."""

from dataclasses import dataclass, replace
from typing import Any

from snugfit.config.scheme import Scheme
from snugfit.conversion.compatibility.rules import ENGINES
from snugfit.formats.layouts.compressed_tensors import is_w8a8
from snugfit.utils.errors import InputError

_WIDTHS = (2, 3, 4, 8)
_ANY_WIDTH = (2, 3, 4, 5, 6, 7, 8)
_FLOATS = ("fp8", "nvfp4", "mxfp4")
_DEFAULT_GROUPS = (32, 64, 128, -1)


@dataclass(frozen=True)
class Target:
    format: str
    bits: tuple[int, ...] = ()  # of integers
    zero_point_bits: tuple[int, ...] = ()
    group_sizes: tuple[int, ...] | None = None  # None is any, and -1 a whole row
    shuffled: bool = False
    kinds: tuple[str, ...] = ()  # held beside integers
    scale_dtype: str | None = None  # None is any
    activations: bool = False


FORMATS = {
    target.format: target
    for target in (
        Target("compressed-tensors", _ANY_WIDTH, _ANY_WIDTH, shuffled=True, kinds=_FLOATS, activations=True),
        Target("gptq", _WIDTHS, _WIDTHS, shuffled=True, scale_dtype="F16"),
        Target("awq", (4,), (4,), scale_dtype="F16"),
        Target("fp8", kinds=("fp8",), activations=True),
        Target("bf16"),
        Target("gguf", (4, 8), group_sizes=(32,), scale_dtype="F16"),
    )
}


def format_named(name: str) -> str:
    name = name.lower().replace("_", "-").replace("bfloat16", "bf16")
    if name not in FORMATS:
        raise InputError(f"--format {name} is not known. Choose {', '.join(FORMATS)}.")
    return name


def engine_targets(engine: str, format: str | None) -> list[Target]:
    """The formats as that engine takes them, best first."""
    targets = []
    for limits in ENGINES[engine]["targets"]:
        changes: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in limits.items()
        }
        changes.setdefault("shuffled", False)
        targets.append(replace(FORMATS[limits["format"]], **changes))
    if format is None:
        return targets
    return [target for target in targets if target.format == format] or [FORMATS[format]]


def exact_scheme(scheme: Scheme, columns: int, target: Target) -> Scheme | str:
    """The scheme that holds the same weights, or why there is none."""
    scheme = replace(scheme, sparse=False, activations=scheme.activations if target.activations else None)
    if scheme.kind != "int":
        if scheme.kind not in target.kinds:
            return f"{target.format} cannot hold {scheme.kind}"
        return "fp8 has no scales by row" if target.format == "fp8" and scheme.block_rows == 1 else scheme
    if scheme.shuffled and not target.shuffled:
        return "shuffled groups (desc_act) cannot be kept"
    # A wider grid holds the same levels, and one more bit holds them with their zero point taken off.
    grids = [
        (bits, scheme.symmetric)
        for bits in (target.bits if scheme.symmetric else target.zero_point_bits)
        if bits >= scheme.bits
    ]
    grids += [(bits, True) for bits in target.bits if bits > scheme.bits]
    if not grids:
        return f"{target.format} cannot hold int{scheme.bits}{'' if scheme.symmetric else ' with zero points'} here"
    size = scheme.group_size or -1
    if target.group_sizes and size not in target.group_sizes:
        span = columns if size < 0 else size
        finer = [other for other in target.group_sizes if other > 0 and span % other == columns % other == 0]
        if not finer or scheme.shuffled:
            return f"groups of {span} cannot be kept"
        size = max(finer)
    bits, symmetric = min(grids)
    scheme = replace(
        scheme,
        bits=bits,
        symmetric=symmetric,
        group_size=size if size > 0 else None,
        scale_dtype=target.scale_dtype or scheme.scale_dtype,
    )
    return scheme if is_w8a8(scheme) else replace(scheme, block_rows=1)  # packed rows each have their scales


def rounded_scheme(bits: int, columns: int, target: Target, model_dtype: str) -> Scheme | None:
    """For weights that must be rounded again. None leaves them in float."""
    if target.format == "fp8":
        return Scheme(8, None, "fp8", "F32", block_rows=None, activations="dynamic")
    sizes = [
        size for size in _DEFAULT_GROUPS if size in (target.group_sizes or _DEFAULT_GROUPS) and columns % size == 0
    ]
    if not target.bits or not sizes:
        return None
    width = min((width for width in target.bits if width >= max(bits, 4)), default=max(target.bits))
    return Scheme(width, sizes[0] if sizes[0] > 0 else None, scale_dtype=target.scale_dtype or model_dtype)
