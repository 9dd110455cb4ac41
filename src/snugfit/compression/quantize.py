"""Walks the model, writes each layer as soon as it is solved, and notes each finished block in the journal."""

import logging
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from itertools import count, takewhile

from torch import Tensor, nn

from snugfit.checkpoint.output import emptied
from snugfit.checkpoint.writer import ShardWriter
from snugfit.compression.calibration.block import BlockCalibration
from snugfit.compression.calibration.layers import LayerSolver
from snugfit.compression.calibration.spill import Scratch, Table
from snugfit.compression.calibration.streams import Stream
from snugfit.compression.journal import Journal
from snugfit.compression.layers import Layers
from snugfit.config.constants import FLOAT32_BYTES
from snugfit.conversion.destination import Destination
from snugfit.data.windows import Window
from snugfit.formats.codecs.tensors import write_tensors
from snugfit.model.devices import matmul_precision
from snugfit.model.layerwise import LayerwiseRunner
from snugfit.model.loader import LazyLoader
from snugfit.utils.errors import InputError
from snugfit.utils.machine import return_freed_memory
from snugfit.utils.progress import ProgressCallback
from snugfit.weights import Weight

log = logging.getLogger(__name__)

_STREAMS = ("original", "quantized")


@dataclass
class Written:
    """What one block added to the output, or all so far. Step 0 is everything around the blocks."""

    checksums: dict[str, int] = field(default_factory=dict)
    fallbacks: dict[str, str] = field(default_factory=dict)
    expert_tokens: dict[str, dict[str, int]] = field(default_factory=dict)

    def add(self, other: "Written") -> None:
        for name, values in vars(other).items():
            getattr(self, name).update(values)


