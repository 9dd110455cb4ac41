"""What is to be done to a model, whether flags or a YAML file said so."""

from dataclasses import dataclass, field, replace

from snugfit.calibration.tasks import Method
from snugfit.errors import InputError
from snugfit.layouts import Scheme

WHOLE_ROW = -1
USUAL_GROUP_SIZE = 128
_LEAST_GROUP_SIZE = 8

# Under llm-compressor's names.
SCHEMES: dict[str, Scheme | None] = {
    **{f"W{bits}A16": Scheme(bits, USUAL_GROUP_SIZE) for bits in range(2, 9)},
    "W4A16_ASYM": Scheme(4, USUAL_GROUP_SIZE, symmetric=False),
    "W4A8": Scheme(4, USUAL_GROUP_SIZE, activations="dynamic"),
    "W8A8": Scheme(8, None, activations="dynamic"),
    "FP8": Scheme(8, None, "fp8", block_rows=None, activations="static"),
    "FP8_DYNAMIC": Scheme(8, None, "fp8", activations="dynamic"),
    "FP8_BLOCK": Scheme(8, USUAL_GROUP_SIZE, "fp8", block_rows=USUAL_GROUP_SIZE, activations="dynamic"),
    "NVFP4": Scheme(4, 16, "nvfp4", activations="static"),
    "NVFP4A16": Scheme(4, 16, "nvfp4"),
    "MXFP4": Scheme(4, 32, "mxfp4", activations="dynamic"),
    "MXFP4A16": Scheme(4, 32, "mxfp4"),
    "UNQUANTIZED": None,
}
_ALIASES = {"INT8": "W8A8", "FP8_STATIC": "FP8", "NONE": "UNQUANTIZED", "W16A16": "UNQUANTIZED"}


@dataclass(frozen=True)
class Selection:
    """Each entry is a class's name, a module's name or glob, or a `re:` pattern."""

    targets: tuple[str, ...] = ("Linear",)
    ignore: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recipe:
    name: str
    schemes: tuple[tuple[Selection, Scheme], ...] = ()
    pruned: Selection | None = None
    smoothed: Selection | None = None
    method: Method = field(default_factory=Method)


def kind_of(target: str) -> str:
    if target.startswith("re:") or "*" in target:
        return "pattern"
    return "class" if target.isidentifier() and target[0].isupper() else "name"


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


def recipe_from_flags(
    scheme_name: str, group_size: int | None, sparsity: str | None, kv_cache_dtype: str | None, smoothing: float | None
) -> Recipe:
    name, scheme = scheme_named(scheme_name)
    if group_size is not None:
        if not scheme or not has_free_groups(scheme):
            raise InputError(f"--group-size does not apply to {name}, whose scales are laid out in one way only.")
        if group_size < _LEAST_GROUP_SIZE and (group_size != WHOLE_ROW or scheme.kind != "int"):
            raise InputError(f"--group-size {group_size}: use 32, 64 or 128, or with integers -1 for one scale a row.")
        scheme = regrouped(scheme, group_size)
    if sparsity is not None and str(sparsity).strip() != "2:4":
        raise InputError(f"--sparsity {sparsity}: only 2:4 is supported.")
    if str(kv_cache_dtype or "auto").lower() not in ("auto", "fp8", "fp8_e4m3"):
        raise InputError(f"--kv-cache-dtype {kv_cache_dtype}: scales are written only for fp8.")
    if smoothing is not None and not 0 <= smoothing <= 1:
        raise InputError(f"--smoothing {smoothing}: give a strength from 0, for none, to 1.")
    if smoothing is None:
        smoothing = Method.smoothing if (scheme and scheme.activations and scheme.kind != "fp8") or name == "FP8" else 0
    method = Method(smoothing=smoothing, cache_scales=str(kv_cache_dtype).lower().startswith("fp8"))
    if not (scheme or sparsity or smoothing or method.cache_scales):
        raise InputError(f"--scheme {name} leaves nothing to do. Add --sparsity 2:4, or choose another scheme.")
    everything = Selection()
    schemes = ((everything, scheme),) if scheme else ()
    return Recipe(name, schemes, everything if sparsity else None, everything if smoothing else None, method)
