"""The sizes of a job, from which its memory, disk and time are estimated. They come from tensor shapes alone."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch

from snugfit.architectures.dry_pass.activations import activations_by_itemsize
from snugfit.architectures.experts import experts_in
from snugfit.architectures.linears import linear_names
from snugfit.architectures.spec import ActivationSpec, BlockSpec
from snugfit.compression.calibration.backward import BACKWARD_SEQ_LEN
from snugfit.compression.calibration.data_parallel import DataParallelGroup
from snugfit.compression.calibration.output_hessians import OUTPUT_HESSIAN_TOKENS, hessian_name
from snugfit.compression.calibration.sensitivity import SENSITIVITY_TOKENS
from snugfit.compression.job import Job
from snugfit.config.constants import FLOAT32_BYTES
from snugfit.evaluation.verification.verdict import is_toy
from snugfit.formats.layouts import Entry
from snugfit.quantization.row_feedback import feedback_slices

_FLOAT_WEIGHT_BYTES = 2
_SCALE_BYTES_PER_WEIGHT = 0.1


@dataclass(frozen=True)
class SublayerSize:
    """Attention, a mixer, an MLP or one expert: some input projections, and then one output projection."""

    stored_bytes: int  # as the source holds it
    num_weights: int
    largest_matrix: int  # its number of weights
    input_size: int
    projected_size: int  # the outputs of all the input projections together
    intermediate_size: int  # the input of the output projection
    is_attention: bool
    is_expert: bool


class Workload:
    def __init__(self, job: Job, ranks: DataParallelGroup) -> None:
        self.job = job
        self.ranks = ranks
        self.source = job.source
        self.method = job.layers.request.recipe.method
        self.on_cpu = ranks.device.type == "cpu"

        self.local_lengths = ranks.shard(job.lengths)  # of this rank's calibration windows
        self.local_tokens = sum(self.local_lengths)
        self.verification_tokens = sum(map(len, job.verification_windows))

        self.vocab_size, self.embedding_size = self.source.entries[f"{self.source.embedding_name}.weight"].shape
        self.hidden_size = self.source.spec.hidden_size  # of all the residual streams together
        self.top_k = max(block.moe.top_k if block.moe else 0 for block in self.source.spec.blocks)
        self.blocks = [self._sublayers_of(index) for index in range(len(self.source.blocks))]
        self.distinct_sublayers = {sublayer for block in self.blocks for sublayer in block}

        tasks = job.layers.tasks.values()
        self.schemes = {task.scheme for task in tasks}
        self.quantizes_activations = any(scheme and scheme.activations for scheme in self.schemes)
        self.smooths = any(task.smoothed for task in tasks)

    @cached_property
    def bytes_per_weight(self) -> float:
        """The largest size of a weight in the result, with its scales."""
        if self.job.mixed_precision:
            return 1.1  # any layer may get 8 bits
        sizes = []
        for scheme in self.schemes:
            sizes.append(scheme.bits / 8 + _SCALE_BYTES_PER_WEIGHT if scheme else _FLOAT_WEIGHT_BYTES)
        return max(sizes, default=_FLOAT_WEIGHT_BYTES)

    @cached_property
    def output_bytes(self) -> int:
        """The size of the result's tensors."""
        destination = self.job.destination
        mean_bits = self.job.layers.request.bits
        if not mean_bits:
            return destination.tensor_bytes
        quantized_weights = sum(prod(task.shape) for task in self.job.layers.tasks.values() if task.scheme)
        extra_bits = mean_bits - destination.bits_per_weight
        return destination.tensor_bytes + int(quantized_weights * extra_bits / 8)

    @cached_property
    def output_hessian_elements(self) -> list[int]:
        """The size of each block's output Hessians."""
        if not self.method.high_effort:
            return [0]
        tasks = self.job.layers.tasks
        sizes = []
        for index, block_name in enumerate(self.source.block_names):
            layers = [f"{block_name}.{layer}" for layer, _ in self.source.linears(index)]
            rows = {hessian_name(layer, tasks[layer]): tasks[layer].shape[0] for layer in layers if layer in tasks}
            rows.pop(None, None)
            sizes.append(sum((part.stop - part.start) ** 2 for size in rows.values() for part in feedback_slices(size)))
        return sizes

    @cached_property
    def backward_tokens(self) -> list[int]:
        """The tokens of each backward pass on this rank."""
        limits = []
        if self.job.mixed_precision:
            limits.append(SENSITIVITY_TOKENS)
        if self.method.high_effort:
            limits.append(OUTPUT_HESSIAN_TOKENS // self.ranks.world_size)
        return [min(self.local_tokens, limit + BACKWARD_SEQ_LEN) for limit in limits]

    @cached_property
    def checks_answers(self) -> bool:
        """Whether verification runs the engine for greedy answers."""
        return not self.source.spec.refusal and not is_toy(self.source)

    @cached_property
    def activations(self) -> ActivationSpec:
        """What the meta device shows of the model's own code in float32."""
        spec = self.source.spec
        by_itemsize = {} if spec.refusal else activations_by_itemsize(self.source)
        return by_itemsize.get(FLOAT32_BYTES, ActivationSpec())

    @cached_property
    def experts_output_size(self) -> int:
        """The floats for each token that a block's experts return, which calibration holds to replay them."""
        sizes = []
        for block in self.source.blocks:
            for experts in experts_in(block):
                sizes.append(experts.as_output(torch.empty(1, experts.expert_hidden_size, device="cpu")).numel())
        return max(sizes, default=0)

    @cached_property
    def other_weight_bytes(self) -> int:
        """What a layerwise run holds around the blocks, and of a block besides its linear layers. Not the head."""
        source = self.source
        linears = {f"{name}.weight" for name in linear_names(source.model)}
        tables = {f"{name}.weight" for name in source.tables}
        by_block = Counter[str]()
        outer = 0
        for name, entry in source.entries.items():
            if source.spec.is_vision(name) or name == f"{source.head_name}.weight":
                continue
            size = FLOAT32_BYTES * prod(entry.shape)
            if name in tables:  # the rows of a float table are read from disk
                size = self.stored_bytes(entry) if entry.scheme else 0
            if not name.startswith(f"{source.blocks_name}."):
                outer += self.stored_bytes(entry) if name in linears else size
            elif name not in linears:
                by_block[name.removeprefix(f"{source.blocks_name}.").partition(".")[0]] += size
        return outer + max(by_block.values(), default=0)

    def stored_bytes(self, entry: Entry) -> int:
        """The memory that one of the source's weights takes once it is read."""
        if entry.parts:  # the parts, and their concatenation, in float32
            return 2 * FLOAT32_BYTES * prod(entry.shape)
        if entry.view:  # the matrix that it is cut from is read too
            return entry.nbytes(self.source.checkpoint) + self.stored_bytes(entry.view.base)
        return entry.nbytes(self.source.checkpoint)

    def _sublayers_of(self, block_index: int) -> list[SublayerSize]:
        linears_by_parent: dict[str, list[Entry]] = defaultdict(list)
        for name, entry in self.source.linears(block_index):
            linears_by_parent[name.rpartition(".")[0]].append(entry)
        block = self.source.spec.blocks[block_index]
        return [self._sublayer_size(block, name, linears) for name, linears in linears_by_parent.items()]

    def _sublayer_size(self, block: BlockSpec, name: str, linears: list[Entry]) -> SublayerSize:
        # The output projection is the last layer that has the width of the embedding, or failing that of an input.
        outputs = [entry for entry in linears if entry.shape[0] == self.embedding_size]
        outputs = outputs or [entry for entry in linears if entry.shape[0] == linears[0].shape[1]]
        output_projection = (outputs or linears)[-1]
        input_projections = [entry for entry in linears if entry is not output_projection] or linears
        matrix_sizes = [prod(entry.shape) for entry in linears]
        return SublayerSize(
            stored_bytes=sum(map(self.stored_bytes, linears)),
            num_weights=sum(matrix_sizes),
            largest_matrix=max(matrix_sizes),
            input_size=max(entry.shape[1] for entry in input_projections),
            projected_size=sum(entry.shape[0] for entry in input_projections),
            intermediate_size=output_projection.shape[1],
            is_attention=any(attention.name == name for attention in block.attentions),
            is_expert=block.moe is not None and name.startswith(f"{block.moe.name}."),
        )
