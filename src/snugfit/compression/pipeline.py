"""`snugfit.compress`."""

import logging
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any

import torch

from snugfit.architectures.described import meta_model_without_download
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.copying import SideFiles, fetch_requested
from snugfit.checkpoint.output import check_output, check_room_for_copies, names_a_file, work_folder
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.record import recorded_failure, require_unchanged
from snugfit.compression.calibration.data_parallel import join_data_parallel
from snugfit.compression.documents.origin import Origin
from snugfit.compression.execution import Execution
from snugfit.compression.fitting import Fit
from snugfit.compression.job import Job
from snugfit.compression.journal import Journal
from snugfit.compression.layers import choose_layers
from snugfit.compression.memory_limit import MemoryLimit
from snugfit.compression.mixed_precision import MixedPrecision
from snugfit.compression.recipe import Recipe, recipe_from_flags
from snugfit.compression.report import Estimate, Report
from snugfit.compression.request import Request, request_for
from snugfit.config.presets import check_mean_bits
from snugfit.config.settings import Settings
from snugfit.conversion.gguf import gguf_file
from snugfit.data.records import require_data
from snugfit.utils.errors import InputError, require_min

PathLike = str | os.PathLike[str]
log = logging.getLogger(__name__)

_SHARE_OF_SPARE_GPU = 0.75  # that activations may take; the rest allows for the allocator's holes
ALGORITHMS = {"auto": True, "gptq": True, "rtn": False}  # whether each solves


@torch.no_grad()
def compress(
    model: PathLike,
    out: PathLike,
    *,
    scheme: str | None = None,
    group_size: int | None = None,
    bits: float | None = None,
    sparsity: str | None = None,
    smoothing: float | None = None,
    kv_cache_dtype: str | None = None,
    recipe: PathLike | None = None,
    format: str | None = None,
    engine: str | None = None,
    algorithm: str = "auto",
    ignore: str | Sequence[str] = (),
    quantize_embedding: bool = False,
    quantize_vision: bool = False,
    positive_scales: bool = False,
    data: PathLike | None = None,
    data_column: str | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    seed: int = 0,
    device: str = "auto",
    max_memory: str | float | None = None,
    gpu_memory: str | float | Sequence[str | float] | None = None,
    fit: bool = False,
    tensor_parallel_size: int = 1,
    copy: str | Sequence[str] = (),
    trust_remote_code: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **memory: Any,
) -> Report | Estimate:
    """Quantizes a model into the folder `out`, reads it back and compares it with the source.

    A model that fails the comparison is still written, but never over another. Check `passed` on the report.
    With `dry_run`, nothing is done, and the result is an Estimate.
    With `fit`, the memory options of `load` describe the machine that the result is for.
    """
    stated = _stated_options(locals())
    started, out = time.perf_counter(), Path(out).expanduser()
    require_min(1, samples=samples, tensor_parallel_size=tensor_parallel_size)
    require_min(3, seq_len=seq_len)
    require_data(data, data_column)
    target = Settings(**memory)
    if fit:
        _refuse_beside(
            "--fit",
            "which chooses integer widths for all the blocks' layers",
            scheme=scheme,
            bits=bits,
            recipe=recipe,
            ignore=ignore or None,
            format=format if str(format).lower() == "fp8" else None,
            **_rounding_of(target),
        )
        machine = {"gpu_memory": gpu_memory, "kv_cache_dtype": kv_cache_dtype or "auto"}
        fitting = Fit(replace(target, tensor_parallel_size=tensor_parallel_size, **machine).resolve())  # type: ignore[arg-type]
        choice = fitting.choose(model, group_size, *_widths_of(format, engine))
        scheme, bits, gpu_memory, kv_cache_dtype = choice.scheme, choice.bits, None, None
    elif memory:
        raise InputError(f"--{min(memory).replace('_', '-')} goes with --fit. The cap on this run is --max-memory.")
    flags = {"sparsity": sparsity, "kv_cache_dtype": kv_cache_dtype, "smoothing": smoothing}
    if recipe:
        steps = _recipe_in(Path(recipe).expanduser(), scheme=scheme, group_size=group_size, bits=bits, **flags)
    else:
        usual = "FP8" if str(format).lower() == "fp8" else "W4A16"
        steps = recipe_from_flags(scheme or usual, group_size, sparsity, kv_cache_dtype, smoothing)
    steps = _with_method(steps, algorithm, positive_scales, has_data=bool(data))
    request = replace(
        request_for(steps, format, engine, groups_are_stated=bool(recipe or group_size)),
        ignore=(ignore,) if isinstance(ignore, str) else tuple(ignore),
        embedding=quantize_embedding,
        vision=quantize_vision,
        ranks=tensor_parallel_size,
    )
    if bits and scheme and not fit:
        log.warning("--bits chooses the widths. --scheme says only whether there are zero points.")
    request = request if bits is None else _with_bits(request, bits)
    request.check_flags()
    patterns = (copy,) if isinstance(copy, str) else tuple(copy)
    if request.is_gguf:
        check_room_for_copies(out, patterns)

    with join_data_parallel(device) as ranks:
        cap = MemoryLimit.of(max_memory, gpu_memory, ranks)
        source = meta_model_without_download(model, trust_remote_code) if dry_run else None
        source = source or MetaModel(Checkpoint(model), trust_remote_code)
        if source.checkpoint.vision_encoder_folder:
            raise InputError(f"{model} has the original LLaVA layout. First `snugfit convert --for transformers`.")
        if recorded_failure(source.checkpoint.folder):
            log.warning("%s failed its verification, so what is made from it will fail too.", model)
        if not dry_run:
            inputs = [Path(path) for path in (data, recipe) if path]
            check_output(out, source.checkpoint.folder, overwrite, *inputs, is_gguf=request.is_gguf)
            require_unchanged(source.checkpoint)
        fetch_requested(model, patterns)
        side_files = SideFiles.of(source.checkpoint, patterns)
        if ranks.is_first and not (request.is_gguf and names_a_file(out)):
            side_files.note_left_out()
        layers = choose_layers(source, request)
        widths = None if bits is None else MixedPrecision.allowed(layers, bits, groups_are_stated=bool(group_size))
        (layers.with_schemes(widths.smallest) if widths else layers).check_engine()
        if request.is_gguf and not source.checkpoint.is_described:
            gguf_file(source, layers.plan)  # it refuses now what it could not write later
        job = Job.with_text(
            layers,
            widths,
            side_files,
            out,
            overwrite,
            seed,
            data=data,
            data_column=data_column,
            samples=samples,
            seq_len=seq_len,
            max_memory=cap.host,
        )
        has_text = not overwrite and ranks.from_first(lambda: Journal(work_folder(out), ranks).has("text"))
        estimate, author = cap.estimate(job, has_text, dry_run)
        if dry_run:
            return estimate
        with cap.kept(estimate):
            origin = Origin.of(model, source.checkpoint.folder, stated)
            room = int(_SHARE_OF_SPARE_GPU * (cap.gpu - estimate.gpu_memory_bytes))
            shows_progress = progress and ranks.is_first
            execution = Execution(job, ranks, author, origin, room, estimate.peak_memory_bytes, started, shows_progress)
            report = execution.run()
    if fit and report.passed and ranks.is_first and not request.is_gguf:
        fitting.check(out)
    return report


