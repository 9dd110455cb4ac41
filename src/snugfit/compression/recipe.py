"""What is to be done to a model, whether flags or a YAML file said so."""

from dataclasses import dataclass, field, replace
from typing import Any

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

    def with_method(self, **changes: Any) -> "Recipe":
        return replace(self, method=replace(self.method, **changes))


def kind_of(target: str) -> str:
    if target.startswith("re:") or "*" in target:
        return "pattern"
    if target.isidentifier() and target[0].isupper():
        return "class"
    return "name"


def recipe_from_flags(
    scheme_name: str,
    group_size: int | None = None,
    sparsity: str | None = None,
    kv_cache_dtype: str | None = None,
    smoothing: float | None = None,
) -> Recipe:
    name, scheme = chosen_scheme(scheme_name, group_size)
    if sparsity is not None and str(sparsity).strip() != "2:4":
        raise InputError(f"--sparsity {sparsity}: only 2:4 is supported.")
    if str(kv_cache_dtype or "auto").lower() not in ("auto", "fp8", "fp8_e4m3"):
        raise InputError(f"--kv-cache-dtype {kv_cache_dtype}: scales are written only for fp8.")
    if smoothing is not None and not 0 <= smoothing <= 1:
        raise InputError(f"--smoothing {smoothing}: give a strength from 0, for none, to 1.")

    if smoothing is None:
        needs_smoothing = scheme and scheme.activations and scheme.kind != "fp8"
        smoothing = Method.smoothing if needs_smoothing else 0
    cache_scales = str(kv_cache_dtype).lower().startswith("fp8")
    if not (scheme or sparsity or smoothing or cache_scales):
        raise InputError(f"--scheme {name} leaves nothing to do. Add --sparsity 2:4, or choose another scheme.")

    all_linears = Selection()
    return Recipe(
        name,
        schemes=((all_linears, scheme),) if scheme else (),
        pruned=all_linears if sparsity else None,
        smoothed=all_linears if smoothing else None,
        method=Method(smoothing=smoothing, kv_cache_scales=cache_scales),
    )
