"""Turns the flags of `compress` into a recipe, and refuses those that cannot go together."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from snugfit.checkpoint.output import names_a_file
from snugfit.compression.recipe import Recipe, Selection, recipe_from_flags
from snugfit.compression.request import Request
from snugfit.config.gguf_mixes import DEFAULT_MIX
from snugfit.config.presets import check_mean_bits
from snugfit.config.settings import Settings
from snugfit.conversion.compatibility.rules import engine_named
from snugfit.utils.errors import InputError

ALGORITHMS = ("auto", "gptq", "rtn")
EFFORTS = ("default", "high")
_MIX_SMOOTHING = 0.4  # less than for W8A8, since the weights lose more than the inputs


def flag_of(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def implied_format(out: Path, format: str | None, engine: str | None) -> str | None:
    """GGUF needs no --format if the output's name or the engine says it."""
    if format:
        return format
    is_gguf = engine_named(engine) == "llama.cpp" if engine else names_a_file(out)
    return "gguf" if is_gguf else None


def check_fit(
    machine: Settings,
    *,
    scheme: str | None,
    bits: float | None,
    recipe: str | os.PathLike[str] | None,
    ignore: str | Sequence[str],
    format: str | None,
) -> None:
    """Refuses the flags that would decide what --fit decides."""
    _refuse_beside(
        "--fit",
        "which chooses integer bit widths for all the blocks' layers",
        scheme=scheme,
        bits=bits,
        recipe=recipe,
        ignore=ignore or None,
        format=format if _is_fp8(format) else None,
        load_in_4bit=machine.load_in_4bit or None,
        load_in_8bit=machine.load_in_8bit or None,
        disk=machine.disk or None,
    )


def choose_recipe(
    path: str | os.PathLike[str] | None,
    *,
    scheme: str | None,
    group_size: int | None,
    bits: float | None,
    sparsity: str | None,
    kv_cache_dtype: str | None,
    smoothing: float | None,
    format: str | None,
) -> Recipe:
    """The recipe in the file `path` if there is one, and otherwise the recipe that the flags describe."""
    if not path:
        default_scheme = "FP8" if _is_fp8(format) else "W4A16"
        if str(format).lower() == "gguf" and not group_size and not sparsity:
            default_scheme = DEFAULT_MIX
        return recipe_from_flags(
            scheme or default_scheme,
            group_size=group_size,
            sparsity=sparsity,
            kv_cache_dtype=kv_cache_dtype,
            smoothing=smoothing,
        )

    from snugfit.compression.recipe_file import read_recipe  # other runs do not spend memory on pydantic

    _refuse_beside(
        "--recipe",
        "which says what is done",
        scheme=scheme,
        group_size=group_size,
        bits=bits,
        sparsity=sparsity,
        kv_cache_dtype=kv_cache_dtype,
        smoothing=smoothing,
    )
    return read_recipe(Path(path).expanduser())


def with_algorithm(recipe: Recipe, algorithm: str, positive_scales: bool, has_data: bool) -> Recipe:
    name = algorithm.lower()
    if name not in ALGORITHMS:
        raise InputError(f"--algorithm {algorithm} is not known. Choose {', '.join(ALGORITHMS)}.")
    uses_gptq = name == "gptq"
    if name == "auto":
        uses_gptq = recipe.method.uses_gptq or has_data
    return recipe.with_method(uses_gptq=uses_gptq, positive_scales=positive_scales)


def with_effort(recipe: Recipe, effort: str, algorithm: str) -> Recipe:
    name = str(effort).lower()
    if name not in EFFORTS:
        raise InputError(f"--effort {effort} is not known. Choose {' or '.join(EFFORTS)}.")
    if name == "default" and not recipe.method.high_effort:
        return recipe
    if algorithm.lower() == "rtn":
        asker = "--effort high" if name == "high" else "This recipe"
        raise InputError(f"{asker} cannot go with --algorithm rtn, which does not calibrate.")
    return recipe.with_method(high_effort=True, uses_gptq=True)


def with_bits(request: Request, bits: float) -> Request:
    """The request in mixed precision, with this mean number of bits a weight."""
    check_mean_bits(bits, request.recipe.name, [scheme for _, scheme in request.recipe.schemes])
    if request.engine == "lmdeploy":
        raise InputError("--bits cannot go with --for lmdeploy, which reads all layers in one scheme.")
    return replace(request, bits=bits, recipe=replace(request.recipe, name="mixed"))


def with_mix_defaults(request: Request, smoothing_is_stated: bool) -> Request:
    """A calibrated mix is smoothed, since llama.cpp rounds the inputs of K-quants to 8 bits in blocks of 256."""
    recipe = request.recipe
    if not request.mix or not recipe.method.uses_gptq:
        return request
    if not smoothing_is_stated:
        recipe = replace(recipe.with_method(smoothing=_MIX_SMOOTHING), smoothed=Selection())
    return replace(request, recipe=recipe)


def _is_fp8(format: str | None) -> bool:
    return str(format).lower() == "fp8"


def _refuse_beside(flag: str, reason: str, **others: object) -> None:
    for keyword, value in others.items():
        if value is not None:
            raise InputError(f"{flag_of(keyword)} cannot go with {flag}, {reason}.")
