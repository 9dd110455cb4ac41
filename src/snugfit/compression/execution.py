"""Carries a job out: text, widths, layers and proof, each resumed from the journal if it was done before."""

import errno
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.copying import copy_files
from snugfit.checkpoint.output import claimed, emptied, is_occupied, publish, set_aside, work_folder
from snugfit.checkpoint.ownership import file_digests
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.record import write_record
from snugfit.compression import calibration_data
from snugfit.compression.calibration.data_parallel import DataParallelGroup
from snugfit.compression.calibration.sensitivity import measure_sensitivity
from snugfit.compression.calibration.spill import Scratch
from snugfit.compression.documents.origin import Origin
from snugfit.compression.documents.writing import write_documents
from snugfit.compression.job import Job
from snugfit.compression.journal import Journal, JournalEntry
from snugfit.compression.layers import Layers
from snugfit.compression.migration import side_files_at_version_1
from snugfit.compression.mixed_precision import MixedPrecision, sensitivity_windows
from snugfit.compression.quantize import Quantizer, Written
from snugfit.compression.report import Report
from snugfit.conversion.compatibility.plan import plan_conversion
from snugfit.conversion.compatibility.targets import FORMATS
from snugfit.conversion.convert import write_gguf
from snugfit.conversion.gguf import gguf_file
from snugfit.data.windows import Window
from snugfit.evaluation.verification.answers import Workspace
from snugfit.evaluation.verification.verify import verify_loaded
from snugfit.formats.codecs.finite import require_finite
from snugfit.model.layerwise import LayerwiseRunner
from snugfit.model.loader import LazyLoader
from snugfit.utils.errors import DoesNotFitError, InputError, NumericalError
from snugfit.utils.machine import peak_memory, return_freed_memory
from snugfit.utils.progress import progress_bar, silent

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Execution:
    job: Job
    ranks: DataParallelGroup
    generator: calibration_data.TextGenerator | None  # of the calibration text, if the model has yet to write it
    origin: Origin
    gpu_budget: int  # under the cap, beyond what the work needs
    peak_memory_bytes: int  # as estimated, which the greedy answers keep to
    started: float
    progress: bool

    def run(self) -> Report:
        job = self.job
        if job.needs_text and len(job.lengths) < self.ranks.world_size:
            raise InputError(f"{self.ranks.world_size} ranks need as many samples, and there are {len(job.lengths)}.")
        checksum = require_finite(job.source.checkpoint, job.source.entries.values())
        with self._journal(checksum) as journal:
            windows = journal.remembered("text", self._write_text)["windows"] if job.generates_text else job.windows
            layers = self._with_widths(job.mixed_precision, windows, journal) if job.mixed_precision else job.layers
            destination = replace(job.destination, plan=layers.plan) if job.mixed_precision else job.destination
            quantizer = Quantizer(layers, destination, windows, journal)
            with progress_bar("Quantizing", self.progress) as update:
                quantizer.run(update, self.gpu_budget)
            if fallbacks := quantizer.total.fallbacks:
                example = ": ".join(next(iter(fallbacks.items())))
                log.warning("%d layers were treated specially (%s). The report lists them.", len(fallbacks), example)
            return self.ranks.from_first(lambda: self._prove_and_publish(quantizer, windows, journal))

    @contextmanager
    def _journal(self, source_checksum: int) -> Iterator[Journal]:
        job, ranks = self.job, self.ranks
        with claimed(job.out) if ranks.is_first else nullcontext(work_folder(job.out)) as work:
            journal = Journal(work, ranks)
            fingerprint = partial(job.fingerprint, source_checksum, ranks.world_size)
            journal.open(
                fingerprint([*job.side_files.loading, *job.side_files.notices]),  # --copy may change between runs
                job.overwrite,
                at_version_1=lambda: fingerprint(side_files_at_version_1(job.source.checkpoint)),
            )
            try:
                yield journal
            except BaseException as error:
                if isinstance(error, NumericalError) or not journal.has_progress:  # it would only fail again
                    journal.discard()
                else:
                    log.warning("The work so far is kept in %s. The same command goes on from there.", work)
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise DoesNotFitError(
                        f"The disk of {job.out} is full. Free some, and repeat the command."
                    ) from error
                raise
            journal.discard()
        if not ranks.is_first:
            with suppress(OSError):  # on the first rank's machine they may be gone, or in use
                journal.streams.rmdir()
                work.rmdir()

    def _write_text(self) -> JournalEntry:
        if not self.generator:
            raise InputError(f"The unfinished run in {work_folder(self.job.out)} is damaged. Pass --overwrite.")
        with progress_bar("Writing calibration text", self.progress) as update:
            windows = calibration_data.generate_windows(
                self.job.source, self.job.calibration_size, self.job.seed, self.ranks, self.generator, update
            )
        return_freed_memory()
        return {"windows": windows}

    def _with_widths(self, widths: MixedPrecision, windows: list[Window], journal: Journal) -> Layers:
        def choose() -> JournalEntry:
            own = sensitivity_windows(self.ranks.shard(windows))
            layerwise = LayerwiseRunner(LazyLoader.of(self.job.source, self.ranks.device), own)
            with Scratch(journal.streams, layerwise) as scratch, progress_bar("Measuring", self.progress) as update:
                shares = self.ranks.all_gather_object(
                    measure_sensitivity(layerwise, widths.group_sizes, scratch, self.job.seed, update)
                )
            total = {
                name: {size: sum(s[name][size] for s in shares) for size in sizes} for name, sizes in shares[0].items()
            }
            return {name: [scheme.bits, scheme.group_size] for name, scheme in widths.choose(total).items()}

        chosen = journal.remembered("widths", choose)
        return widths.layers.with_schemes(
            {
                name: replace(widths.options[name][0], bits=bits, group_size=size)
                for name, (bits, size) in chosen.items()
            }
        )

    def _prove_and_publish(self, quantizer: Quantizer, windows: list[Window], journal: Journal) -> Report:
        job, folder, layers, done = self.job, journal.model, quantizer.layers, quantizer.total
        quantizer.layerwise = None  # it may hold a vision tower
        request, source = layers.request, job.source
        settings = {
            "algorithm": "auto" if request.recipe.method.solves else "rtn",
            "positive_scales": request.recipe.method.positive_scales,
            "seed": job.seed,
            "samples": len(windows),
        }
        write_record(folder, done.checksums, settings=settings)  # the proof checks the tensors against it
        written = MetaModel(Checkpoint(folder), source.trust_remote_code)
        workspace = Workspace(self.peak_memory_bytes, journal.work_dir)
        with progress_bar("Proving", self.progress) as update:
            verdict = verify_loaded(written, source, job.verification_windows, self.ranks.device, update, workspace)
        size = quantizer.destination.tensor_bytes
        if request.is_gguf:
            folder, done = emptied(journal.work_dir / "new"), Written(fallbacks=done.fallbacks)
            size = _repack_as_gguf(written, folder, [] if verdict.passed else verdict.problems)
            copy_files(job.side_files.folder, [*job.side_files.notices, *job.side_files.requested], folder)
        report = Report(
            **vars(verdict),
            scheme=request.recipe.name,
            schemes=dict(Counter(str(task.scheme) for task in layers.tasks.values() if task.scheme)),
            sparsity="2:4" if request.recipe.pruned else None,
            group_size=layers.group_size,
            format=request.target.format,
            bits_per_weight=quantizer.destination.bits_per_weight,
            bytes=size,
            source_bytes=source.checkpoint.nbytes,
            seconds=time.perf_counter() - self.started,
            peak_memory_bytes=peak_memory(),
            calibration_tokens=sum(map(len, windows)),
            resumed_layers=quantizer.resumed_layers,
            fallbacks=done.fallbacks,
            expert_tokens=done.expert_tokens,
        )
        write_record(folder, done.checksums, settings=settings, report=report.to_dict())  # the card inspects it
        write_documents(folder, report.to_dict(), self.origin, source, job.side_files.notices, written)
        write_record(folder, done.checksums, settings=settings, report=report.to_dict(), files=file_digests(folder))
        if not report.passed and is_occupied(job.out):
            kept = set_aside(folder, job.out, "failed")
            log.warning("%s is left as it was. The model that failed is in %s.", job.out, kept)
        else:
            publish(folder, job.out, job.overwrite)
        return report


def _repack_as_gguf(proved: MetaModel, folder: Path, failure: list[str]) -> int:
    """The proof read compressed-tensors, which was written on GGUF's grid. So this step is exact."""
    gguf = gguf_file(proved, plan_conversion(proved.catalog, FORMATS["gguf"]))
    return write_gguf(proved, gguf, folder, silent, failure)