def _stated_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those that differ from their defaults, and shape the result."""
    defaults = {
        name: own.default for name, own in signature(compress).parameters.items() if own.kind is own.KEYWORD_ONLY
    }
    stated = {name: arguments[name] for name, default in defaults.items() if arguments[name] not in (default, [])}
    of_this_run = {"device", "overwrite", "progress"}
    if arguments["data"]:  # otherwise the caps choose the copy of the model that writes the text
        of_this_run |= {"max_memory"} if arguments["fit"] else {"max_memory", "gpu_memory"}
    return {
        name: value
        for name, value in (stated | arguments["memory"]).items()
        if name not in of_this_run and value is not None
    }


def _widths_of(format: str | None, engine: str | None) -> tuple[tuple[int, ...], bool]:
    """Those that the format holds, and whether each layer may have its own."""
    target = request_for(recipe_from_flags("W4A16", None, None, None, None), format, engine, False).target
    return tuple(target.bits), target.format == "compressed-tensors" and str(engine).lower() != "lmdeploy"


def _rounding_of(settings: Settings) -> dict[str, object]:
    return {name: getattr(settings, name) or None for name in ("load_in_4bit", "load_in_8bit", "disk")}


def _refuse_beside(flag: str, reason: str, **flags: object) -> None:
    for name, value in flags.items():
        if value is not None:
            raise InputError(f"--{name.replace('_', '-')} cannot go with {flag}, {reason}.")


def _recipe_in(path: Path, **flags: object) -> Recipe:
    from snugfit.compression.recipe_file import read_recipe  # pydantic's memory is not spent on other runs

    _refuse_beside("--recipe", "which says what is done", **flags)
    return read_recipe(path)


def _with_method(recipe: Recipe, algorithm: str, positive_scales: bool, has_data: bool) -> Recipe:
    if algorithm.lower() not in ALGORITHMS:
        raise InputError(f"--algorithm {algorithm} is not known. Choose {', '.join(ALGORITHMS)}.")
    solves = ALGORITHMS[algorithm.lower()] and (recipe.method.solves or has_data or algorithm.lower() != "auto")
    return replace(recipe, method=replace(recipe.method, solves=solves, positive_scales=positive_scales))


def _with_bits(request: Request, bits: float) -> Request:
    check_mean_bits(bits, request.recipe.name, [scheme for _, scheme in request.recipe.schemes])
    if request.engine == "lmdeploy":
        raise InputError("--bits cannot go with --for lmdeploy, which reads all layers in one scheme.")
    return replace(request, bits=bits, recipe=replace(request.recipe, name="mixed"))
