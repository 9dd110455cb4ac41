"""What is to be done to a model, whether flags or a YAML file said so."""

from dataclasses import dataclass, field

from snugfit.compression.calibration.tasks import Method
from snugfit.config.presets import chosen_scheme
from snugfit.config.scheme import Scheme
from snugfit.utils.errors import InputError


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


def recipe_from_flags(
    scheme_name: str, group_size: int | None, sparsity: str | None, kv_cache_dtype: str | None, smoothing: float | None
) -> Recipe:
    name, scheme = chosen_scheme(scheme_name, group_size)
    if sparsity is not None and str(sparsity).strip() != "2:4":
        raise InputError(f"--sparsity {sparsity}: only 2:4 is supported.")
    if str(kv_cache_dtype or "auto").lower() not in ("auto", "fp8", "fp8_e4m3"):
        raise InputError(f"--kv-cache-dtype {kv_cache_dtype}: scales are written only for fp8.")
    if smoothing is not None and not 0 <= smoothing <= 1:
        raise InputError(f"--smoothing {smoothing}: give a strength from 0, for none, to 1.")
    if smoothing is None:
        smoothing = Method.smoothing if scheme and scheme.activations and scheme.kind != "fp8" else 0
    method = Method(smoothing=smoothing, cache_scales=str(kv_cache_dtype).lower().startswith("fp8"))
    if not (scheme or sparsity or smoothing or method.cache_scales):
        raise InputError(f"--scheme {name} leaves nothing to do. Add --sparsity 2:4, or choose another scheme.")
    everything = Selection()
    schemes = ((everything, scheme),) if scheme else ()
    return Recipe(name, schemes, everything if sparsity else None, everything if smoothing else None, method)
