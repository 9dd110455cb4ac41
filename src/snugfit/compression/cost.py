"""What a job will take in memory and disk, from the shapes of its layers. docs/long-runs.md lists them."""

import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch

from snugfit.checkpoint.header import HeldTensor
from snugfit.compression.calibration.data_parallel import DataParallelGroup
from snugfit.compression.calibration.sensitivity import LOGIT_ROWS
from snugfit.compression.calibration_data import TextGenerator
from snugfit.compression.job import Job
from snugfit.compression.mixed_precision import SENSITIVITY_SEQ_LEN, SENSITIVITY_TOKENS
from snugfit.config.constants import CUBLAS_WORKSPACES, CUDA_CONTEXT, FLOAT32_BYTES, GPU_SLACK, MIB, chunk_elements
from snugfit.data.windows import MultimodalWindow
from snugfit.evaluation.verification.answers import answering_placement
from snugfit.evaluation.verification.measure import verification_rows
from snugfit.evaluation.verification.verdict import is_toy
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.names import is_vision
from snugfit.model.layerwise import batch_tokens
from snugfit.planner.budgets import CPU, Budget
from snugfit.planner.costs import PER_TOKENIZER_BYTE
from snugfit.planner.inventory import Inventory, built_inventory, tokenizer_bytes
from snugfit.quantization.solver import CPU_ELEMENTS, GPU_ELEMENTS
from snugfit.utils.machine import resident_memory

_CUDA_ON_HOST = 1536 * MIB
_CODE_AND_HEAP = 56 * MIB  # library code that the work touches, and freed memory that the allocator keeps
_PER_THREAD = 4 * MIB
_PER_TENSOR = 4096  # the Python objects that describe each, in the output and in the proof
_IMAGES = 160 * MIB


class Memory(NamedTuple):
    host: int
    gpu: int


@dataclass(frozen=True)
class _Part:
    """Attention, an MLP or one expert, in elements."""

    stored: int  # in bytes, as the source holds it
    weights: int
    largest: int  # matrix
    read: int  # the width of its input
    outputs: int  # of all layers but the last
    inner: int  # the width that its last layer reads
    is_attention: bool
    is_expert: bool