class Quantizer:
    def __init__(self, layers: Layers, destination: Destination, windows: list[Window], journal: Journal) -> None:
        self.layers, self.destination, self.journal = layers, destination, journal
        self.source, self.ranks = layers.meta_model, journal.ranks
        self.loader = LazyLoader.of(self.source, self.ranks.device)
        self.layerwise = LayerwiseRunner(self.loader, self.ranks.shard(windows)) if windows else None
        self.writer: ShardWriter | None = None  # only the first rank writes
        self.total, self._step = Written(), Written()
        self.resumed_layers = 0

    def run(self, update: ProgressCallback, gpu_budget: int) -> None:
        """`gpu_room` is the memory that activations may take there."""
        blocks = len(self.source.blocks)
        if not (steps := self._resume()):
            self._begin()
        self.resumed_layers = first = max(0, steps - 1)
        if first:
            log.warning("Resuming after layer %d of %d.", first, blocks)
        scratch = Scratch(self.journal.streams, self.layerwise, gpu_budget) if self.layerwise else None
        with scratch or nullcontext(), matmul_precision(self.ranks.device, fast=True):
            for index in range(first, blocks):
                update(f"layer {index + 1}/{blocks}", (index - first) / (blocks - first))
                self._quantize_block(index, scratch)
                self._commit(index + 1)
        if self.writer:
            self.destination.finish(self.writer)

    def weight(self, parameter: str, weight: Weight) -> None:
        if self.writer:
            self.destination.write(self.writer, self.layers.move_of(parameter), weight)

    def scale(self, name: str, scale: Tensor) -> None:
        if self.writer:
            stored = self.layers.stored_name_of_scale(name)
            write_tensors(self.writer, {stored: scale.view(self.writer.tensors[stored].shape)})

    def fallback(self, layer: str, what: str) -> None:
        self._step.fallbacks[self._stored_name(layer)] = what

    def expert(self, layer: str, routed: int, borrowed: int) -> None:
        self._step.expert_tokens[self._stored_name(layer).rpartition(".")[0]] = {"routed": routed, "borrowed": borrowed}

    def _stored_name(self, layer: str) -> str:
        return self.layers.move_of(f"{layer}.weight").target.stem

    def _resume(self) -> int:
        """The number of steps that an earlier run finished, if all that they left is whole."""
        found = takewhile(bool, (self.journal.read(f"block-{step}") for step in count()))
        steps = [Written(**step) for step in found if step]
        if not steps:
            return 0
        for step in steps:
            self.total.add(step)
        if self.ranks.is_first:
            self.writer = self.destination.reopen(self.journal.model, self.total.checksums)
        if all(
            self.ranks.all_gather_object(self._streams_are_whole(len(steps) - 1) and self._tensors_are_whole(steps[1:]))
        ):
            if self.writer:
                self.destination.renew_side_files(self.writer)
            return len(steps)
        log.warning("The unfinished run's files are missing, damaged or in an older layout. Its layers are done again.")
        self.total = Written()
        return 0

    def _streams_are_whole(self, step: int) -> bool:
        if not self.layerwise or step == len(self.source.blocks):
            return True
        paths = [self.journal.streams / f"{name}-{step}" for name in _STREAMS]
        return all(
            p.is_file() and p.stat().st_size == self.layerwise.tokens * self.layerwise.hidden_size * FLOAT32_BYTES
            for p in paths
        )

    def _tensors_are_whole(self, steps: list[Written]) -> bool:
        """The proof checks the rest. An unfinished block may have changed them, and will again."""
        if not self.writer:
            return True
        tensors = self.writer.tensors
        try:
            return self.writer.has_planned_headers() and all(
                tensors[name].checksum() == checksum for step in steps for name, checksum in step.checksums.items()
            )
        except InputError:  # a shard was cut short
            return False

    def _begin(self) -> None:
        self.journal.forget_blocks()
        if self.ranks.is_first:
            self.writer = self.destination.begin(emptied(self.journal.model))
            around = {name: t for name, t in self.layers.tasks.items() if not name.startswith(self.source.blocks_name)}
            self._solver(self.loader.layers(around), "").round_the_rest()
        if layerwise := self.layerwise:
            with Scratch(self.journal.streams, layerwise) as scratch:
                original, quantized = _tables(scratch, 0)
                layerwise.embed(original)
                for batch in layerwise.batches:
                    quantized[batch.rows] = original[batch.rows]
                original.sync()
                quantized.sync()
        self._commit(0)

    def _quantize_block(self, index: int, scratch: Scratch | None) -> None:
        block = self.loader.block(index)
        solver = self._solver(block, f"{self.source.block_names[index]}.")
        if not ((layerwise := self.layerwise) and scratch):
            if self.ranks.is_first:
                solver.round_the_rest()
            return
        with Scratch(self.journal.streams, layerwise) as named, scratch.lending():
            tables = map(scratch.at_hand, _tables(named, index))
            original, quantized = (Stream(layerwise, index, block, table) for table in tables)
            following = _tables(named, index + 1)
            BlockCalibration(original, quantized, solver, scratch).run(*following)
            for table in following:
                table.sync()

    def _commit(self, step: int) -> None:
        """The streams of the step before are given up only once this one is on disk. The next writes over them."""
        self._step.checksums = self.writer.flush() if self.writer else {}
        self.journal.write(f"block-{step}", asdict(self._step))
        self.total.add(self._step)
        self._step = Written()
        for path in [path for name in _STREAMS for path in self.journal.streams.glob(f"{name}-*")]:
            name, _, number = path.name.rpartition("-")
            if step == len(self.source.blocks) or number not in (str(step - 1), str(step)):
                path.unlink()
            elif number != str(step):
                path.replace(path.with_name(f"{name}-{step + 1}"))
        return_freed_memory()

    def _solver(self, root: nn.Module, prefix: str) -> LayerSolver:
        names = (name for name, _ in root.named_modules())
        tasks = {name: task for name in names if (task := self.layers.tasks.get(prefix + name))}
        return LayerSolver(root, prefix, tasks, self.layers.request.recipe.method, self.ranks, self, self.source.dtype)


def _tables(scratch: Scratch, step: int) -> list[Table]:
    return [scratch.kept(f"{name}-{step}", scratch.layerwise.hidden_size) for name in _STREAMS]
