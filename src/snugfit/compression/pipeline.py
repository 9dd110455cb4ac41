"""`snugfit.compress`: resolves the options into a job, checks that it fits, and hands it to `Execution`."""

import logging
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

import torch

from snugfit.architectures.described import meta_model_without_download, refuse_before_download
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.copying import SideFiles, fetch_requested
from snugfit.checkpoint.output import GGUF_FILE, check_copy_target, check_output, names_a_file, work_dir_of
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.record import recorded_failure, require_unchanged
from snugfit.compression import flags
from snugfit.compression.assignment import choose_layers
from snugfit.compression.calibration.data_parallel import join_data_parallel
from snugfit.compression.documents.origin import Origin
from snugfit.compression.execution import Execution
from snugfit.compression.fitting import Fit
from snugfit.compression.given_model import described, given_model, on_disk
from snugfit.compression.job import Job
from snugfit.compression.journal import TEXT_STEP, Journal
from snugfit.compression.layers import Layers
from snugfit.compression.memory_limit import MemoryLimit
from snugfit.compression.migration import has_repacked_gguf_run
from snugfit.compression.mixed_precision import MixedPrecision
from snugfit.compression.report import Estimate, Report
from snugfit.compression.request import request_for
from snugfit.compression.upload import Upload
from snugfit.config.settings import Settings
from snugfit.conversion.gguf import gguf_file, language_model_of
from snugfit.data.given import as_data
from snugfit.data.records import require_data
from snugfit.utils.errors import InputError, require_min

PathLike = str | os.PathLike[str]
log = logging.getLogger(__name__)

# Activations may take this much of the GPU memory that the estimate leaves. The rest allows for fragmentation.
_SPARE_GPU_FRACTION = 0.75


@torch.no_grad()
def compress(
    model: PathLike | torch.nn.Module,
    out: PathLike,
    *,
    revision: str | None = None,
    base_model: PathLike | None = None,
    tokenizer: Any = None,
    processor: Any = None,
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
    effort: str = "default",
    ignore: str | Sequence[str] = (),
    quantize_embedding: bool = False,
    quantize_vision: bool = False,
    positive_scales: bool = False,
    data: PathLike | Iterable[Any] | None = None,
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
    push_to_hub: str | None = None,
    public: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **memory: Any,
) -> Report | Estimate:
    """Quantizes a model into the folder `out`, reads it back and compares it with the source.

    `model` may be one that transformers or PEFT has loaded, and `data` an iterable of texts, chats or records.
    A model that fails the comparison is still written, but never over another. Check `passed` on the report.
    With `dry_run`, nothing is done, and the result is an Estimate.
    With `fit`, the memory options of `load` describe the machine that the result is for.
    """
    data = as_data(data)
    arguments = dict(locals())
    started = time.perf_counter()
    out = Path(out).expanduser()
    require_min(1, samples=samples, tensor_parallel_size=tensor_parallel_size)
    require_min(3, seq_len=seq_len)
    require_data(data, data_column)
    given = given_model(
        model, revision=revision, base_model=base_model, tokenizer=tokenizer, processor=processor, copies=bool(copy)
    )
    upload = Upload.checked(push_to_hub, public, out, overwrite)

    format = flags.implied_format(out, format, engine)

    # With --fit, the target machine decides the scheme.
    machine = Settings(**memory)
    fitting = None
    if fit:
        flags.check_fit(machine, scheme=scheme, bits=bits, recipe=recipe, ignore=ignore, format=format)
        machine = replace(
            machine,
            tensor_parallel_size=tensor_parallel_size,
            gpu_memory=gpu_memory,
            kv_cache_dtype=kv_cache_dtype or "auto",
        )
        fitting = Fit(machine.resolve())
        with described(given) as name:
            choice = fitting.choose(name, group_size, format, engine)
        scheme = choice.scheme
        bits = choice.bits
        # These two described the target machine, so they do not apply to this run.
        gpu_memory = None
        kv_cache_dtype = None
    elif memory:
        flag = flags.flag_of(min(memory))
        raise InputError(f"{flag} goes with --fit. The memory limit of this run is --max-memory.")

    # Resolve the flags into a request, before the model is opened.
    is_repacked = not overwrite and has_repacked_gguf_run(out)
    if is_repacked and not (scheme or recipe):
        scheme = "W4A16"  # the default when that run began
    chosen_recipe = flags.choose_recipe(
        recipe,
        scheme=scheme,
        group_size=group_size,
        bits=bits,
        sparsity=sparsity,
        kv_cache_dtype=kv_cache_dtype,
        smoothing=smoothing,
        format=format,
    )
    chosen_recipe = flags.with_algorithm(chosen_recipe, algorithm, positive_scales, has_data=bool(data))
    chosen_recipe = flags.with_effort(chosen_recipe, effort, algorithm)
    request = request_for(chosen_recipe, format, engine, groups_are_stated=bool(recipe or group_size))
    request = replace(
        request,
        ignore=_as_tuple(ignore),
        quantize_embedding=quantize_embedding,
        quantize_vision=quantize_vision,
        tensor_parallel_size=tensor_parallel_size,
        is_repacked=is_repacked and request.is_gguf and not request.mix,
    )
    if bits and scheme and not (fit or is_repacked):
        log.warning("--bits chooses the bit widths. --scheme says only whether there are zero points.")
    if bits is not None:
        request = flags.with_bits(request, bits)
    request = flags.with_mix_defaults(request, smoothing_is_stated=smoothing is not None or bool(recipe))
    request.check_flags()
    copy_patterns = _as_tuple(copy)
    if request.is_gguf:
        check_copy_target(out, copy_patterns)

    opened = described(given) if dry_run else on_disk(given, out, overwrite)
    with join_data_parallel(device) as ranks, opened as name:
        memory_limit = MemoryLimit.of(max_memory, gpu_memory, ranks)

        # Open the source, and choose the files that are copied from it.
        source = _open_source(name, trust_remote_code, dry_run)
        if not dry_run:
            input_files = [Path(path) for path in (data, recipe) if path and isinstance(path, str | os.PathLike)]
            for folder in source.checkpoint.source_folders:
                check_output(out, folder, overwrite, *input_files, is_gguf=request.is_gguf)
            require_unchanged(source.checkpoint)
        fetch_requested(name, copy_patterns)
        side_files = SideFiles.of(source.checkpoint, copy_patterns)
        is_single_file = request.is_gguf and names_a_file(out)
        if ranks.is_first and not is_single_file:
            side_files.note_left_out()

        # Choose the layers and the text.
        layers = choose_layers(source, request)
        mixed_precision = _mixed_precision(layers, groups_are_stated=bool(group_size))
        _check_result_loads(layers, mixed_precision)
        job = Job.of(
            layers,
            mixed_precision,
            side_files=side_files,
            out=out,
            overwrite=overwrite,
            seed=seed,
            data=data,
            data_column=data_column,
            samples=samples,
            seq_len=seq_len,
            max_memory=memory_limit.host,
        )

        # Estimate the job. An unfinished run may have generated the text already, which saves memory.
        journal = Journal(work_dir_of(out), ranks)
        has_text = not overwrite and ranks.run_on_first_rank(lambda: journal.has(TEXT_STEP))
        if not has_text:
            job = memory_limit.fitted(job)
        estimate, text_generator = memory_limit.estimate(job, has_text, dry_run)
        if dry_run:
            return estimate

        # Quantize, verify and publish.
        with memory_limit.enforced(estimate):
            spare_gpu_bytes = memory_limit.gpu - estimate.gpu_memory_bytes
            execution = Execution(
                job=job,
                ranks=ranks,
                text_generator=text_generator,
                origin=Origin.of(
                    given, source.checkpoint, _stated_options(arguments, request.recipe.method.high_effort)
                ),
                gpu_budget=int(_SPARE_GPU_FRACTION * spare_gpu_bytes),
                peak_memory_bytes=estimate.peak_memory_bytes,
                started=started,
                progress=progress and ranks.is_first,
            )
            report = execution.run()

    if fitting and report.passed and ranks.is_first:
        fitting.check(out / GGUF_FILE if request.is_gguf and out.is_dir() else out)
    if upload:
        upload.send(report.passed)
    return report


