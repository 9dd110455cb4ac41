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

# Keys that steer llm-compressor's own machinery, and those that it writes into the recipes that it saves.
_MACHINERY = ("sequential_update", "sequential_targets", "block_size", "offload_hessians", "offload_device", "actorder")
_OBSERVERS = ("observer", "observer_kwargs", "weight_observer", "input_observer", "output_observer")
_BOOKKEEPING = ("index", "group", "start", "end", "update", "initialized_", "finalized_", "started_", "ended_")

_FLOAT4_GROUP_SIZES = (16, 32)


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [value]
    return value or []


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _split_at_x(value: Any) -> Any:
    """A block structure may be written as "128x128"."""
    return value.split("x") if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Strategy = Literal["tensor", "channel", "group", "block", "token", "tensor_group"]


class Section(BaseModel):
    """A mapping in a recipe. Unknown keys are errors. Keys in `not_needed` are accepted, and have no effect."""

    model_config = ConfigDict(extra="forbid")
    not_needed: ClassVar[tuple[str, ...]] = ()
    set_aside: tuple[str, ...] = Field((), alias="set aside", exclude=True)  # the keys in `not_needed` that were given

    @model_validator(mode="before")
    @classmethod
    def _set_aside_unneeded(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {key.lower().replace("-", "_"): value for key, value in values.items()}
        needed = {key: value for key, value in given.items() if key not in cls.not_needed}
        return needed | {"set aside": [key for key in cls.not_needed if given.get(key)]}


class QuantizationArgs(Section):
    not_needed: ClassVar[tuple[str, ...]] = (*_OBSERVERS, "actorder", "scale_dtype", "zp_dtype")
    num_bits: int = Field(8, ge=2, le=8)
    type: Annotated[Literal["int", "float"], BeforeValidator(_lowered)] = "int"
    symmetric: bool = True
    strategy: Annotated[Strategy | None, BeforeValidator(_lowered)] = None
    group_size: int | None = None
    block_structure: Annotated[tuple[int, int] | None, BeforeValidator(_split_at_x)] = None
    dynamic: bool | Literal["local"] = False

    def to_config(self) -> dict[str, Any]:
        """Checks the arguments, and gives them as a compressed-tensors config holds them."""
        strategy = self.strategy or self._implied_strategy()
        has_groups = strategy in ("group", "tensor_group")
        if has_groups and (self.group_size or 0) < 8:
            raise InputError(f"strategy {strategy} needs a group_size of 8 or more.")
        if strategy == "block" and min(self.block_structure or [0]) < 8:
            raise InputError("strategy block needs a block_structure such as [128, 128].")
        if self.type == "float":
            is_fp4 = self.num_bits == 4 and self.group_size in _FLOAT4_GROUP_SIZES
            if not self.symmetric or not (self.num_bits == 8 or is_fp4):
                raise InputError("floats must be symmetric, and of 8 bits, or of 4 in groups of 16 or 32.")
        return self.model_dump() | {"strategy": strategy, "group_size": self.group_size if has_groups else None}

    def _implied_strategy(self) -> Strategy:
        if self.block_structure:
            return "block"
        if self.group_size is None:
            return "tensor"
        return "channel" if self.group_size == -1 else "group"


class ConfigGroup(Section):
    not_needed: ClassVar[tuple[str, ...]] = ("format",)
    targets: Names = ()
    weights: QuantizationArgs
    input_activations: QuantizationArgs | None = None
    output_activations: None = None

    def scheme(self) -> Scheme:
        inputs = self.input_activations.to_config() if self.input_activations else None
        weights = self.weights.to_config()

        strategies = ("channel", "group") if self.weights.type == "int" else ("tensor", "channel", "block")
        is_fp4 = self.weights.type == "float" and self.weights.num_bits == 4
        if weights["strategy"] not in strategies and not is_fp4:
            raise InputError(f"{self.weights.type} weights take the strategy {' or '.join(strategies)}.")
        if inputs and inputs["dynamic"] is not True:
            has_tensor_scale = inputs["strategy"] in ("tensor", "tensor_group")
            if not inputs["symmetric"] or not has_tensor_scale:
                raise InputError("static input_activations must be symmetric, with the strategy tensor.")
        return scheme_of({"weights": weights, "input_activations": inputs})


class Modifier(Section):
    not_needed: ClassVar[tuple[str, ...]] = _BOOKKEEPING
    targets: Names = ("Linear",)
    ignore: Names = ()

    def added_to(self, recipe: Recipe) -> Recipe:
        raise NotImplementedError

    def unneeded_keys(self) -> list[str]:
        """The keys that a user gave and that have no effect."""
        return [key for key in self.set_aside if key not in _BOOKKEEPING]

    def _selection(self, earlier: Selection | None) -> Selection:
        """This modifier's layers, which must be those of any earlier modifier of its kind."""
        selection = Selection(self.targets, self.ignore)
        if earlier is not None and earlier != selection:
            raise InputError("an earlier one has other targets. Give all of them in one modifier.")
        return selection


class QuantizationModifier(Modifier):
    not_needed: ClassVar[tuple[str, ...]] = (
        *_BOOKKEEPING,
        *_OBSERVERS,
        "bypass_divisibility_checks",
        "requires_calibration_data",
    )
    scheme: str | dict[str, Names] | None = None
    config_groups: dict[str, ConfigGroup] | None = None
    kv_cache_scheme: QuantizationArgs | None = None

    def added_to(self, recipe: Recipe) -> Recipe:
        if self.scheme and self.config_groups:
            raise InputError("give scheme or config_groups, not both.")
        schemes_by_targets = self._schemes_by_targets()

        ignore = self.ignore
        for targets, scheme in schemes_by_targets:
            if not scheme:  # UNQUANTIZED keeps the layers that it names out of the other schemes
                ignore += tuple(target for target in targets if kind_of(target) != "class")
        schemes = tuple((Selection(targets, ignore), scheme) for targets, scheme in schemes_by_targets if scheme)

        if self.kv_cache_scheme:
            _check_kv_cache_scheme(self.kv_cache_scheme)
            recipe = recipe.with_method(kv_cache_scales=True)
        return replace(recipe, schemes=schemes + recipe.schemes)  # a later modifier takes precedence

    def unneeded_keys(self) -> list[str]:
        keys = super().unneeded_keys()
        for group in (self.config_groups or {}).values():
            keys += group.weights.set_aside
            if group.input_activations:
                keys += group.input_activations.set_aside
        return list(dict.fromkeys(keys))

    def _schemes_by_targets(self) -> list[tuple[tuple[str, ...], Scheme | None]]:
        targets_by_name = {self.scheme: self.targets} if isinstance(self.scheme, str) else self.scheme
        pairs = []
        for name, targets in (targets_by_name or {}).items():
            _, scheme = scheme_named(name, "the scheme")
            pairs.append((targets, scheme))
        for group in (self.config_groups or {}).values():
            pairs.append((group.targets or self.targets, group.scheme()))
        return pairs


class GPTQModifier(QuantizationModifier):
    not_needed: ClassVar[tuple[str, ...]] = (*QuantizationModifier.not_needed, *_MACHINERY, "batched_quantization")
    dampening_frac: float | None = Field(None, gt=0, le=1)

    def added_to(self, recipe: Recipe) -> Recipe:
        return _with_solver(super().added_to(recipe), self.dampening_frac)


class AWQModifier(QuantizationModifier):
    not_needed: ClassVar[tuple[str, ...]] = (
        *QuantizationModifier.not_needed,
        *_MACHINERY,
        "mappings",
        "duo_scaling",
        "n_grid",
    )

    def added_to(self, recipe: Recipe) -> Recipe:
        log.warning("AWQModifier runs as snugfit's solver, which weighs the same activations and folds no scales.")
        return _with_solver(super().added_to(recipe), dampening=None)


class AutoRoundModifier(QuantizationModifier):
    not_needed: ClassVar[tuple[str, ...]] = (
        *QuantizationModifier.not_needed,
        *_MACHINERY,
        "iters",
        "lr",
        "batch_size",
        "enable_torch_compile",
        "device_ids",
        "disable_opt_rtn",
    )

    def added_to(self, recipe: Recipe) -> Recipe:
        log.warning("AutoRoundModifier runs as snugfit's solver at --effort high.")
        return super().added_to(recipe).with_method(uses_gptq=True, high_effort=True)


class RotationModifier(Modifier):
    """SpinQuant or QuIP. Their rotations would untie the embedding, or need kernels that few engines have."""

    not_needed: ClassVar[tuple[str, ...]] = (
        *_BOOKKEEPING,
        "rotations",
        "transform_type",
        "transform_block_size",
        "transform_config",
        "randomize",
        "learnable",
        "precision",
        "mappings",
        "norm_mappings",
        "requires_calibration_data",
    )

    def added_to(self, recipe: Recipe) -> Recipe:
        log.warning("snugfit rotates no weights. In place of the recipe's rotations, its solver runs at --effort high.")
        return recipe.with_method(uses_gptq=True, high_effort=True)


class SmoothQuantModifier(Modifier):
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
        recipe = replace(recipe, smoothed=self._selection(recipe.smoothed))
        return recipe.with_method(smoothing=self.smoothing_strength)


class SparseGPTModifier(Modifier):
    not_needed: ClassVar[tuple[str, ...]] = (*_BOOKKEEPING, *_MACHINERY, "preserve_sparsity_mask")
    sparsity: float = 0.5
    mask_structure: str = "0:0"
    dampening_frac: float | None = Field(None, gt=0, le=1)
    sparsity_profile: None = None
    owl_m: None = None
    owl_lmbda: None = None

    def added_to(self, recipe: Recipe) -> Recipe:
        if self.sparsity != 0.5 or self.mask_structure != "2:4":
            raise InputError('only sparsity 0.5 with mask_structure "2:4" is supported.')
        recipe = replace(recipe, pruned=self._selection(recipe.pruned))
        return _with_solver(recipe, self.dampening_frac)


MODIFIERS: dict[str, type[Modifier]] = {
    "QuantizationModifier": QuantizationModifier,
    "GPTQModifier": GPTQModifier,
    "AWQModifier": AWQModifier,
    "AutoRoundModifier": AutoRoundModifier,
    "SpinQuantModifier": RotationModifier,
    "QuIPModifier": RotationModifier,
    "SmoothQuantModifier": SmoothQuantModifier,
    "SparseGPTModifier": SparseGPTModifier,
}


def _check_kv_cache_scheme(args: QuantizationArgs) -> None:
    strategy = args.to_config()["strategy"]
    if args.type != "float" or args.num_bits != 8 or strategy != "tensor" or args.dynamic:
        raise InputError("kv_cache_scheme must be static 8-bit floats with the strategy tensor.")


def _with_solver(recipe: Recipe, dampening: float | None) -> Recipe:
    return recipe.with_method(uses_gptq=True, dampening=dampening or recipe.method.dampening)
