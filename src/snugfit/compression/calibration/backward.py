"""One forward and one backward pass, block by block, with the loss on tokens that the model itself picks.

The outer products of those gradients estimate the Hessian of the KL divergence from this model.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugfit.architectures.stubs import Stub, replacing
from snugfit.architectures.tensors import from_bytes, map_tensors, tensors_in, to_bytes
from snugfit.compression.calibration.spill import BatchFiles, Scratch
from snugfit.data.windows import MultimodalWindow, Window, take_tokens
from snugfit.model.devices import matmul_precision
from snugfit.model.handover import Handover
from snugfit.model.layerwise import Batch, Handovers, LayerwiseRunner, Rows
from snugfit.model.lazy import LazyLinear, StoredHead, release
from snugfit.utils.machine import return_freed_memory
from snugfit.utils.progress import ProgressCallback

Observer = Callable[[Tensor, Tensor], None]  # takes a layer's inputs and the gradient of its outputs

LOGIT_ROWS = 128  # tokens whose logits are in memory at a time
BACKWARD_SEQ_LEN = 1024


class BlockBackward(NamedTuple):
    """One block's part of the backward pass, which must be run before the next is asked for."""

    block_index: int
    block: nn.Module
    run: Callable[[dict[str, Observer]], None]  # takes observers by the layers' names within the block


class _LazyLinearFunction(torch.autograd.Function):
    """Runs a lazy layer that reads its weight again in the backward pass, so that autograd need not keep it."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: nn.Module, observe: Observer | None) -> Tensor:
        context.save_for_backward(x)
        context.layer = layer
        context.observe = observe
        return layer(x.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if context.observe is not None:
            (x,) = context.saved_tensors
            context.observe(x.detach().flatten(0, -2), gradient.flatten(0, -2))
        return context.layer.transposed(gradient), None, None


class _Inputs:
    """What a block or the output layer gets for one batch, as leaves for autograd."""

    def __init__(self, layerwise: LayerwiseRunner, batch: Batch, hidden: Rows, handovers: BatchFiles | None) -> None:
        self.hidden = hidden[batch.rows].to(layerwise.device)
        handover = layerwise.read_handover(handovers, batch, like=self.hidden) if handovers else Handover()
        self.leaves = [tensor.requires_grad_() for tensor in (self.hidden, *_floats_in(handover))]
        self.handover = Handover(**map_tensors(torch.clone, vars(handover)))  # a block may change them in place

    def gradients(self, outputs: list[Tensor], output_gradients: list[Tensor]) -> list[Tensor]:
        products = [(output * gradient).sum() for output, gradient in zip(outputs, output_gradients, strict=True)]
        loss = torch.stack(products).sum()
        if not loss.requires_grad:  # the block reads nothing that an earlier one gave
            return [torch.zeros_like(leaf) for leaf in self.leaves]
        return list(torch.autograd.grad(loss, self.leaves, materialize_grads=True))


@dataclass(frozen=True)
class _Gradients:
    """Those of the hidden states between two blocks, and then those of the floats that are handed on there."""

    layerwise: LayerwiseRunner
    hidden: Rows
    handed_on: BatchFiles

    def read(self, batch: Batch) -> list[Tensor]:
        gradients = [self.hidden[batch.rows]]
        if self.layerwise.spec.hands_on:
            gradients += from_bytes(self.handed_on[batch.rows.start])
        return [gradient.to(self.layerwise.device) for gradient in gradients]

    def write(self, batch: Batch, gradients: list[Tensor]) -> None:
        self.hidden[batch.rows] = gradients[0]
        if self.layerwise.spec.hands_on:
            self.handed_on[batch.rows.start] = to_bytes(gradients[1:])


def backward_windows(windows: list[Window], tokens: int) -> list[Window]:
    """About so many tokens, from all over the text. A window with an image cannot be truncated."""
    truncated = [window if isinstance(window, MultimodalWindow) else window[:BACKWARD_SEQ_LEN] for window in windows]
    random.Random(0).shuffle(truncated)
    return take_tokens(iter(truncated), tokens)


def backward_pass(
    layerwise: LayerwiseRunner, scratch: Scratch, seed: int, update: ProgressCallback
) -> Iterator[BlockBackward]:
    """Runs the forward pass, and then yields the blocks from the last to the first."""
    steps = layerwise.spec.steps
    progress_steps = 3 * len(steps)  # a block's backward pass counts as two forward ones

    # The input of each block, and then the output of the last.
    hidden_states = [scratch.table(layerwise.hidden_size) for _ in range(len(steps) + 1)]
    layerwise.embed(hidden_states[0])
    folder = scratch.temporary_folder()
    stores = [BatchFiles(folder, f"{step}-") for step in range(len(steps) + 1)]
    handovers = [Handovers(source, target) for source, target in pairwise(stores)]
    with matmul_precision(layerwise.device, fast=True):
        for step in range(len(steps)):
            update(f"forward, layer {step + 1}/{len(steps)}", step / progress_steps)
            _forward_block(layerwise, step, hidden_states[step], hidden_states[step + 1], handovers[step])
        gradients = _Gradients(layerwise, hidden_states.pop(), BatchFiles(folder, "gradients-"))
        _replace_with_loss_gradients(layerwise, gradients, stores[-1], seed)

    for step in reversed(range(len(steps))):
        update(f"back, layer {step + 1}/{len(steps)}", 1 - 2 * (step + 1) / progress_steps)
        inputs = hidden_states.pop()
        block = layerwise.loader.block(steps[step])
        run = partial(_backward_block, layerwise, block, step, inputs, gradients, stores[step] if step > 0 else None)
        yield BlockBackward(steps[step], block, run)
        inputs.close()
        return_freed_memory()


def _forward_block(layerwise: LayerwiseRunner, index: int, inputs: Rows, outputs: Rows, handovers: Handovers) -> None:
    block = layerwise.loader.block(layerwise.spec.steps[index])
    for batch in layerwise.batches:
        outputs[batch.rows] = layerwise.run(block, index, batch, inputs[batch.rows], handovers=handovers)


def _replace_with_loss_gradients(
    layerwise: LayerwiseRunner, gradients: _Gradients, handovers: BatchFiles, seed: int
) -> None:
    """Overwrites the last block's outputs with the gradient of the loss on tokens sampled from the model itself."""
    rng = torch.Generator(layerwise.device).manual_seed(seed)
    head_name = layerwise.meta_model.head_name
    head = layerwise.model.get_submodule(head_name)
    if isinstance(head, LazyLinear | StoredHead):  # any other is the model's own code, which autograd follows
        head = _differentiable(head, observe=None)

    def loss_gradient(head_inputs: Tensor) -> Tensor:
        logits = layerwise.logits(head_inputs)
        sampled = torch.multinomial(logits.detach().softmax(-1), 1, generator=rng)[:, 0]
        loss = nn.functional.cross_entropy(logits, sampled, reduction="sum")
        return torch.autograd.grad(loss, head_inputs)[0]

    with replacing(layerwise.model, {head_name: head}), torch.enable_grad():
        for batch in layerwise.batches:
            inputs = _Inputs(layerwise, batch, gradients.hidden, handovers)
            head_inputs = layerwise.head_inputs_with_handover(batch, inputs.hidden, inputs.handover)
            pieces = [loss_gradient(rows.detach().requires_grad_()) for rows in head_inputs.split(LOGIT_ROWS)]
            gradients.write(batch, inputs.gradients([head_inputs], [torch.cat(pieces)]))
    release(layerwise.model)