def _stated_options(arguments: dict[str, Any], high_effort: bool) -> dict[str, Any]:
    """The arguments of `compress` that differ from their defaults and affect the result, for the model card."""
    stated = {}
    for name, parameter in signature(compress).parameters.items():
        if parameter.kind is Parameter.KEYWORD_ONLY and arguments[name] not in (parameter.default, []):
            stated[name] = arguments[name]
    stated |= arguments["memory"]

    without_effect = {"device", "overwrite", "progress"}
    # The memory limits choose the precision of the model that generates text.
    if arguments["data"] and not high_effort:
        without_effect.add("max_memory")
        if not arguments["fit"]:
            without_effect.add("gpu_memory")
    return {name: value for name, value in stated.items() if name not in without_effect and value is not None}


def _as_tuple(patterns: str | Sequence[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def _open_source(model: PathLike, trust_remote_code: bool, dry_run: bool) -> MetaModel:
    source = None
    if dry_run:
        source = meta_model_without_download(model, trust_remote_code)
    if source is None:
        refuse_before_download(model, must_run=False, trust_remote_code=trust_remote_code)
        source = MetaModel(Checkpoint(model), trust_remote_code)
    if source.checkpoint.vision_encoder_folder:
        raise InputError(f"{model} has the original LLaVA layout. First `snugfit convert --for transformers`.")
    if recorded_failure(source.checkpoint.folder):
        log.warning("%s failed its verification, so what is made from it will fail too.", model)
    return source


def _mixed_precision(layers: Layers, groups_are_stated: bool) -> MixedPrecision | None:
    request = layers.request
    if not request.mix:
        return None if request.bits is None else MixedPrecision.of(layers, request.bits, groups_are_stated)

    from snugfit.compression.gguf_precision import GgufPrecision  # other runs do not load the gguf package

    if request.bits is not None:
        return GgufPrecision.for_bits(layers, request.bits)
    return GgufPrecision.for_mix(layers, request.mix) if request.recipe.method.uses_gptq else None


def _check_result_loads(layers: Layers, mixed_precision: MixedPrecision | None) -> None:
    """Refuses now what the engine would not load, or what could not be written as GGUF at the end."""
    if layers.request.is_gguf:
        if not layers.meta_model.checkpoint.is_described:
            gguf_file(language_model_of(layers.meta_model), layers.plan).log_notes()
    elif mixed_precision:
        layers.with_schemes(mixed_precision.smallest).check_engine()
    else:
        layers.check_engine()
