"""What a format can hold, and the scheme that a layer gets in it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from snugfit.config.gguf_types import GgufScheme
from snugfit.config.presets import WHOLE_ROW
from snugfit.config.scheme import Scheme
from snugfit.conversion.compatibility.rules import ENGINES
from snugfit.formats.layouts.compressed_tensors import is_w8a8
from snugfit.utils.errors import InputError

_GPTQ_BITS = (2, 3, 4, 8)
_ALL_BITS = (2, 3, 4, 5, 6, 7, 8)
_FLOAT_KINDS = ("fp8", "nvfp4", "mxfp4")
_DEFAULT_GROUP_SIZES = (32, 64, 128, WHOLE_ROW)


@dataclass(frozen=True)
class Target:
    """The schemes that a format can hold, or the part of them that one engine loads."""

    format: str
    bits: tuple[int, ...] = ()  # of symmetric integers
    zero_point_bits: tuple[int, ...] = ()  # of asymmetric integers
    group_sizes: tuple[int, ...] | None = None  # None allows any
    shuffled: bool = False  # whether it holds groups in activation order (desc_act)
    kinds: tuple[str, ...] = ()  # the float kinds that it holds
    scale_dtype: str | None = None  # None allows any
    activations: bool = False  # whether it can describe quantized activations


class _IntegerType(NamedTuple):
    bits: int
    symmetric: bool


_TARGETS = (
    Target(
        "compressed-tensors",
        bits=_ALL_BITS,
        zero_point_bits=_ALL_BITS,
        shuffled=True,
        kinds=_FLOAT_KINDS,
        activations=True,
    ),
    Target("gptq", bits=_GPTQ_BITS, zero_point_bits=_GPTQ_BITS, shuffled=True, scale_dtype="F16"),
    Target("awq", bits=(4,), zero_point_bits=(4,), scale_dtype="F16"),
    Target("fp8", kinds=("fp8",), activations=True),
    Target("bf16"),
    Target("gguf", bits=(4, 5, 8), group_sizes=(32,), kinds=("mxfp4",), scale_dtype="F16"),
)
FORMATS = {target.format: target for target in _TARGETS}


def format_named(name: str) -> str:
    name = name.lower().replace("_", "-").replace("bfloat16", "bf16")
    if name not in FORMATS:
        raise InputError(f"--format {name} is not known. Choose {', '.join(FORMATS)}.")
    return name


def engine_targets(engine: str, format: str | None) -> list[Target]:
    """The formats, narrowed to what the engine loads, best first. A `format` keeps only the targets in it."""
    targets = []
    for limits in ENGINES[engine]["targets"]:
        changes: dict[str, Any] = {"shuffled": False}
        for key, value in limits.items():
            changes[key] = tuple(value) if isinstance(value, list) else value
        targets.append(replace(FORMATS[limits["format"]], **changes))
    if format is None:
        return targets
    return [target for target in targets if target.format == format] or [FORMATS[format]]


def exact_scheme(scheme: Scheme, columns: int, target: Target) -> Scheme | str:
    """The target's scheme that holds exactly the same weights, or the reason why there is none."""
    if isinstance(scheme, GgufScheme):
        if target.format == "gguf":
            return scheme
        if scheme.superblock_size or scheme.kind == "iq4":
            return f"{target.format} cannot hold {scheme}"
        scheme = Scheme(scheme.bits, scheme.group_size, scheme.kind, scheme.scale_dtype)
    activations = scheme.activations if target.activations else None
    scheme = replace(scheme, sparse=False, activations=activations)
    if scheme.kind == "int":
        return _exact_integer_scheme(scheme, columns, target)
    if scheme.kind not in target.kinds:
        return f"{target.format} cannot hold {scheme.kind}"
    if target.format == "fp8" and scheme.block_rows == 1:
        return "fp8 has no scales by row"
    return scheme


def requantized_scheme(bits: int, columns: int, target: Target, model_dtype: str) -> Scheme | None:
    """The scheme for weights that the target cannot hold exactly. None leaves them in float."""
    if target.format == "fp8":
        return Scheme(bits=8, group_size=None, kind="fp8", scale_dtype="F32", block_rows=None, activations="dynamic")
    allowed_sizes = target.group_sizes or _DEFAULT_GROUP_SIZES
    group_sizes = [size for size in _DEFAULT_GROUP_SIZES if size in allowed_sizes and columns % size == 0]
    if not target.bits or not group_sizes:
        return None
    enough_bits = [choice for choice in target.bits if choice >= max(bits, 4)]
    return Scheme(
        bits=min(enough_bits, default=max(target.bits)),
        group_size=None if group_sizes[0] == WHOLE_ROW else group_sizes[0],
        scale_dtype=target.scale_dtype or model_dtype,
    )


def _exact_integer_scheme(scheme: Scheme, columns: int, target: Target) -> Scheme | str:
    if scheme.shuffled and not target.shuffled:
        return "shuffled groups (desc_act) cannot be kept"
    integer_type = _narrowest_exact_type(scheme, target)
    if integer_type is None:
        zero_points = "" if scheme.symmetric else " with zero points"
        return f"{target.format} cannot hold int{scheme.bits}{zero_points} here"

    group_size = scheme.group_size or WHOLE_ROW
    if target.group_sizes and group_size not in target.group_sizes:
        # A group can be split into smaller ones that repeat its scale, if its columns are adjacent.
        group_columns = group_size if group_size > 0 else columns
        divisors = [size for size in target.group_sizes if size > 0 and group_columns % size == columns % size == 0]
        if not divisors or scheme.shuffled:
            return f"groups of {group_columns} cannot be kept"
        group_size = max(divisors)

    scheme = replace(
        scheme,
        bits=integer_type.bits,
        symmetric=integer_type.symmetric,
        group_size=group_size if group_size > 0 else None,
        scale_dtype=target.scale_dtype or scheme.scale_dtype,
    )
    if is_w8a8(scheme):
        return scheme
    return replace(scheme, block_rows=1)  # in packed layouts, rows cannot share scales


def _narrowest_exact_type(scheme: Scheme, target: Target) -> _IntegerType | None:
    # More bits hold the same levels.
    same_symmetry = target.bits if scheme.symmetric else target.zero_point_bits
    choices = [_IntegerType(bits, scheme.symmetric) for bits in same_symmetry if bits >= scheme.bits]
    # One extra bit is enough to hold them with the zero point subtracted.
    choices += [_IntegerType(bits, symmetric=True) for bits in target.bits if bits > scheme.bits]
    return min(choices, default=None)