def _backward_block(
    layerwise: LayerwiseRunner,
    block: nn.Module,
    step: int,
    hidden: Rows,
    gradients: _Gradients,
    handovers: BatchFiles | None,
    observers: dict[str, Observer],
) -> None:
    """Carries `gradients` from the block's outputs to its inputs."""

    def backward(batch: Batch) -> None:
        inputs = _Inputs(layerwise, batch, hidden, handovers)
        output, handover = layerwise.run_with_handover(block, step, batch, inputs.hidden, inputs.handover)
        handed_on = _floats_in(handover) if layerwise.spec.hands_on else []
        gradients.write(batch, inputs.gradients([output, *handed_on], gradients.read(batch)))

    layers = {}
    for name, _ in layerwise.meta_model.linears(layerwise.spec.steps[step]):
        layers[name] = _differentiable(block.get_submodule(name), observers.get(name))
    with replacing(block, layers), torch.enable_grad(), matmul_precision(layerwise.device, fast=True):
        for batch in layerwise.batches:
            backward(batch)
    release(block)


def _differentiable(layer: nn.Module, observe: Observer | None) -> nn.Module:
    return Stub(lambda x: _LazyLinearFunction.apply(x, layer, observe), layer)


def _floats_in(handover: Handover) -> list[Tensor]:
    return [tensor for tensor in tensors_in(vars(handover)) if tensor.is_floating_point()]
