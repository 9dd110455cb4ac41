"""All that `compress` decides before it starts: the layers, the text, and where the result goes."""

import hashlib
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.copying import SideFiles
from snugfit.checkpoint.ownership import file_digest
from snugfit.compression.calibration_data import DATA_SEQ_LEN, GENERATED_SEQ_LEN, CalibrationSize, read_windows
from snugfit.compression.layers import Layers
from snugfit.compression.mixed_precision import MixedPrecision
from snugfit.conversion.destination import Destination
from snugfit.data.given import Data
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
    windows: list[Window]  # the calibration text from --data
    verification_windows: list[Window]
    data_lengths: list[int]  # of those windows, or what they will be if a dry run cannot read them
    needs_text: bool
    generated_size: CalibrationSize | None  # of the calibration text that the model writes

    @classmethod
    def of(
        cls,
        layers: Layers,
        mixed_precision: MixedPrecision | None,
        *,
        side_files: SideFiles,
        out: Path,
        overwrite: bool,
        seed: int,
        data: Data | None,
        data_column: str | None,
        samples: int | None,
        seq_len: int | None,
        max_memory: int,
    ) -> "Job":
        """Reads the data, if there is any, and chooses the text for calibration and for verification."""
        source = layers.meta_model
        method = layers.request.recipe.method
        measures_activations = any(task.has_static_scale or task.smoothed for task in layers.tasks.values())
        needs_text = bool(method.uses_gptq or method.kv_cache_scales or measures_activations or mixed_precision)
        default_seq_len = DATA_SEQ_LEN if data else GENERATED_SEQ_LEN
        calibration_size = CalibrationSize.choose(source, samples, seq_len, default_seq_len)

        windows: list[Window] = []
        held_out: list[Window] = []
        # A dry run on a config alone has no tokenizer to read the data with.
        if data and (has_tokenizer(source.checkpoint.folder) or not source.checkpoint.is_described):
            windows, held_out = read_windows(
                source, data, data_column, size=calibration_size, seed=seed, max_memory=max_memory
            )
        if not needs_text:
            if data or samples or seq_len:
                log.warning("This run does not calibrate. --data, --samples and --seq-len shape only the verification.")
            held_out = held_out or windows[:2]
            windows = []
        elif not data and source.spec.refusal:
            raise InputError(
                f"The engine cannot run this model, so it cannot write its own calibration text: "
                f"{source.spec.refusal}. Pass --data, or --algorithm rtn."
            )

        data_lengths = [len(window) for window in windows]
        if needs_text and data and not windows:
            data_lengths = calibration_size.lengths

        generated_size = None
        if needs_text and not data:
            generated_size = calibration_size.at_high_effort() if method.high_effort else calibration_size
        elif method.high_effort and source.spec.refusal:
            log.warning("The engine cannot run this model, so --effort high adds none of its own samples to --data.")
        elif method.high_effort:
            generated_size = calibration_size.own_samples_beside(sum(data_lengths))

        if layers.request.is_gguf:  # the file has no vision encoder
            held_out = [window for window in held_out if not isinstance(window, MultimodalWindow)]
        has_image = any(isinstance(window, MultimodalWindow) for window in held_out)
        needs_image = layers.request.quantize_vision and not has_image
        return cls(
            layers=layers,
            mixed_precision=mixed_precision,
            side_files=side_files,
            out=out,
            overwrite=overwrite,
            seed=seed,
            windows=windows,
            data_lengths=data_lengths,
            verification_windows=built_in_windows(source, image=needs_image) + held_out,
            needs_text=needs_text,
            generated_size=generated_size,
        )

    @property
    def source(self) -> MetaModel:
        return self.layers.meta_model

    @cached_property
    def destination(self) -> Destination:
        """The output checkpoint. With --bits, its layers have one bit width until mixed precision is chosen."""
        return Destination(self.source.checkpoint, self.layers.plan, self.side_files)

    @cached_property
    def lengths(self) -> list[int]:
        """The lengths of the calibration windows, also of those that are yet to be generated."""
        return self.data_lengths + (self.generated_size.lengths if self.generated_size else [])

    def fingerprint(self, source_checksum: int, world_size: int, side_files: list[Path]) -> dict[str, Any]:
        """All that affects the output, under names that tell a user what changed.

        Journals store this. A change to a key, or to the `repr` of what is digested, stops their runs from resuming.
        """
        request = self.layers.request
        method = request.recipe.method
        return {
            "the source model": self._source_digest(source_checksum, side_files),
            "the scheme or its layers": self._layers_digest(),
            "the format": [request.target.format, request.engine],
            "the method": [
                method.uses_gptq,
                method.dampening,
                method.smoothing,
                method.positive_scales,
                method.kv_cache_scales,
                *(["high effort"] if method.high_effort else []),
            ],
            "the calibration text": self._text_digest(),
            "the number of ranks": world_size,
        }

    def _source_digest(self, source_checksum: int, side_files: list[Path]) -> str:
        checkpoint = self.source.checkpoint
        model_tensors = {name for entry in self.source.entries.values() for name in entry.tensors}
        other_checksums = []
        for name, tensor in checkpoint.tensors.items():
            if name not in model_tensors:  # `source_checksum` covers only the tensors that the model uses
                other_checksums.append((name, tensor.checksum()))
        files = [(str(file), file_digest(checkpoint.folder / file)) for file in side_files]
        return _digest([source_checksum, checkpoint.stored_config, list(checkpoint.tensors), other_checksums, files])

    def _layers_digest(self) -> str:
        tasks = [(name, task.scheme, task.sparse, task.smoothed) for name, task in self.layers.tasks.items()]
        group_sizes = self.mixed_precision.group_sizes if self.mixed_precision else None
        return _digest([tasks, self.layers.request.bits, group_sizes])

    def _text_digest(self) -> str:
        image_digests = []
        for window in self.windows:
            if isinstance(window, MultimodalWindow):
                for image in window.images:
                    image_digests.append(_digest(image) if isinstance(image, bytes) else file_digest(Path(image)))
        # The model's own samples beside --data depend on the memory, which may change between runs.
        lengths = self.data_lengths or self.lengths
        return _digest([lengths, self.windows, image_digests, self.seed])


def _digest(value: object) -> str:
    content = value if isinstance(value, bytes) else repr(value).encode()
    return hashlib.blake2b(content, digest_size=8).hexdigest()
