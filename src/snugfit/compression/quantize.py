"""Quantizes the model block by block. Each layer is written once it is solved, and each block is then journaled.

Step 0 is all that lies outside the blocks, and step N is the Nth block. Each step leaves two streams of hidden states
on disk for the next: those of the original model, and those of the model as quantized so far. An output layer that is
solved belongs to the last step.
"""

import logging
import shutil
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from torch import Tensor, nn

from snugfit.checkpoint.output import make_empty_dir
from snugfit.checkpoint.sidefiles import SMOOTHED
from snugfit.checkpoint.writer import ShardWriter
from snugfit.compression.calibration.backward import backward_windows
from snugfit.compression.calibration.block import BlockCalibration
from snugfit.compression.calibration.layers import LayerBatch, LayerSolver
from snugfit.compression.calibration.output_hessians import OUTPUT_HESSIAN_TOKENS, OutputHessians, hessian_name
from snugfit.compression.calibration.spill import BatchFiles, Scratch, Table
from snugfit.compression.calibration.streams import Stream
from snugfit.compression.journal import OUTPUT_HESSIANS_STEP, Journal, block_step
from snugfit.compression.layers import Layers
from snugfit.config.constants import FLOAT32_BYTES
from snugfit.conversion.destination import Destination
from snugfit.data.windows import Window
from snugfit.formats.codecs.tensors import write_tensors
from snugfit.model.devices import matmul_precision
from snugfit.model.layerwise import Handovers, LayerwiseRunner
from snugfit.model.loader import LazyLoader
from snugfit.utils.errors import InputError
from snugfit.utils.machine import return_freed_memory
from snugfit.utils.progress import progress_bar
from snugfit.weights import Weight

log = logging.getLogger(__name__)

_STREAMS = ("original", "quantized")


@dataclass
class StepResults:
    """What one step added to the output, or what all steps did. The journal stores these fields by name."""

    checksums: dict[str, int] = field(default_factory=dict)
    fallbacks: dict[str, str] = field(default_factory=dict)
    expert_tokens: dict[str, dict[str, int]] = field(default_factory=dict)

    def add(self, other: "StepResults") -> None:
        self.checksums.update(other.checksums)
        self.fallbacks.update(other.fallbacks)
        self.expert_tokens.update(other.expert_tokens)


