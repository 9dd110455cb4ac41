"""Measures how much rounding each layer would hurt the model's predictions, for mixed precision.

It takes one forward and one backward pass, block by block.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.architectures.stubs import Stub, replacing
from snugfit.compression.calibration.spill import BatchFiles, Scratch, Table
from snugfit.model.layerwise import Batch, Handovers, LayerwiseRunner, Rows
from snugfit.model.lazy import release
from snugfit.utils.progress import ProgressCallback

# By layer and group size. At any one bit width, it is proportional to the KL divergence that rounding adds.
Sensitivity = dict[str, dict[int, float]]
_Observer = Callable[[Tensor, Tensor], None]  # takes a layer's inputs and the gradient of its outputs

LOGIT_ROWS = 128  # tokens whose logits are in memory at a time


class _LazyLinearFunction(torch.autograd.Function):
    """Runs a lazy layer that reads its weight again in the backward pass, so that autograd need not keep it."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: nn.Module, observe: _Observer | None) -> Tensor:
        context.save_for_backward(x)
        context.layer = layer
        context.observe = observe
        return layer(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if context.observe is not None:
            (x,) = context.saved_tensors
            context.observe(x.flatten(0, -2), gradient.flatten(0, -2))
        return context.layer.transposed(gradient), None, None


class _Fisher:
    """The Fisher information of a layer's weights, approximated as a factor for each row times one for each column."""

    def __init__(self) -> None:
        self.row_sums: Any = 0.0  # [rows], once a token has been observed
        self.column_sums: Any = 0.0  # [columns]

    def observe(self, x: Tensor, gradient: Tensor) -> None:
        x_squared = x.square()  # [tokens, columns]
        gradient_squared = gradient.square()  # [tokens, rows]
        self.row_sums = self.row_sums + x_squared.sum(1) @ gradient_squared
        self.column_sums = self.column_sums + gradient_squared.sum(1) @ x_squared

    def cost(self, weight: Tensor, group_size: int) -> float:
        """The sensitivity at this group size, taking a group's rounding error as proportional to its largest weight."""
        if not isinstance(self.row_sums, Tensor) or not self.row_sums.any():  # an expert that got no token
            return 0.0
        squared_peaks = weight.abs().unflatten(1, (-1, group_size)).amax(-1).square()  # [rows, groups]
        row_fractions = self.row_sums / self.row_sums.sum()
        group_sums = self.column_sums.view(-1, group_size).sum(1)
        return float(row_fractions @ squared_peaks @ group_sums)


def measure_sensitivity(
    layerwise: LayerwiseRunner, sizes: dict[str, set[int]], scratch: Scratch, seed: int, update: ProgressCallback
) -> Sensitivity:
    """Measures each layer that `sizes` names, at each of the group sizes that it lists for that layer."""
    num_blocks = len(layerwise.spec.steps)
    progress_steps = 3 * num_blocks  # a block's backward pass counts as two forward ones

    # The input of each block, and then the output of the last.
    hidden_states = [scratch.table(layerwise.hidden_size) for _ in range(num_blocks + 1)]
    layerwise.embed(hidden_states[0])
    folder = scratch.temporary_folder()
    stores = [BatchFiles(folder, f"{step}-") for step in range(num_blocks + 1)]
    handovers = [Handovers(source, target) for source, target in pairwise(stores)]
    for index in range(num_blocks):
        update(f"forward, layer {index + 1}/{num_blocks}", index / progress_steps)
        _forward_block(layerwise, index, hidden_states[index], hidden_states[index + 1], handovers[index])

    gradients = hidden_states.pop()
    _replace_with_loss_gradients(layerwise, gradients, stores[-1], seed)

    sensitivity: Sensitivity = {}
    for index in reversed(range(num_blocks)):
        update(f"back, layer {index + 1}/{num_blocks}", 1 - 2 * (index + 1) / progress_steps)
        sensitivity |= _measure_block(layerwise, index, hidden_states.pop(), gradients, sizes, Handovers(stores[index]))
    return sensitivity


def _forward_block(layerwise: LayerwiseRunner, index: int, inputs: Rows, outputs: Rows, handovers: Handovers) -> None:
    block = layerwise.loader.block(layerwise.spec.steps[index])
    for batch in layerwise.batches:
        outputs[batch.rows] = layerwise.run(block, index, batch, inputs[batch.rows], handovers=handovers)


def _replace_with_loss_gradients(layerwise: LayerwiseRunner, outputs: Rows, handovers: BatchFiles, seed: int) -> None:
    """Overwrites the last block's outputs with the gradient of the loss on tokens sampled from the model itself."""
    rng = torch.Generator(layerwise.device).manual_seed(seed)
    head_name = layerwise.meta_model.head_name
    head = _differentiable(layerwise.model.get_submodule(head_name), observe=None)

    def loss_gradient(head_inputs: Tensor) -> Tensor:
        logits = layerwise.logits(head_inputs)
        sampled = torch.multinomial(logits.detach().softmax(-1), 1, generator=rng)[:, 0]
        loss = nn.functional.cross_entropy(logits, sampled, reduction="sum")
        return torch.autograd.grad(loss, head_inputs)[0]

    with replacing(layerwise.model, {head_name: head}), torch.enable_grad():
        for batch in layerwise.batches:
            hidden = outputs[batch.rows].requires_grad_()
            head_inputs = layerwise.head_inputs(batch, hidden, handovers)
            gradients = [loss_gradient(rows.detach().requires_grad_()) for rows in head_inputs.split(LOGIT_ROWS)]
            outputs[batch.rows] = torch.autograd.grad(head_inputs, hidden, torch.cat(gradients))[0]
    release(layerwise.model)


def _measure_block(
    layerwise: LayerwiseRunner,
    index: int,
    inputs: Table,
    gradients: Rows,
    sizes: dict[str, set[int]],
    handovers: Handovers,
) -> Sensitivity:
    """Runs one block's backward pass, closes its `inputs`, and returns the sensitivity of its layers."""
    block = layerwise.loader.block(layerwise.spec.steps[index])
    fishers = _backward_block(layerwise, block, index, inputs, gradients, handovers)
    inputs.close()
    release(block)
    sensitivity = {}
    for name, fisher in fishers.items():
        full_name = f"{layerwise.meta_model.block_names[layerwise.spec.steps[index]]}.{name}"
        if sizes.get(full_name):
            layer: Any = block.get_submodule(name)
            weight = layer.weight
            sensitivity[full_name] = {size: fisher.cost(weight, size) for size in sizes[full_name]}
    return sensitivity


def _backward_block(
    layerwise: LayerwiseRunner, block: nn.Module, index: int, inputs: Rows, gradients: Rows, handovers: Handovers
) -> dict[str, _Fisher]:
    """Carries `gradients` from the block's outputs to its inputs, and returns each layer's Fisher information."""

    def backward(batch: Batch) -> None:
        hidden = inputs[batch.rows].requires_grad_()
        output = layerwise.run(block, index, batch, hidden, handovers=handovers)
        gradients[batch.rows] = torch.autograd.grad(output, hidden, gradients[batch.rows].to(output.device))[0]

    fishers = {name: _Fisher() for name, _ in layerwise.meta_model.linears(layerwise.spec.steps[index])}
    layers = {name: _differentiable(block.get_submodule(name), fisher.observe) for name, fisher in fishers.items()}
    with replacing(block, layers), torch.enable_grad():
        for batch in layerwise.batches:
            backward(batch)
    return fishers


def _differentiable(layer: nn.Module, observe: _Observer | None) -> nn.Module:
    return Stub(lambda x: _LazyLinearFunction.apply(x, layer, observe), layer)
