"""Carries out a job: calibration text, mixed precision, quantization and verification.

The journal holds each finished step, so a run that was stopped goes on from there.
"""

import errno
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.copying import copy_files
from snugfit.checkpoint.output import GGUF_FILE, claimed, is_occupied, make_empty_dir, publish, set_aside, work_dir_of
from snugfit.checkpoint.ownership import file_digests
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.record import write_record
from snugfit.compression.calibration.backward import backward_windows
from snugfit.compression.calibration.data_parallel import DataParallelGroup
from snugfit.compression.calibration.sensitivity import SENSITIVITY_TOKENS, Sensitivity, measure_sensitivity
from snugfit.compression.calibration.spill import Scratch
from snugfit.compression.calibration_data import TextGenerator, generate_windows
from snugfit.compression.documents.origin import Origin
from snugfit.compression.documents.writing import write_documents
from snugfit.compression.job import Job
from snugfit.compression.journal import MIXED_PRECISION_STEP, TEXT_STEP, Journal, JournalEntry
from snugfit.compression.layers import Layers
from snugfit.compression.migration import REPACKED_STEP, side_files_at_version_1
from snugfit.compression.mixed_precision import MixedPrecision
from snugfit.compression.quantize import Quantizer, StepResults
from snugfit.compression.report import Report
from snugfit.conversion.gguf import gguf_file, language_model_of
from snugfit.data.windows import Window
from snugfit.evaluation.verification.answers import Workspace
from snugfit.evaluation.verification.verdict import Verdict
from snugfit.evaluation.verification.verify import verify_loaded
from snugfit.formats.codecs.finite import require_finite
from snugfit.model.layerwise import LayerwiseRunner
from snugfit.model.loader import LazyLoader
from snugfit.utils.errors import DoesNotFitError, InputError, NumericalError
from snugfit.utils.machine import peak_memory, return_freed_memory
from snugfit.utils.progress import progress_bar

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Execution:
    job: Job
    ranks: DataParallelGroup
    text_generator: TextGenerator | None  # only if the model has yet to generate its calibration text
    origin: Origin
    gpu_budget: int  # the bytes that activations may take on the GPU, beyond the estimate
    peak_memory_bytes: int  # as estimated. Verification's greedy answers stay within it.
    started: float
    progress: bool

    def run(self) -> Report:
        job = self.job
        if job.needs_text and len(job.lengths) < self.ranks.world_size:
            raise InputError(f"{self.ranks.world_size} ranks need as many samples, and there are {len(job.lengths)}.")
        source_checksum = require_finite(job.source.checkpoint, job.source.entries.values())

        with self._open_journal(source_checksum) as journal:
            windows = job.windows
            if job.generated_size:
                windows = windows + journal.read_or_compute(TEXT_STEP, self._generate_text)["windows"]
            elif job.layers.request.recipe.method.high_effort:  # so that a run that resumes this one adds none either
                journal.write(TEXT_STEP, {"windows": []})

            layers = job.layers
            destination = job.destination
            if job.mixed_precision:
                layers = self._choose_schemes(job.mixed_precision, windows, journal)
                destination = replace(destination, plan=layers.plan)

            quantizer = Quantizer(layers, destination, windows, journal)
            quantizer.run(self.progress, self.gpu_budget, job.seed)
            _warn_of_fallbacks(quantizer.total.fallbacks)

            return self.ranks.run_on_first_rank(lambda: self._verify_and_publish(quantizer, windows, journal))

    @contextmanager
    def _open_journal(self, source_checksum: int) -> Iterator[Journal]:
        """Locks the work folder. The journal is discarded at the end, unless another run can resume from it."""
        job = self.job
        ranks = self.ranks

        def fingerprint_at_version_1() -> JournalEntry:
            return job.fingerprint(source_checksum, ranks.world_size, side_files_at_version_1(job.source.checkpoint))

        lock = claimed(job.out) if ranks.is_first else nullcontext(work_dir_of(job.out))
        with lock as work_dir:
            # The files that --copy asks for are left out, because they may change between runs.
            side_files = [*job.side_files.loading, *job.side_files.notices]
            fingerprint = job.fingerprint(source_checksum, ranks.world_size, side_files)
            journal = Journal(work_dir, ranks)
            journal.open(fingerprint, job.overwrite, fingerprint_at_version_1)
            if job.layers.request.is_repacked:
                journal.write(REPACKED_STEP, {})
            try:
                yield journal
            except BaseException as error:
                if isinstance(error, NumericalError) or not journal.has_progress:  # resuming would not help
                    journal.discard()
                else:
                    log.warning("The work so far is kept in %s. The same command goes on from there.", work_dir)
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    message = f"The disk of {job.out} is full. Free some, and repeat the command."
                    raise DoesNotFitError(message) from error
                raise
            journal.discard()
        if not ranks.is_first:
            with suppress(OSError):  # on the first rank's machine these folders may be gone, or in use
                journal.scratch_dir.rmdir()
                work_dir.rmdir()

    def _generate_text(self) -> JournalEntry:
        job = self.job
        if not self.text_generator or not job.generated_size:
            raise InputError(f"The unfinished run in {work_dir_of(job.out)} is damaged. Pass --overwrite.")
        with progress_bar("Writing calibration text", self.progress) as update:
            windows = generate_windows(
                job.source,
                size=job.generated_size,
                examples=job.windows,
                seed=job.seed,
                ranks=self.ranks,
                generator=self.text_generator,
                update=update,
            )
        return_freed_memory()
        return {"windows": windows}

    def _choose_schemes(self, mixed_precision: MixedPrecision, windows: list[Window], journal: Journal) -> Layers:
        def choose() -> JournalEntry:
            sensitivity = self._measure_sensitivity(mixed_precision, windows, journal)
            return {name: mixed_precision.for_journal(s) for name, s in mixed_precision.choose(sensitivity).items()}

        stored = journal.read_or_compute(MIXED_PRECISION_STEP, choose)
        schemes = {name: mixed_precision.from_journal(name, scheme) for name, scheme in stored.items()}
        return mixed_precision.layers.with_schemes(schemes)

    def _measure_sensitivity(
        self, mixed_precision: MixedPrecision, windows: list[Window], journal: Journal
    ) -> Sensitivity:
        """Each rank measures on its shard of the text, and all get the sum."""
        local_windows = backward_windows(self.ranks.shard(windows), SENSITIVITY_TOKENS)
        layerwise = LayerwiseRunner(LazyLoader.of(self.job.source, self.ranks.device), local_windows)
        recipe = mixed_precision.layers.request.recipe
        are_solved = recipe.method.uses_gptq and not recipe.smoothed
        with Scratch(journal.scratch_dir, layerwise) as scratch, progress_bar("Measuring", self.progress) as update:
            local = measure_sensitivity(
                layerwise, mixed_precision.group_sizes, are_solved, scratch, self.job.seed, update
            )
            by_rank = self.ranks.all_gather_object(local)
        total = {}
        for name, group_sizes in by_rank[0].items():
            total[name] = {size: sum(measured[name][size] for measured in by_rank) for size in group_sizes}
        return total

    def _verify_and_publish(self, quantizer: Quantizer, windows: list[Window], journal: Journal) -> Report:
        job = self.job
        request = job.layers.request
        folder = journal.model_dir
        results = quantizer.total
        quantizer.layerwise = None  # it may hold a vision encoder

        # Verification reads the checkpoint back from disk, and checks the tensors against the record.
        settings = {
            "algorithm": "auto" if request.recipe.method.uses_gptq else "rtn",
            "effort": "high" if request.recipe.method.high_effort else "default",
            "positive_scales": request.recipe.method.positive_scales,
            "seed": job.seed,
            "samples": len(windows),
        }
        write_record(folder, results.checksums, settings=settings)
        written = MetaModel(Checkpoint(folder), job.source.trust_remote_code)
        if request.is_gguf:
            folder = make_empty_dir(journal.gguf_dir)
            results = StepResults(fallbacks=results.fallbacks, expert_tokens=results.expert_tokens)
            verdict = self._write_and_verify_gguf(written, folder / GGUF_FILE, journal)
            output_bytes = (folder / GGUF_FILE).stat().st_size
            copy_files(job.side_files.folder, [*job.side_files.notices, *job.side_files.requested], folder)
        else:
            verdict = self._verify(written, journal)
            output_bytes = quantizer.destination.tensor_bytes

        # The card inspects the record, and the final record has the card's digest. So the record is written twice.
        report = self._report(verdict, quantizer, results, windows, output_bytes)
        write_record(folder, results.checksums, settings=settings, report=report.to_dict())
        write_documents(
            folder,
            report=report.to_dict(),
            origin=self.origin,
            source=job.source,
            side_files=job.side_files.notices,
            verified=written,
        )
        write_record(folder, results.checksums, settings=settings, report=report.to_dict(), files=file_digests(folder))

        if not report.passed and is_occupied(job.out):
            failed_dir = set_aside(folder, job.out, "failed")
            log.warning("%s is left as it was. The model that failed is in %s.", job.out, failed_dir)
        else:
            publish(folder, job.out, job.overwrite)
        return report

    def _verify(self, written: MetaModel, journal: Journal) -> Verdict:
        job = self.job
        workspace = Workspace(self.peak_memory_bytes, journal.work_dir)
        with progress_bar("Verifying", self.progress) as update:
            return verify_loaded(written, job.source, job.verification_windows, self.ranks.device, update, workspace)

    def _write_and_verify_gguf(self, blocks: MetaModel, path: Path, journal: Journal) -> Verdict:
        """`blocks` is the checkpoint in the work folder, whose layers are GGUF's blocks already."""
        request = self.job.layers.request
        mix = None if request.bits else request.mix
        model = language_model_of(blocks)

        def write(failure: list[str]) -> None:
            with progress_bar("Writing", self.progress) as update:
                gguf_file(model, model.plan()).write(path, update, failure, mix)
            return_freed_memory()

        write(failure=[])
        verdict = self._verify(MetaModel(Checkpoint(path)), journal)
        if not verdict.passed:  # the reasons go before the tensors, so all is written again
            write(failure=verdict.problems)
        return verdict

    def _report(
        self, verdict: Verdict, quantizer: Quantizer, results: StepResults, windows: list[Window], output_bytes: int
    ) -> Report:
        layers = quantizer.layers
        recipe = layers.request.recipe
        layer_counts = Counter(str(task.scheme) for task in layers.tasks.values() if task.scheme)
        return Report(
            **vars(verdict),
            scheme=recipe.name,
            schemes=dict(layer_counts),
            sparsity="2:4" if recipe.pruned else None,
            group_size=layers.group_size,
            format=layers.request.target.format,
            bits_per_weight=quantizer.destination.bits_per_weight,
            bytes=output_bytes,
            source_bytes=self.job.source.checkpoint.nbytes,
            seconds=time.perf_counter() - self.started,
            peak_memory_bytes=peak_memory(),
            calibration_tokens=sum(map(len, windows)),
            resumed_layers=quantizer.resumed_layers,
            fallbacks=results.fallbacks,
            expert_tokens=results.expert_tokens,
        )


def _warn_of_fallbacks(fallbacks: dict[str, str]) -> None:
    if fallbacks:
        layer, what = next(iter(fallbacks.items()))
        log.warning("%d layers were treated specially (%s: %s). The report lists them.", len(fallbacks), layer, what)
