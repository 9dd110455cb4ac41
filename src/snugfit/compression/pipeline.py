"""`snugfit.compress`."""

import logging
import os
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from snugfit.checkpoint.output import check_disk, check_output, is_occupied, set_aside, staged
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.record import write_record
from snugfit.compatibility.plan import plan_conversion
from snugfit.compatibility.targets import FORMATS
from snugfit.compression import text
from snugfit.compression.quantize import Quantizer
from snugfit.compression.report import Report
from snugfit.compression.targets import Request, choose_layers
from snugfit.conversion.convert import write_gguf
from snugfit.conversion.destination import Destination
from snugfit.errors import InputError, require_at_least
from snugfit.evaluate.proof_text import built_in_windows
from snugfit.evaluate.verify import prove
from snugfit.export.gguf import GgufFile
from snugfit.formats.tensors import require_finite
from snugfit.machine import peak_memory
from snugfit.model.devices import choose_device
from snugfit.model.skeleton import Skeleton
from snugfit.progress import progress_bar, silent

log = logging.getLogger(__name__)

ALGORITHMS = ("auto", "rtn")


@torch.inference_mode()
def compress(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    scheme: str = "W4A16",
    group_size: int | None = None,
    format: str | None = None,
    engine: str | None = None,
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
    request, compute = Request.parse(scheme, group_size, format, engine), choose_device(device)
    to_gguf = request.target.format == "gguf"
    if algorithm not in ALGORITHMS:
        raise InputError(f"--algorithm {algorithm} is not known. Choose {' or '.join(ALGORITHMS)}.")
    require_at_least(1, samples=samples)
    require_at_least(3, seq_len=seq_len)

    checkpoint = Checkpoint(model)
    check_output(out, checkpoint.folder, overwrite, *([Path(data)] if data else []), is_file=to_gguf)
    source = _open_source(checkpoint)
    layers = choose_layers(source, request, [ignore] if isinstance(ignore, str) else ignore, quantize_embedding)
    destination = Destination(checkpoint, layers.plan)
    check_disk(out, destination.disk_bytes + (GgufFile(source, layers.plan).nbytes if to_gguf else 0))

    amount = text.Amount.choose(source, samples, seq_len, text.DATA_SEQ_LEN if data else text.OWN_SEQ_LEN)
    windows, held_out = text.read_text(source, data, amount, seed) if data else ([], [])
    if algorithm == "rtn":
        if data or samples or seq_len:
            log.warning("--algorithm rtn does not calibrate. --data, --samples and --seq-len shape only the proof.")
        windows, held_out = [], held_out or windows[:2]
    writes_own_text = algorithm != "rtn" and not data
    writer_bits = text.choose_writer_bits(source, compute) if writes_own_text else None
    proof_windows = built_in_windows(source) + held_out
    require_finite(checkpoint, source.entries.values())

    with staged(out, overwrite) as folder:
        if writes_own_text:
            with progress_bar("Writing calibration text", progress) as update:
                windows = text.write_text(source, amount, seed, compute, writer_bits, update)
        writer = destination.begin(folder)
        with progress_bar("Quantizing", progress) as update:
            quantizer = Quantizer(source, layers.moves, windows, positive_scales, compute)
            fallbacks = quantizer.write(destination, writer, update)
        destination.finish(writer)
        try:
            with progress_bar("Proving", progress) as update:
                verdict = prove(Skeleton(Checkpoint(folder)), source, proof_windows, compute, update)
        except BaseException:
            kept = set_aside(folder, out, "unproved")
            log.warning("The proof did not finish. The model is complete in %s, ready for `snugfit verify`.", kept)
            raise
        size = _repack_as_gguf(folder) if to_gguf else destination.tensor_bytes
        report = Report(
            **vars(verdict),
            scheme=scheme.upper(),
            group_size=layers.group_size,
            format=request.target.format,
            bits_per_weight=destination.bits_per_weight,
            bytes=size,
            source_bytes=checkpoint.nbytes,
            seconds=time.perf_counter() - started,
            peak_memory_bytes=peak_memory(),
            calibration_tokens=sum(map(len, windows)),
            resumed_layers=0,
            fallbacks=fallbacks,
        )
        settings = {"algorithm": algorithm, "positive_scales": positive_scales, "seed": seed, "samples": len(windows)}
        write_record(folder, {} if to_gguf else writer.checksums, settings=settings, report=report.to_dict())
        if not report.passed and is_occupied(out):
            log.warning("%s is left as it was. The model that failed is in %s.", out, set_aside(folder, out, "failed"))
    return report


def _open_source(checkpoint: Checkpoint) -> Skeleton:
    source = Skeleton(checkpoint)
    if source.is_quantized:
        raise InputError(f"{checkpoint.folder} is already quantized. Compress its original, or use `snugfit convert`.")
    if source.family.has_experts:
        raise InputError(
            f"{checkpoint.folder} is a mixture of experts, which snugfit runs and converts but cannot compress."
        )
    if checkpoint.tower_folder:
        raise InputError(
            f"{checkpoint.folder} has the original LLaVA layout. First `snugfit convert --for transformers`."
        )
    return source


def _repack_as_gguf(folder: Path) -> int:
    """The proof reads compressed-tensors, which was written on GGUF's grid. So this step is exact."""
    files, proved = list(folder.iterdir()), Skeleton(Checkpoint(folder))
    size = write_gguf(proved, GgufFile(proved, plan_conversion(proved.catalog, FORMATS["gguf"])), folder, silent)
    for path in files:
        if path.is_dir():
            shutil.rmtree(path)
        elif not path.name.upper().startswith(("LICENSE", "NOTICE", "README")):
            path.unlink()
    return size
