"""`snugfit.compress`."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from snugfit.checkpoint.output import check_disk, check_output, is_occupied, set_aside, staged
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.record import write_record
from snugfit.checkpoint.writer import ShardWriter
from snugfit.compression import text
from snugfit.compression.calibrate import BlockCalibration, start_pairs
from snugfit.compression.output import Output
from snugfit.compression.report import Report
from snugfit.compression.targets import WHOLE_ROW, choose_layers, parse_scheme
from snugfit.data.windows import Window
from snugfit.errors import InputError, require_at_least
from snugfit.evaluate.proof_text import built_in_windows
from snugfit.evaluate.verify import prove
from snugfit.formats import compressed_tensors, read_weight
from snugfit.formats.tensors import non_finite_tensors, write_tensors
from snugfit.machine import peak_memory
from snugfit.model.devices import choose_device, matmul_precision
from snugfit.model.loader import Loader
from snugfit.model.skeleton import Skeleton
from snugfit.progress import Update, progress_bar
from snugfit.quant.nearest import round_to_nearest
from snugfit.quant.solver import Solution

log = logging.getLogger(__name__)

ALGORITHMS = ("auto", "rtn")


@torch.inference_mode()
def compress(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    scheme: str = "W4A16",
    group_size: int | None = None,
    algorithm: str = "auto",
    ignore: str | Sequence[str] = (),
    quantize_embedding: bool = False,
    positive_scales: bool = False,
    data: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool = True,
) -> Report:
    """Quantizes a model into the folder `out`, reads it back and compares it with the source.

    A model that fails the comparison is still written, but never over another. Check `passed` on the report.
    """
    started, out, algorithm = time.perf_counter(), Path(out).expanduser(), algorithm.lower()
    asked, compute = parse_scheme(scheme, group_size), choose_device(device)
    if algorithm not in ALGORITHMS:
        raise InputError(f"--algorithm {algorithm} is not known. Choose {' or '.join(ALGORITHMS)}.")
    require_at_least(1, samples=samples)
    require_at_least(3, seq_len=seq_len)

    checkpoint = Checkpoint(model)
    check_output(out, checkpoint.folder, overwrite, *([Path(data)] if data else []))
    source = Skeleton(checkpoint)
    if source.is_quantized:
        raise InputError(f"{model} is already quantized. Compress its original.")
    layers, settled = choose_layers(source, asked, [ignore] if isinstance(ignore, str) else ignore, quantize_embedding)
    output = Output(source, layers, settled, positive_scales)
    check_disk(out, output.disk_bytes)

    amount = text.Amount.choose(source, samples, seq_len, text.DATA_SEQ_LEN if data else text.OWN_SEQ_LEN)
    windows, held_out = text.read_text(source, data, amount, seed) if data else ([], [])
    if algorithm == "rtn":
        if data or samples or seq_len:
            log.warning("--algorithm rtn does not calibrate. --data, --samples and --seq-len shape only the proof.")
        windows, held_out = [], held_out or windows[:2]
    writes_own_text = algorithm != "rtn" and not data
    writer_bits = text.choose_writer_bits(source, compute) if writes_own_text else None
    proof_windows = built_in_windows(source) + held_out
    _check_finite(source)

    with staged(out, overwrite) as folder:
        if writes_own_text:
            with progress_bar("Writing calibration text", progress) as update:
                windows = text.write_text(source, amount, seed, compute, writer_bits, update)
        writer = output.begin(folder)
        with progress_bar("Quantizing", progress) as update:
            fallbacks = _quantize(output, windows, compute, writer, update)
        output.finish(writer)
        try:
            with progress_bar("Proving", progress) as update:
                verdict = prove(Skeleton(Checkpoint(folder)), source, proof_windows, compute, update)
        except BaseException:
            kept = set_aside(folder, out, "unproved")
            log.warning("The proof did not finish. The model is complete in %s, ready for `snugfit verify`.", kept)
            raise
        report = Report(
            **vars(verdict),
            scheme=scheme.upper(),
            group_size=settled.group_size or WHOLE_ROW,
            bits_per_weight=output.bits_per_weight,
            bytes=output.tensor_bytes,
            source_bytes=checkpoint.nbytes,
            seconds=time.perf_counter() - started,
            peak_memory_bytes=peak_memory(),
            calibration_tokens=sum(map(len, windows)),
            resumed_layers=0,
            fallbacks=fallbacks,
        )
        settings = {"algorithm": algorithm, "positive_scales": positive_scales, "seed": seed, "samples": len(windows)}
        write_record(folder, writer.checksums, settings=settings, report=report.to_dict())
        if not report.passed and is_occupied(out):
            log.warning("%s is left as it was. The model that failed is in %s.", out, set_aside(folder, out, "failed"))
    return report


def _check_finite(source: Skeleton) -> None:
    checkpoint = source.checkpoint
    for name in non_finite_tensors(checkpoint, dict.fromkeys(entry.name for entry in source.entries.values())):
        raise InputError(f"{checkpoint.tensors[name].path}: {name} holds NaN or infinity. The source model is damaged.")


def _quantize(
    output: Output, windows: list[Window], device: torch.device, writer: ShardWriter, update: Update
) -> dict[str, str]:
    fallbacks = {}
    with matmul_precision(device, fast=True):
        for name, solution in _solutions(output, windows, device, update):
            stem = output.layers[name].stem
            write_tensors(writer, compressed_tensors.encode(stem, solution.weight))
            if solution.fallback:
                fallbacks[stem] = solution.fallback
    if fallbacks:
        example = ": ".join(next(iter(fallbacks.items())))
        log.warning("%d layers had too little to calibrate on (%s). The report lists them.", len(fallbacks), example)
    return fallbacks


def _solutions(
    output: Output, windows: list[Window], device: torch.device, update: Update
) -> Iterator[tuple[str, Solution]]:
    source = output.source

    def nearest(name: str) -> tuple[str, Solution]:
        entry = output.layers[name]
        return name, Solution(round_to_nearest(read_weight(source.checkpoint, entry).to(device), output.grid(entry)))

    if source.embedding_name in output.layers:
        yield nearest(source.embedding_name)
    loader = Loader.exact(source, device)
    pairs = start_pairs(loader, windows) if windows else []
    for index, block in enumerate(source.block_names):
        update(f"layer {index + 1}/{len(source.blocks)}", index / len(source.blocks))
        grids = {
            name: output.grid(entry) for name, entry in source.linears(index) if f"{block}.{name}" in output.layers
        }
        if pairs:
            for name, solution in BlockCalibration(loader, index, grids, pairs).solutions():
                yield f"{block}.{name}", solution
        else:
            yield from (nearest(f"{block}.{name}") for name in grids)
