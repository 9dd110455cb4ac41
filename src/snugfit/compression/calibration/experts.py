"""Calibrates a block's experts one at a time, each on the tokens that the router sends it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from snugfit.architectures.experts import Experts
from snugfit.architectures.stubs import replacing
from snugfit.compression.calibration.layers import LayerBatch, LayerSolver
from snugfit.compression.calibration.spill import Scratch
from snugfit.compression.calibration.streams import Stream
from snugfit.model.layerwise import batch_tokens
from snugfit.model.lazy import holding
from snugfit.model.sublayers import Sublayer

TOKENS_PER_COLUMN = 2  # an expert with fewer borrows tokens that were routed elsewhere
_BORROWED_TOKEN_WEIGHT = 0.3  # relative to the mean routing weight


class _Routing:
    """One stream's inputs to the experts, its router's choices, and the running sum of the experts' outputs."""

    def __init__(self, stream: Stream, sublayer: Sublayer, scratch: Scratch) -> None:
        self.device = stream.layerwise.device
        experts = stream.block.get_submodule(sublayer.name)
        assert isinstance(experts, Experts)
        self.experts = experts
        self.hidden_size = self.experts.expert_hidden_size
        self.inputs = scratch.borrow(self.hidden_size)
        self.outputs = scratch.borrow(self.hidden_size)
        all_ids = []
        all_weights = []
        for batch in stream.layerwise.batches:
            inputs, topk_ids, topk_weights = self.experts.routing(*stream.arguments_of(batch, sublayer.name))
            self.inputs[batch.rows] = inputs
            del inputs  # before the next batch's are made
            self.outputs[batch.rows] = torch.zeros(batch.tokens, self.hidden_size, device=self.device)
            all_ids.append(topk_ids.to("cpu", torch.int16))
            all_weights.append(topk_weights.cpu())
        self.topk_ids = torch.cat(all_ids)  # [tokens, top_k]
        self.topk_weights = torch.cat(all_weights)  # [tokens, top_k]

    def routed_to(self, expert_index: int) -> tuple[Tensor, Tensor]:
        """A mask [tokens] of the tokens that go to this expert, and each token's routing weight [tokens, 1]."""
        is_chosen = self.topk_ids == expert_index
        return is_chosen.any(1), (self.topk_weights * is_chosen).sum(1, keepdim=True)

    def token_batches(self, mask: Tensor) -> tuple[Tensor, ...]:
        """The indices of the tokens in `mask`, in batches."""
        if not mask.any():
            return ()
        return mask.nonzero()[:, 0].split(batch_tokens(self.device))

    def read_inputs(self, tokens: Tensor) -> Tensor:
        return self.inputs[tokens].to(self.device)

    def add_outputs(self, expert_index: int) -> None:
        routed, routing_weights = self.routed_to(expert_index)
        for tokens in self.token_batches(routed):
            outputs = self.outputs[tokens].to(self.device)
            expert_outputs = self.experts.output_of(expert_index, self.read_inputs(tokens))
            outputs.addcmul_(expert_outputs, routing_weights[tokens].to(self.device))
            self.outputs[tokens] = outputs


def calibrate_experts(
    sublayer: Sublayer, original: Stream, quantized: Stream, solver: LayerSolver, scratch: Scratch
) -> None:
    """Quantizes every expert, and saves each stream's outputs so that the experts need not run again."""
    original_routing = _Routing(original, sublayer, scratch)
    quantized_routing = _Routing(quantized, sublayer, scratch)
    experts: Any = original.block.get_submodule(sublayer.name)
    for index, expert in enumerate(experts):
        with holding(expert):
            _calibrate_expert(index, expert, f"{sublayer.name}.{index}.", original_routing, quantized_routing, solver)
    original.save_outputs(sublayer, original_routing.outputs)
    quantized.save_outputs(sublayer, quantized_routing.outputs)


def _calibrate_expert(
    index: int, expert: Any, prefix: str, original: _Routing, quantized: _Routing, solver: LayerSolver
) -> None:
    selected, token_weights = _select_tokens(index, prefix, quantized, solver)

    def gate_up_batches() -> Iterator[LayerBatch]:
        for tokens in quantized.token_batches(selected):
            yield LayerBatch(
                inputs=quantized.read_inputs(tokens),
                targets=original.read_inputs(tokens),
                token_weights=token_weights[tokens].to(quantized.device),
            )

    layers = solver.quantize(
        [prefix + name for name in expert.input_names], gate_up_batches(), targets_are_outputs=False
    )

    def down_batch(batch: LayerBatch) -> LayerBatch:
        original_outputs = expert(batch.targets)
        if expert.down_proj.bias is not None:
            original_outputs -= expert.down_proj.bias
        with replacing(solver.root, layers):
            inputs = expert.intermediate(batch.inputs)
        return LayerBatch(inputs, targets=original_outputs, token_weights=batch.token_weights)

    layers |= solver.quantize([f"{prefix}down_proj"], map(down_batch, gate_up_batches()), targets_are_outputs=True)

    original.add_outputs(index)
    with replacing(solver.root, layers):
        quantized.add_outputs(index)


def _select_tokens(index: int, prefix: str, routing: _Routing, solver: LayerSolver) -> tuple[Tensor, Tensor]:
    """A mask [tokens] of the tokens that an expert is solved on, and their weights [tokens, 1]. Reports the counts."""
    routed, routing_weights = routing.routed_to(index)
    names = [name for name in solver.tasks if name.startswith(prefix)]
    max_columns = routing.hidden_size
    for name in names:
        max_columns = max(max_columns, solver.tasks[name].shape[1])
    min_tokens = TOKENS_PER_COLUMN * max_columns // solver.ranks.world_size
    borrowed = _evenly_spaced(~routed, count=min_tokens - int(routed.sum()))

    counts = solver.ranks.all_gather_object((int(routed.sum()), int(borrowed.sum())))
    if names:
        total_routed = sum(count for count, _ in counts)
        total_borrowed = sum(count for _, count in counts)
        solver.results.expert(solver.prefix + names[0], total_routed, total_borrowed)

    # An expert's error reaches the model multiplied by its routing weight.
    relative_weights = routing_weights.abs() / routing.topk_weights.abs().mean()
    token_weights = relative_weights + _BORROWED_TOKEN_WEIGHT * borrowed[:, None]
    return routed | borrowed, token_weights


def _evenly_spaced(allowed: Tensor, count: int) -> Tensor:
    """A mask of up to `count` of the positions in the mask `allowed`, evenly spaced."""
    positions = allowed.nonzero()[:, 0]
    mask = torch.zeros_like(allowed)
    count = min(count, len(positions))
    if count > 0:
        picks = torch.arange(count, device=positions.device) * len(positions) // count
        mask[positions[picks]] = True
    return mask
