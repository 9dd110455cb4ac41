"""Everything that `compress` settles before it works: the layers, the text and where the result goes."""

import hashlib
import logging
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.copying import SideFiles
from snugfit.checkpoint.ownership import file_digest
from snugfit.compression import calibration_data
from snugfit.compression.layers import Layers
from snugfit.compression.mixed_precision import MixedPrecision
from snugfit.conversion.destination import Destination
from snugfit.data.windows import MultimodalWindow, Window
from snugfit.evaluation.verification.text import built_in_windows
from snugfit.model.tokenizer import has_tokenizer
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    layers: Layers
    mixed_precision: MixedPrecision | None
    side_files: SideFiles
    out: Path
    overwrite: bool
    seed: int
    calibration_size: calibration_data.CalibrationSize
    windows: list[Window]  # from --data
    verification_windows: list[Window]
    needs_text: bool
    generates_text: bool

    @classmethod
    def with_text(
        cls,
        layers: Layers,
        widths: MixedPrecision | None,
        side_files: SideFiles,
        out: Path,
        overwrite: bool,
        seed: int,
        *,
        data: str | os.PathLike[str] | None,
        data_column: str | None,
        samples: int | None,
        seq_len: int | None,
        max_memory: int,
    ) -> "Job":
        source, method = layers.meta_model, layers.request.recipe.method
        measured = any(task.has_static_scale or task.smoothed for task in layers.tasks.values())
        needs_text = bool(method.solves or method.cache_scales or measured or widths)
        amount = calibration_data.CalibrationSize.choose(
            source, samples, seq_len, calibration_data.DATA_SEQ_LEN if data else calibration_data.GENERATED_SEQ_LEN
        )
        readable = data and (has_tokenizer(source.checkpoint.folder) or not source.checkpoint.is_described)
        windows: list[Window] = []
        held_out: list[Window] = []
        if data and readable:
            windows, held_out = calibration_data.read_windows(source, data, data_column, amount, seed, max_memory)
        if not needs_text:
            if data or samples or seq_len:
                log.warning("This run does not calibrate. --data, --samples and --seq-len shape only the proof.")
            windows, held_out = [], held_out or windows[:2]
        elif not data and not source.family.is_known:
            raise InputError(
                f"snugfit's engine does not run {source.model.config.model_type}, so the model cannot write its own "
                "calibration text. Pass --data, or --algorithm rtn."
            )
        has_image = any(isinstance(window, MultimodalWindow) for window in held_out)
        verification = built_in_windows(source, image=layers.request.vision and not has_image) + held_out
        writes_text = needs_text and not data
        return cls(
            layers, widths, side_files, out, overwrite, seed, amount, windows, verification, needs_text, writes_text
        )

    @property
    def source(self) -> MetaModel:
        return self.layers.meta_model

    @cached_property
    def destination(self) -> Destination:
        """With --bits, it still has one width for all."""
        return Destination(self.source.checkpoint, self.layers.plan, self.side_files)

    @cached_property
    def lengths(self) -> list[int]:
        """Of the calibration windows, which may be yet to be written."""
        return [len(window) for window in self.windows] or [
            self.calibration_size.seq_len
        ] * self.calibration_size.samples * self.needs_text

    def fingerprint(self, source_checksum: int, ranks: int, side_files: list[Path]) -> dict[str, Any]:
        """All that shapes the output, under names that tell a user what changed."""
        request, checkpoint = self.layers.request, self.source.checkpoint
        images = (p for window in self.windows if isinstance(window, MultimodalWindow) for p in window.images)
        contents = [_digest(p) if isinstance(p, bytes) else file_digest(Path(p)) for p in images]
        tasks = [(name, task.scheme, task.sparse, task.smoothed) for name, task in self.layers.tasks.items()]
        used = {name for entry in self.source.entries.values() for name in entry.tensors}
        copied = [(name, tensor.checksum()) for name, tensor in checkpoint.tensors.items() if name not in used]
        files = [(str(file), file_digest(checkpoint.folder / file)) for file in side_files]
        method = request.recipe.method
        source = [source_checksum, checkpoint.stored_config, list(checkpoint.tensors), copied, files]
        return {
            "the source model": _digest(source),
            "the scheme or its layers": _digest(
                [tasks, request.bits, self.mixed_precision and self.mixed_precision.group_sizes]
            ),
            "the format": [request.target.format, request.engine],
            "the method": [
                method.solves,
                method.damping,
                method.smoothing,
                method.positive_scales,
                method.cache_scales,
            ],
            "the calibration text": _digest([self.lengths, self.windows, contents, self.seed]),
            "the number of ranks": ranks,
        }


def _digest(value: object) -> str:
    return hashlib.blake2b(value if isinstance(value, bytes) else repr(value).encode(), digest_size=8).hexdigest()
