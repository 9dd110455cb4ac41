"""A recipe, joined to a format that holds its schemes."""

import logging
from dataclasses import dataclass, replace

from snugfit.compression.recipe import Recipe
from snugfit.config.gguf_mixes import MIXES, mix_for_bits
from snugfit.config.gguf_types import GgufScheme
from snugfit.config.presets import has_free_groups, regrouped
from snugfit.config.scheme import Scheme
from snugfit.conversion.compatibility.rules import engine_named
from snugfit.conversion.compatibility.targets import FORMATS, Target, engine_targets, exact_scheme, format_named
from snugfit.formats.layouts.compressed_tensors import METHOD as DEFAULT_FORMAT
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    target: Target
    engine: str | None
    ignore: tuple[str, ...] = ()
    quantize_embedding: bool = False
    quantize_vision: bool = False
    bits: float | None = None  # in mixed precision, the limit on the mean bits a weight
    tensor_parallel_size: int = 1  # that the result will be run with
    is_repacked: bool = False  # a GGUF that is made from compressed-tensors, to finish a run of an earlier release

    @property
    def is_gguf(self) -> bool:
        return self.target.format == "gguf"

    @property
    def format(self) -> str:
        return DEFAULT_FORMAT if self.is_repacked else self.target.format

    @property
    def mix(self) -> str | None:
        """The GGUF mix that gives each layer its type, until mixed precision has chosen."""
        if self.is_gguf and self.bits and not self.is_repacked:
            return mix_for_bits(self.bits)
        return self.recipe.name if self.recipe.name in MIXES else None

    def columns_per_rank(self, layer: str, columns: int) -> int:
        """Tensor parallelism shards the columns of the layers that write to the residual stream."""
        if layer.endswith(("o_proj", "down_proj")):
            return columns // self.tensor_parallel_size
        return columns

    def check_flags(self) -> None:
        """Refuses, or warns of, each flag that would have no effect."""
        schemes = [scheme for _, scheme in self.recipe.schemes]
        flags = {"--quantize-embedding": self.quantize_embedding, "--quantize-vision": self.quantize_vision}
        for flag, is_given in flags.items():
            if is_given and not schemes:
                raise InputError(f"{flag} cannot go with {self.recipe.name}.")
            if is_given and self.format == "fp8":
                raise InputError(f"{flag} cannot go with the format fp8.")
        if self.is_gguf and self.quantize_vision:
            raise InputError("--quantize-vision cannot go with GGUF, in which snugfit writes only the language model.")
        if self.mix and self.recipe.pruned:
            raise InputError(f"--sparsity cannot go with {self.recipe.name}. In GGUF it goes with W4A16 or W8A16.")
        if self.mix and self.recipe.method.positive_scales:
            raise InputError(f"--positive-scales cannot go with {self.recipe.name}: llama.cpp reads either sign.")
        if self.recipe.method.positive_scales and not any(scheme.kind == "int" for scheme in schemes):
            log.warning("--positive-scales is not needed: only integer schemes have negative scales.")


def request_for(recipe: Recipe, format: str | None, engine: str | None, groups_are_stated: bool) -> Request:
    """Takes the first format that holds the recipe, of those that `format` and `engine` allow."""
    if format:
        format = format_named(format)
    if engine:
        engine = engine_named(engine)
    if recipe.name in MIXES and not format and not engine:
        format = "gguf"
    targets = engine_targets(engine, format) if engine else [FORMATS[format or DEFAULT_FORMAT]]
    default_first = sorted(targets, key=lambda target: target.format != DEFAULT_FORMAT)
    for target in default_first:
        candidate = recipe if groups_are_stated else _in_largest_groups(recipe, target)
        if _holds(target, candidate):
            return Request(candidate, target, engine)

    description = "; ".join(str(scheme) for _, scheme in recipe.schemes)
    if recipe.method.kv_cache_scales:
        description += " with KV cache scales"
    advice = f"The format {DEFAULT_FORMAT} holds every scheme."
    if any(isinstance(scheme, GgufScheme) for _, scheme in recipe.schemes):
        advice = "It is a type of GGUF, for llama.cpp."
    if format == "bf16":
        advice = "`snugfit convert` writes bf16."
    raise InputError(f"{engine or format} does not take {recipe.name} ({description or 'floats'}). {advice}")


def _in_largest_groups(recipe: Recipe, target: Target) -> Recipe:
    schemes = []
    for selection, scheme in recipe.schemes:
        if target.group_sizes and has_free_groups(scheme):
            scheme = regrouped(scheme, max(target.group_sizes))
        schemes.append((selection, scheme))
    return replace(recipe, schemes=tuple(schemes))


def _holds(target: Target, recipe: Recipe) -> bool:
    schemes = [scheme for _, scheme in recipe.schemes]
    if not all(_holds_unchanged(target, scheme) for scheme in schemes):
        return False
    if target.format == "gguf" and any(scheme.kind == "mxfp4" for scheme in schemes):  # only `convert` keeps it
        return False
    if target.format != DEFAULT_FORMAT and len(set(schemes)) != 1:  # the other formats hold exactly one scheme
        return False
    return bool(target.activations) or not recipe.method.kv_cache_scales


def _holds_unchanged(target: Target, scheme: Scheme) -> bool:
    """Whether the target stores this very scheme, whatever the dtype of its scales."""
    stored = exact_scheme(scheme, scheme.group_size or 1, target)
    return isinstance(stored, Scheme) and replace(stored, scale_dtype=scheme.scale_dtype) == scheme