class Cost:
    def __init__(self, job: Job, ranks: DataParallelGroup, peak_so_far: int) -> None:
        self.job, self.ranks, self.source, self.peak_so_far = job, ranks, job.source, peak_so_far
        self.config, self.method = job.source.config, job.layers.request.recipe.method
        self.on_cpu = ranks.device.type == "cpu"
        self.destination = job.destination
        self.lengths = ranks.shard(job.lengths)
        self.tokens = sum(self.lengths)
        self.verification_tokens = sum(map(len, job.verification_windows))
        self.vocabulary, self.hidden = self.source.entries[f"{self.source.embedding_name}.weight"].shape
        self.top_k = getattr(self.config, "num_experts_per_tok", None) or 0
        self.blocks = [self._parts(index) for index in range(len(self.source.blocks))]
        self.parts = {part for parts in self.blocks for part in parts}
        schemes = {task.scheme for task in job.layers.tasks.values()}
        self.result_bytes = (
            1.1 if job.mixed_precision else max((s.bits / 8 + 0.1 if s else 2 for s in schemes), default=2)
        )
        self.rounds_inputs = any(scheme and scheme.activations for scheme in schemes)
        self.smooths = any(task.smoothed for task in job.layers.tasks.values())

    @cached_property
    def inventory(self) -> Inventory:
        return built_inventory(self.source)

    @cached_property
    def output_bytes(self) -> int:
        weights = sum(prod(task.shape) for task in self.job.layers.tasks.values() if task.scheme)
        extra = (self.job.layers.request.bits or 0) and self.job.layers.request.bits - self.destination.bits_per_weight
        return self.destination.tensor_bytes + int(weights * extra / 8)

    @property
    def disk_bytes(self) -> int:
        files = self.destination.disk_bytes - self.destination.tensor_bytes
        output = files + self.output_bytes * (2 if self.job.layers.request.is_gguf else 1)
        # Both streams before the block, after it, and after each of its parts.
        tables = 4 + max(2 * sum(not p.is_expert for p in set(parts)) + 4 * bool(self.top_k) for parts in self.blocks)
        kept = sum(part.inner for part in self.parts if not part.is_expert) * self.on_cpu
        streams = sum(self.job.lengths) * (tables * self.hidden + kept) * FLOAT32_BYTES
        measured = (
            min(self.tokens, SENSITIVITY_TOKENS + SENSITIVITY_SEQ_LEN)
            * self.ranks.world_size
            * self.hidden
            * (len(self.blocks) + 1)
            * FLOAT32_BYTES
        )
        return output + max(streams, measured * bool(self.job.mixed_precision), self._answering_disk)

    @property
    def not_on_this_disk(self) -> int:
        """Only the first rank writes the model."""
        return 0 if self.ranks.is_first else self.output_bytes

    def memory(self, author: TextGenerator | None) -> Memory:
        working = max(
            *(self._calibrating(part) for part in self.parts),
            self._rounding(),
            self._measuring() if self.job.mixed_precision else 0,
            self._proving(),
            self._seeing(),
            self._writing(author) if author else 0,
        )
        if (
            not self.source.family.is_known
            and type(self.source.model.get_submodule(self.source.embedding_name)) is not torch.nn.Embedding
        ):
            working += (
                3 * FLOAT32_BYTES * self.vocabulary * self.hidden
            )  # its own code reads it, so both models hold it whole
        streams = 3 * self.verification_tokens * self.hidden * FLOAT32_BYTES + self.tokens * self.top_k * 24
        host = self._resident + streams + _CODE_AND_HEAP + _PER_THREAD * torch.get_num_threads()
        verifying = max(self._answering, self._tokenizer)  # on the host
        if self.on_cpu:
            return Memory(max(self.peak_so_far, int(host + max(working, verifying))), 0)
        in_transit = 3 * max(self.vocabulary * self.hidden * 2, *(FLOAT32_BYTES * part.largest for part in self.parts))
        host += _CUDA_ON_HOST + max(in_transit + self._image, verifying)
        return Memory(max(self.peak_so_far, int(host)), int(CUDA_CONTEXT + CUBLAS_WORKSPACES + GPU_SLACK * working))

    @cached_property
    def _resident(self) -> int:
        """Pickled weights are mapped, and count once they have been read."""
        mapped = sum(
            tensor.nbytes for tensor in self.source.checkpoint.tensors.values() if isinstance(tensor, HeldTensor)
        )
        return resident_memory() + mapped + _PER_TENSOR * len(self.destination.specs)

    def _calibrating(self, part: _Part) -> float:
        if not self.job.needs_text:
            return 0
        solves, held = self.method.solves, FLOAT32_BYTES * part.weights if self.smooths else part.stored
        readers = FLOAT32_BYTES * 3 * part.read**2 * solves
        writer = (
            FLOAT32_BYTES
            * part.inner
            * (part.inner + (self.hidden if self.source.family.is_known else part.inner))
            * solves
        )
        made = part.weights * self.result_bytes
        summing = held + made + self._activations(part, self.lengths)
        piece = min(part.largest, CPU_ELEMENTS if self.on_cpu else GPU_ELEMENTS)
        solving = 2 * made + held * part.largest / part.weights * (1 + self.smooths) + 7 * FLOAT32_BYTES * piece
        probing = max(
            sum(FLOAT32_BYTES * p.weights if self.smooths else p.stored for p in set(parts)) for parts in self.blocks
        )
        return max(
            writer + summing, max(readers, writer) + solving, probing + self._activations(part, self.job.lengths)
        )

    def _activations(self, part: _Part, lengths: list[int]) -> float:
        """Of one batch passing through a part."""
        longest = max(lengths, default=0)
        batch = max(longest, min(sum(lengths), batch_tokens(self.ranks.device) * self.source.family.is_known))
        if part.is_attention:  # queries, keys and values are copied as they are rotated, widened and shared out
            widths = 2 * part.outputs + 6 * part.inner
            has_scores = getattr(self.config, "attn_logit_softcapping", None) or not self.source.family.is_known
            window = getattr(self.config, "sliding_window", None) or longest
            rows = longest if not self.source.family.is_known else min(longest, 512)
            scores = 3 * self.config.num_attention_heads * rows * longest * bool(has_scores or longest > window)
        else:
            widths, scores = part.outputs + (2 + 2 * self.rounds_inputs) * part.inner, 0
        widths += part.inner // 2 * self.on_cpu  # an input again, in int16
        dequantizing = 4 * min(part.largest, chunk_elements(not self.on_cpu))
        return FLOAT32_BYTES * (batch * (widths + 7 * self.hidden) + scores + dequantizing)

    def _rounding(self) -> float:
        """One layer whole, with its result twice as it is joined and written."""
        entries = (self.source.entries[f"{name}.weight"] for name in self.job.layers.tasks)
        sizes = [
            self._stored(e) + prod(e.shape) * (3 * self.result_bytes + 4 * self.job.layers.request.is_gguf)
            for e in entries
        ]
        changed = [m.source for m in self.job.layers.plan.moves if m.dtype and m.source.scheme]
        return max([0, *sizes, *(12 * prod(entry.shape) for entry in changed)]) + 6 * FLOAT32_BYTES * chunk_elements(
            False
        )

    def _measuring(self) -> float:
        """Autograd keeps a whole block's activations."""
        lengths = self.lengths if self._has_images else [min(n, SENSITIVITY_SEQ_LEN) for n in self.lengths]
        blocks = (
            sum(p.stored + self._activations(p, lengths) * (self.top_k if p.is_expert else 1.5) for p in set(parts))
            for parts in self.blocks
        )
        return max(*blocks, 3 * FLOAT32_BYTES * max(p.largest for p in self.parts), self._logits(LOGIT_ROWS))

    def _proving(self) -> float:
        lengths = [len(window) for window in self.job.verification_windows]
        held = max(sum(p.stored + p.weights * self.result_bytes for p in set(parts)) for parts in self.blocks)
        passing = max(self._activations(part, lengths) for part in self.parts)
        return max(
            held + 1.5 * passing, self._logits(min(self.verification_tokens, verification_rows(self.vocabulary)))
        )

    @property
    def _tokenizer(self) -> int:
        return PER_TOKENIZER_BYTE * tokenizer_bytes(self.source.checkpoint, self.vocabulary)

    @cached_property
    def _answers(self) -> bool:
        return self.source.family.is_known and not is_toy(self.source)

    @cached_property
    def _answering(self) -> int:
        """The engine, with all weights on disk. It runs the result, and perhaps the source."""
        if not self._answers:
            return 0
        source = self.inventory
        schemes = {task.scheme for task in self.job.layers.tasks.values()}
        uses = [
            answering_placement(inventory, Budget({}, 1, sys.maxsize), self.job.out).ranks[0].usage[CPU]
            for inventory in (source, *map(source.in_scheme, schemes))
        ]
        return max(use.total - use.overhead for use in uses)

    @property
    def _answering_disk(self) -> int:
        """The engine maps floats from the checkpoint, and packed weights from a file of its own."""
        if not self._answers:
            return 0
        head = self.vocabulary * self.hidden  # it is rounded to 8 bits
        source = self.source.checkpoint.nbytes if self.source.is_quantized else 0
        return max(self.output_bytes, source) + head

    def _logits(self, rows: int) -> float:
        names = {self.source.embedding_name, self.source.head_name}
        is_held = not self.on_cpu or not names.isdisjoint(self.job.layers.tasks)
        heads = 2 * self._stored(self.source.entries[f"{self.source.head_name}.weight"])
        return 6 * FLOAT32_BYTES * rows * self.vocabulary + 2 * FLOAT32_BYTES * chunk_elements(False) + heads * is_held

    @cached_property
    def _has_images(self) -> bool:
        return any(isinstance(window, MultimodalWindow) for window in self.job.windows + self.job.verification_windows)

    @cached_property
    def _image(self) -> int:
        """Decoding and resizing the largest. Each has been through that once, as the data was read."""
        return max(_IMAGES, self.peak_so_far - resident_memory()) * self._has_images

    def _seeing(self) -> float:
        if not self._has_images:
            return 0
        vision_encoder = self.source.model.config.vision_config
        tiles = 5 if self.source.model.config.model_type == "llava_next" else 1
        states = (
            3 * vision_encoder.intermediate_size + (8 + vision_encoder.num_hidden_layers) * vision_encoder.hidden_size
        )
        weights = sum(self._stored(entry) for name, entry in self.source.entries.items() if is_vision(name))
        return (
            weights
            + self._image * self.on_cpu
            + FLOAT32_BYTES * tiles * (vision_encoder.image_size // vision_encoder.patch_size) ** 2 * states
        )

    def _writing(self, author: TextGenerator) -> float:
        placement = author.placement(self.inventory, self.job.calibration_size.seq_len, self.ranks.device)
        use = placement.ranks[0].usage[str(self.ranks.device)]
        return (use.total - use.overhead) / (1 if self.on_cpu else GPU_SLACK)  # a plan has its own slack

    def _parts(self, index: int) -> list[_Part]:
        owners: dict[str, list[Entry]] = defaultdict(list)
        for name, entry in self.source.linears(index):
            owners[name.rpartition(".")[0]].append(entry)
        parts = []
        for owner, entries in owners.items():
            writer = next((e for e in reversed(entries) if e.stem.endswith(("o_proj", "down_proj", "w2"))), entries[-1])
            readers = [entry for entry in entries if entry is not writer] or entries
            sizes = [prod(entry.shape) for entry in entries]
            widths = max(entry.shape[1] for entry in readers), sum(entry.shape[0] for entry in readers), writer.shape[1]
            kind = "att" in owner, ".experts." in owner
            parts.append(_Part(sum(map(self._stored, entries)), sum(sizes), max(sizes), *widths, *kind))
        return parts

    def _stored(self, entry: Entry) -> int:
        tensors = [self.source.checkpoint.tensors[name] for name in entry.tensors]
        if entry.parts:  # joined in float32
            return 2 * FLOAT32_BYTES * prod(entry.shape)
        if entry.scheme:
            return sum(tensor.nbytes for tensor in tensors)
        return tensors[0].nbytes * prod(entry.shape) // max(1, prod(tensors[0].shape))  # it may be one of a stack
