"""A recipe, joined to a format that holds its schemes."""

import logging
from dataclasses import dataclass, replace

from snugfit.compression.recipe import Recipe
from snugfit.config.presets import has_free_groups, regrouped
from snugfit.config.scheme import Scheme
from snugfit.conversion.compatibility.rules import engine_named
from snugfit.conversion.compatibility.targets import FORMATS, Target, engine_targets, exact_scheme, format_named
from snugfit.formats.layouts.compressed_tensors import METHOD as OWN_FORMAT
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    target: Target
    engine: str | None
    ignore: tuple[str, ...] = ()
    embedding: bool = False
    vision: bool = False
    bits: float | None = None  # the mean that widths chosen layer by layer may reach
    ranks: int = 1  # of tensor parallelism, that the result is meant for

    @property
    def is_gguf(self) -> bool:
        return self.target.format == "gguf"

    @property
    def format(self) -> str:
        """That is written and proved. GGUF is repacked from it."""
        return OWN_FORMAT if self.is_gguf else self.target.format

    def columns_on_a_rank(self, layer: str, columns: int) -> int:
        """Engines cut the inputs of the layers that write to the residual stream."""
        return columns // self.ranks if layer.endswith(("o_proj", "down_proj")) else columns

    def check_flags(self) -> None:
        """None may be without effect in silence."""
        schemes = [scheme for _, scheme in self.recipe.schemes]
        for flag, given in (("--quantize-embedding", self.embedding), ("--quantize-vision", self.vision)):
            if given and (not schemes or self.format == "fp8"):
                raise InputError(f"{flag} cannot go with {'the format fp8' if schemes else self.recipe.name}.")
        if self.recipe.method.positive_scales and not any(scheme.kind == "int" for scheme in schemes):
            log.warning("--positive-scales is not needed: only integer schemes have negative scales.")


def request_for(recipe: Recipe, format: str | None, engine: str | None, groups_are_stated: bool) -> Request:
    format, engine = format and format_named(format), engine and engine_named(engine)
    targets = engine_targets(engine, format) if engine else [FORMATS[format or OWN_FORMAT]]
    for target in sorted(targets, key=lambda target: target.format != OWN_FORMAT):
        schemes = tuple(
            (selection, scheme if groups_are_stated else _in_largest_groups(scheme, target))
            for selection, scheme in recipe.schemes
        )
        if _holds(target, [scheme for _, scheme in schemes]) and (target.activations or not recipe.method.cache_scales):
            return Request(replace(recipe, schemes=schemes), target, engine)
    what = "; ".join(str(scheme) for _, scheme in recipe.schemes) + " with cache scales" * recipe.method.cache_scales
    way_out = "`snugfit convert` writes bf16." if format == "bf16" else f"The format {OWN_FORMAT} holds every scheme."
    raise InputError(f"{engine or format} does not take {recipe.name} ({what or 'floats'}). {way_out}")


def _in_largest_groups(scheme: Scheme, target: Target) -> Scheme:
    return regrouped(scheme, max(target.group_sizes)) if target.group_sizes and has_free_groups(scheme) else scheme


def _holds(target: Target, schemes: list[Scheme]) -> bool:
    def is_unchanged(scheme: Scheme) -> bool:
        held = exact_scheme(scheme, scheme.group_size or 1, target)
        return isinstance(held, Scheme) and replace(held, scale_dtype=scheme.scale_dtype) == scheme

    if not schemes:
        return target.format == OWN_FORMAT
    return all(map(is_unchanged, schemes)) and (target.format == OWN_FORMAT or len(set(schemes)) == 1)
