"""The modifiers of llm-compressor's recipes: their keys, and what each adds to a Recipe."""

import logging
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from snugfit.compression.recipe import Recipe, Selection, kind_of
from snugfit.config.presets import scheme_named
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts.compressed_tensors import scheme_of
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])]
Lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)

# Keys that steer llm-compressor's own machinery, and those that it writes into the recipes that it saves.
_MACHINERY = ("sequential_update", "sequential_targets", "block_size", "offload_hessians", "offload_device", "actorder")
_OBSERVERS = ("observer", "observer_kwargs", "weight_observer", "input_observer", "output_observer")
_BOOKKEEPING = ("index", "group", "start", "end", "update", "initialized_", "finalized_", "started_", "ended_")


class Keys(BaseModel):
    model_config = ConfigDict(extra="forbid")
    not_needed: ClassVar[tuple[str, ...]] = ()
    set_aside: tuple[str, ...] = Field((), alias="set aside", exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _sort_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {key.lower().replace("-", "_"): value for key, value in values.items()}
        needed = {key: value for key, value in given.items() if key not in cls.not_needed}
        return needed | {"set aside": [key for key in cls.not_needed if given.get(key)]}


class Arguments(Keys):
    not_needed: ClassVar[tuple[str, ...]] = (*_OBSERVERS, "actorder", "scale_dtype", "zp_dtype")
    num_bits: int = Field(8, ge=2, le=8)
    type: Annotated[Literal["int", "float"], Lower] = "int"
    symmetric: bool = True
    strategy: Annotated[Literal["tensor", "channel", "group", "block", "token", "tensor_group"] | None, Lower] = None
    group_size: int | None = None
    block_structure: Annotated[
        tuple[int, int] | None, BeforeValidator(lambda value: value.split("x") if isinstance(value, str) else value)
    ] = None
    dynamic: bool | Literal["local"] = False

    def described(self) -> dict[str, Any]:
        size = self.group_size
        implied = "tensor" if size is None else "channel" if size == -1 else "group"
        strategy = self.strategy or ("block" if self.block_structure else implied)
        if "group" in strategy and (size or 0) < 8:
            raise InputError(f"strategy {strategy} needs a group_size of 8 or more.")
        if strategy == "block" and min(self.block_structure or [0]) < 8:
            raise InputError("strategy block needs a block_structure such as [128, 128].")
        if self.type == "float" and not (self.symmetric and (self.num_bits == 8 or (self.num_bits, size) in _FLOAT4)):
            raise InputError("floats must be symmetric, and of 8 bits, or of 4 in groups of 16 or 32.")
        return self.model_dump() | {"strategy": strategy, "group_size": size if "group" in strategy else None}


_FLOAT4 = ((4, 16), (4, 32))


class Group(Keys):
    not_needed: ClassVar[tuple[str, ...]] = ("format",)
    targets: Names = ()
    weights: Arguments
    input_activations: Arguments | None = None
    output_activations: None = None

    def scheme(self) -> Scheme:
        inputs, weights = self.input_activations and self.input_activations.described(), self.weights.described()
        strategies = ("channel", "group") if self.weights.type == "int" else ("tensor", "channel", "block")
        if weights["strategy"] not in strategies and (self.weights.type, self.weights.num_bits) != ("float", 4):
            raise InputError(f"{self.weights.type} weights take the strategy {' or '.join(strategies)}.")
        if inputs and inputs["dynamic"] is not True and not (inputs["symmetric"] and "tensor" in inputs["strategy"]):
            raise InputError("static input_activations must be symmetric, with the strategy tensor.")
        return scheme_of({"weights": weights, "input_activations": inputs})


class Modifier(Keys):
    not_needed: ClassVar[tuple[str, ...]] = _BOOKKEEPING
    targets: Names = ("Linear",)
    ignore: Names = ()

    def added_to(self, recipe: Recipe) -> Recipe:
        raise NotImplementedError

    def unneeded(self) -> list[str]:
        return [key for key in self.set_aside if key not in _BOOKKEEPING]

    def _only(self, earlier: Selection | None) -> Selection:
        if earlier not in (None, own := Selection(self.targets, self.ignore)):
            raise InputError("an earlier one has other targets. Give all of them in one modifier.")
        return own


class Quantization(Modifier):
    not_needed: ClassVar[tuple[str, ...]] = (
        *_BOOKKEEPING,
        *_OBSERVERS,
        "bypass_divisibility_checks",
        "requires_calibration_data",
    )
    scheme: str | dict[str, Names] | None = None
    config_groups: dict[str, Group] | None = None
    kv_cache_scheme: Arguments | None = None

    def added_to(self, recipe: Recipe) -> Recipe:
        if self.scheme and self.config_groups:
            raise InputError("give scheme or config_groups, not both.")
        named = {self.scheme: self.targets} if isinstance(self.scheme, str) else self.scheme or {}
        pairs = [(targets, scheme_named(name, "the scheme")[1]) for name, targets in named.items()]
        pairs += [(group.targets or self.targets, group.scheme()) for group in (self.config_groups or {}).values()]
        in_float = (t for targets, scheme in pairs if not scheme for t in targets if kind_of(t) != "class")
        ignore = (*self.ignore, *in_float)
        schemes = tuple((Selection(targets, ignore), scheme) for targets, scheme in pairs if scheme)
        if cache := self.kv_cache_scheme:
            if (cache.type, cache.num_bits, cache.described()["strategy"], cache.dynamic) != (
                "float",
                8,
                "tensor",
                False,
            ):
                raise InputError("kv_cache_scheme must be static 8-bit floats with the strategy tensor.")
            recipe = replace(recipe, method=replace(recipe.method, cache_scales=True))
        return replace(recipe, schemes=schemes + recipe.schemes)  # a later modifier has the last word

    def unneeded(self) -> list[str]:
        groups = (self.config_groups or {}).values()
        inner = [key for g in groups for part in (g.weights, g.input_activations) if part for key in part.set_aside]
        return list(dict.fromkeys(super().unneeded() + inner))


class Gptq(Quantization):
    not_needed: ClassVar[tuple[str, ...]] = (*Quantization.not_needed, *_MACHINERY, "batched_quantization")
    dampening_frac: float | None = Field(None, gt=0, le=1)

    def added_to(self, recipe: Recipe) -> Recipe:
        return _solving(super().added_to(recipe), self.dampening_frac)


class Awq(Quantization):
    not_needed: ClassVar[tuple[str, ...]] = (*Quantization.not_needed, *_MACHINERY, "mappings", "duo_scaling", "n_grid")

    def added_to(self, recipe: Recipe) -> Recipe:
        log.warning("AWQModifier runs as snugfit's solver, which weighs the same activations and folds no scales.")
        return _solving(super().added_to(recipe), None)


class SmoothQuant(Modifier):
    not_needed: ClassVar[tuple[str, ...]] = (
        *_BOOKKEEPING,
        "mappings",
        "num_calibration_steps",
        "calibration_function",
        "requires_calibration_data",
    )
    smoothing_strength: float = Field(0.5, gt=0, le=1)
    algorithm: Literal["smoothquant"] = "smoothquant"

    def added_to(self, recipe: Recipe) -> Recipe:
        method = replace(recipe.method, smoothing=self.smoothing_strength)
        return replace(recipe, smoothed=self._only(recipe.smoothed), method=method)


class SparseGpt(Modifier):
    not_needed: ClassVar[tuple[str, ...]] = (*_BOOKKEEPING, *_MACHINERY, "preserve_sparsity_mask")
    sparsity: float = 0.5
    mask_structure: str = "0:0"
    dampening_frac: float | None = Field(None, gt=0, le=1)
    sparsity_profile: None = None
    owl_m: None = None
    owl_lmbda: None = None

    def added_to(self, recipe: Recipe) -> Recipe:
        if (self.sparsity, self.mask_structure) != (0.5, "2:4"):
            raise InputError('only sparsity 0.5 with mask_structure "2:4" is supported.')
        return _solving(replace(recipe, pruned=self._only(recipe.pruned)), self.dampening_frac)


MODIFIERS: dict[str, type[Modifier]] = {
    "QuantizationModifier": Quantization,
    "GPTQModifier": Gptq,
    "AWQModifier": Awq,
    "SmoothQuantModifier": SmoothQuant,
    "SparseGPTModifier": SparseGpt,
}


def _solving(recipe: Recipe, damping: float | None) -> Recipe:
    return replace(recipe, method=replace(recipe.method, solves=True, damping=damping or recipe.method.damping))