class Quantizer:
    def __init__(self, layers: Layers, destination: Destination, windows: list[Window], journal: Journal) -> None:
        self.layers = layers
        self.destination = destination
        self.journal = journal
        self.source = layers.meta_model
        self.ranks = journal.ranks
        self.num_blocks = len(self.source.spec.steps)  # a looped model's count each time that they run
        self.loader = LazyLoader.of(self.source, self.ranks.device)
        self.layerwise: LayerwiseRunner | None = None  # only if there is text to calibrate on
        if windows:
            self.layerwise = LayerwiseRunner(
                self.loader, self.ranks.shard(windows), BatchFiles(journal.scratch_dir, "images")
            )
        self.windows = windows
        self.output_hessians: OutputHessians | None = None
        if layers.request.recipe.method.high_effort and self._has_output_hessians():
            self.output_hessians = OutputHessians(journal.scratch_dir / OUTPUT_HESSIANS_STEP, layers.tasks, self.ranks)
        self.writer: ShardWriter | None = None  # only the first rank writes
        self.total = StepResults()
        self._current = StepResults()
        self.resumed_layers = 0

    def run(self, progress: bool, gpu_budget: int, seed: int) -> None:
        """`gpu_budget` is the number of bytes that activations may take on the GPU."""
        finished_steps = self._resume()
        if finished_steps == 0:
            self._begin()
        first_block = max(0, finished_steps - 1)
        self.resumed_layers = first_block
        if first_block > 0:
            log.warning("Resuming after layer %d of %d.", first_block, self.num_blocks)
        if self.output_hessians and first_block < self.num_blocks:
            self._measure_output_hessians(self.output_hessians, progress, seed)

        scratch = None
        if self.layerwise:
            scratch = Scratch(self.journal.scratch_dir, self.layerwise, gpu_budget)
        with (
            scratch or nullcontext(),
            matmul_precision(self.ranks.device, fast=True),
            progress_bar("Quantizing", progress) as update,
        ):
            for index in range(first_block, self.num_blocks):
                fraction_done = (index - first_block) / (self.num_blocks - first_block)
                update(f"layer {index + 1}/{self.num_blocks}", fraction_done)
                self._quantize_block(index, scratch)
                self._commit(step=index + 1)

        for path in self.journal.scratch_dir.glob("images*"):
            path.unlink()
        if self.output_hessians:
            shutil.rmtree(self.output_hessians.folder, ignore_errors=True)
        if self.writer:
            is_smoothed = any(task.smoothed for task in self.layers.tasks.values())
            self.destination.finish(self.writer, **{SMOOTHED: True} if is_smoothed else {})

    def _begin(self) -> None:
        """Step 0: starts the checkpoint, rounds the layers outside the blocks, and embeds the text."""
        self.journal.forget_blocks()
        if self.ranks.is_first:
            self.writer = self.destination.begin(make_empty_dir(self.journal.model_dir))
            self._round_outside_blocks()
        if self.layerwise:
            self._embed_text(self.layerwise)
        self._commit(step=0)

    def _round_outside_blocks(self) -> None:
        blocks_name = self.source.blocks_name
        names = [name for name in self.layers.tasks if not name.startswith(blocks_name)]
        names = [name for name in names if name != self.layers.solved_head]
        self._solver(self.loader.layers(names), prefix="").round_remaining()

    def _embed_text(self, layerwise: LayerwiseRunner) -> None:
        with Scratch(self.journal.scratch_dir, layerwise) as files:
            original, quantized = _stream_tables(files, step=0)
            layerwise.embed(original)
            for batch in layerwise.batches:
                quantized[batch.rows] = original[batch.rows]
            original.sync()
            quantized.sync()

    def _has_output_hessians(self) -> bool:
        if any(hessian_name(name, task) for name, task in self.layers.tasks.items()):
            return True
        log.warning("In this scheme --effort high adds only samples: its rows are not quantized one by one.")
        return False

    def _measure_output_hessians(self, hessians: OutputHessians, progress: bool, seed: int) -> None:
        is_intact = self.journal.read(OUTPUT_HESSIANS_STEP) == hessians.file_sizes()
        if all(self.ranks.all_gather_object(is_intact)):
            return
        local_tokens = OUTPUT_HESSIAN_TOKENS // self.ranks.world_size
        windows = backward_windows(self.ranks.shard(self.windows), local_tokens)
        layerwise = LayerwiseRunner(self.loader, windows, BatchFiles(self.journal.scratch_dir, "images-backward"))
        with Scratch(self.journal.scratch_dir, layerwise) as scratch, progress_bar("Gradients", progress) as update:
            hessians.measure(layerwise, scratch, seed, update)
        self.journal.write(OUTPUT_HESSIANS_STEP, hessians.file_sizes())

    def _quantize_block(self, index: int, scratch: Scratch | None) -> None:
        """A block that a looped model runs again is solved on its first inputs. Later both streams run the source's."""
        steps = self.source.spec.steps
        block = self.loader.block(steps[index])
        solver = self._solver(block, prefix=f"{self.source.block_names[steps[index]]}.")
        solver.output_hessians = self.output_hessians
        if steps[index] in steps[:index]:
            solver.tasks = {}
        if self.layerwise is None or scratch is None:  # without text, weights are rounded to nearest
            if self.ranks.is_first:
                solver.round_remaining()
            return

        with Scratch(self.journal.scratch_dir, self.layerwise) as files, scratch.lending():
            original_table, quantized_table = _stream_tables(files, step=index)
            original_inputs = scratch.on_gpu_if_fits(original_table)
            quantized_inputs = scratch.on_gpu_if_fits(quantized_table)
            original = Stream(self.layerwise, index, block, original_inputs, self._handovers("original", index))
            quantized = Stream(self.layerwise, index, block, quantized_inputs, self._handovers("quantized", index))
            original_outputs, quantized_outputs = _stream_tables(files, step=index + 1)
            BlockCalibration(original, quantized, solver, scratch).run(original_outputs, quantized_outputs)
            original_outputs.sync()
            quantized_outputs.sync()
            if self.layers.solved_head and index == self.num_blocks - 1:
                del block, solver, original, quantized
                self._solve_head(self.layers.solved_head, self.layerwise, quantized_outputs)

    def _solve_head(self, name: str, layerwise: LayerwiseRunner, hidden: Table) -> None:
        """It makes up for no error of the blocks, since it may be the embedding too."""
        handovers = self._handovers("quantized", self.num_blocks).source
        inputs = (layerwise.head_inputs(batch, hidden[batch.rows], handovers) for batch in layerwise.batches)
        solver = self._solver(self.loader.layers([name]), prefix="")
        solver.quantize([name], (LayerBatch(x, targets=x) for x in inputs), targets_are_outputs=False)

    def _handovers(self, stream: str, step: int) -> Handovers:
        """Their files are named as the streams' are, and so are recycled with them."""
        source = BatchFiles(self.journal.scratch_dir, f"{stream}-handover", f"-{step}")
        return Handovers(source, target=replace(source, suffix=f"-{step + 1}"))

    def _solver(self, root: nn.Module, prefix: str) -> LayerSolver:
        tasks = {}
        for name, _ in root.named_modules():
            if prefix + name in self.layers.tasks:
                tasks[name] = self.layers.tasks[prefix + name]
        return LayerSolver(
            root=root,
            prefix=prefix,
            tasks=tasks,
            method=self.layers.request.recipe.method,
            ranks=self.ranks,
            results=self,
            dtype=self.source.dtype,
        )

    def _commit(self, step: int) -> None:
        """Puts the step on disk. Only then may the streams of the step before be given up."""
        if self.writer:
            self._current.checksums = self.writer.flush()
        self.journal.write(block_step(step), asdict(self._current))
        self.total.add(self._current)
        self._current = StepResults()
        self._recycle_streams(step)
        return_freed_memory()

    def _recycle_streams(self, step: int) -> None:
        """Keeps this step's stream files, and renames the previous step's for the next to write over."""
        paths: list[Path] = []
        for stream in _STREAMS:
            paths.extend(self.journal.scratch_dir.glob(f"{stream}-*"))
        for path in paths:
            stream, _, number = path.name.rpartition("-")
            if step == self.num_blocks or number not in (str(step - 1), str(step)):
                path.unlink()
            elif number == str(step - 1):
                path.replace(path.with_name(f"{stream}-{step + 1}"))

    # Resuming.

    def _resume(self) -> int:
        """Returns the number of steps that an earlier run finished, or 0 if any of its files is not intact."""
        steps: list[StepResults] = []
        while entry := self.journal.read(block_step(len(steps))):
            steps.append(StepResults(**entry))
        if not steps:
            return 0

        for results in steps:
            self.total.add(results)
        if self.ranks.is_first:
            self.writer = self.destination.reopen(self.journal.model_dir, self.total.checksums)
        is_intact = self._streams_are_intact(step=len(steps) - 1) and self._tensors_are_intact(steps[1:])
        if not all(self.ranks.all_gather_object(is_intact)):
            log.warning(
                "The unfinished run's files are missing, damaged or in an older layout. Its layers are done again."
            )
            self.total = StepResults()
            return 0
        if self.writer:
            self.destination.renew_side_files(self.writer)
        return len(steps)

    def _streams_are_intact(self, step: int) -> bool:
        if not self.layerwise or step == self.num_blocks:
            return True
        expected_bytes = self.layerwise.tokens * self.layerwise.hidden_size * FLOAT32_BYTES
        paths = [self.journal.scratch_dir / f"{stream}-{step}" for stream in _STREAMS]
        if not all(path.is_file() and path.stat().st_size == expected_bytes for path in paths):
            return False
        if not self.source.spec.hands_on or step == 0:
            return True
        stores = [BatchFiles(self.journal.scratch_dir, f"{stream}-handover", f"-{step}") for stream in _STREAMS]
        return all(store.path(batch.rows.start).is_file() for store in stores for batch in self.layerwise.batches)

    def _tensors_are_intact(self, blocks: list[StepResults]) -> bool:
        """Checks the finished blocks' tensors. Verification checks the rest, which an unfinished block may change."""
        if not self.writer:
            return True
        tensors = self.writer.tensors
        try:
            if not self.writer.has_planned_headers():
                return False
            for results in blocks:
                for name, checksum in results.checksums.items():
                    if tensors[name].checksum() != checksum:
                        return False
        except InputError:  # a shard is truncated
            return False
        return True

    # The `Results` protocol, through which calibration hands over what it has made.

    def weight(self, parameter: str, weight: Weight) -> None:
        if self.writer:
            self.destination.write(self.writer, self.layers.move_of(parameter), weight)

    def scale(self, name: str, scale: Tensor) -> None:
        if self.writer:
            stored_name = self.layers.stored_name_of_scale(name)
            stored_shape = self.writer.tensors[stored_name].shape
            write_tensors(self.writer, {stored_name: scale.view(stored_shape)})

    def fallback(self, layer: str, what: str) -> None:
        self._current.fallbacks[self.layers.stored_name_of_layer(layer)] = what

    def expert(self, layer: str, routed: int, borrowed: int) -> None:
        expert_name = self.layers.stored_name_of_layer(layer).rpartition(".")[0]
        self._current.expert_tokens[expert_name] = {"routed": routed, "borrowed": borrowed}


def _stream_tables(files: Scratch, step: int) -> list[Table]:
    """The hidden states of the original and of the quantized model after this step."""
    return [files.named_table(f"{stream}-{step}", files.layerwise.hidden_size) for stream in _STREAMS]
