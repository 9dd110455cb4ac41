"""How much the model's predictions suffer from rounding each layer: one pass forward and one back, block by block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.compression.calibration.spill import Scratch
from snugfit.model.layerwise import LayerwiseRunner, Rows
from snugfit.model.lazy import release
from snugfit.model.stubs import Stub, replacing
from snugfit.utils.progress import ProgressCallback

Sensitivity = dict[str, dict[int, float]]  # by layer and group size: proportional to the KL added at any one width

LOGIT_ROWS = 128


class _Watched(torch.autograd.Function):
    """A lazy layer that reads its weight again on the way back, so that autograd need not keep it."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: nn.Module, observe: Callable[[Tensor, Tensor], None] | None) -> Tensor:
        context.save_for_backward(x)
        context.layer, context.observe = layer, observe
        return layer(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if context.observe:
            context.observe(context.saved_tensors[0].flatten(0, -2), gradient.flatten(0, -2))
        return context.layer.transposed(gradient), None, None


class _Fisher:
    """The Fisher information of each weight, as a row's share times a column's."""

    def __init__(self) -> None:
        self.rows: Any = 0.0
        self.columns: Any = 0.0

    def observe(self, x: Tensor, gradient: Tensor) -> None:
        x, gradient = x.square(), gradient.square()
        self.rows = self.rows + x.sum(1) @ gradient
        self.columns = self.columns + gradient.sum(1) @ x

    def cost(self, weight: Tensor, group_size: int) -> float:
        """A group's rounding error is in proportion to its largest weight."""
        if not isinstance(self.rows, Tensor) or not self.rows.any():  # an expert that saw no token
            return 0.0
        peaks = weight.abs().unflatten(1, (-1, group_size)).amax(-1).square()
        return float((self.rows / self.rows.sum()) @ peaks @ self.columns.view(-1, group_size).sum(1))


def measure_sensitivity(
    layerwise: LayerwiseRunner, sizes: dict[str, set[int]], scratch: Scratch, seed: int, update: ProgressCallback
) -> Sensitivity:
    """`sizes` has the group sizes that each layer may take."""
    names, steps = layerwise.meta_model.block_names, 3 * len(layerwise.meta_model.blocks)
    streams = [scratch.table(layerwise.hidden_size) for _ in range(len(names) + 1)]
    layerwise.embed(streams[0])
    for index in range(len(names)):
        update(f"forward, layer {index + 1}/{len(names)}", index / steps)
        block = layerwise.loader.block(index)
        for batch in layerwise.batches:
            streams[index + 1][batch.rows] = layerwise.run(block, index, batch, streams[index][batch.rows])
    gradients = streams.pop()
    _head_gradients(layerwise, gradients, seed)

    sensitivity: Sensitivity = {}
    for index, prefix in reversed(list(enumerate(names))):
        update(f"back, layer {index + 1}/{len(names)}", 1 - 2 * (index + 1) / steps)
        block, inputs = layerwise.loader.block(index), streams.pop()
        layers: dict[str, Any] = {name: block.get_submodule(name) for name, _ in layerwise.meta_model.linears(index)}
        fishers = {name: _Fisher() for name in layers}
        with replacing(block, {name: _watched(layer, fishers[name].observe) for name, layer in layers.items()}):
            for batch in layerwise.batches:
                _step_back(partial(layerwise.run, block, index, batch), inputs[batch.rows], gradients, batch.rows)
        inputs.close()
        release(block)
        for name, layer in layers.items():
            if allowed := sizes.get(f"{prefix}.{name}"):
                weight = layer.weight
                sensitivity[f"{prefix}.{name}"] = {size: fishers[name].cost(weight, size) for size in allowed}
    return sensitivity


def _head_gradients(layerwise: LayerwiseRunner, table: Rows, seed: int) -> None:
    """Turns the last block's outputs into the gradients of the loss on tokens that the model itself would pick."""
    name, rng = layerwise.meta_model.head_name, torch.Generator(layerwise.device).manual_seed(seed)
    with replacing(layerwise.shell, {name: _watched(layerwise.shell.get_submodule(name), None)}), torch.enable_grad():
        for start in range(0, layerwise.tokens, LOGIT_ROWS):
            rows = slice(start, min(start + LOGIT_ROWS, layerwise.tokens))
            hidden = table[rows].requires_grad_()
            logits = layerwise.logits(hidden)
            picked = torch.multinomial(logits.detach().softmax(-1), 1, generator=rng)[:, 0]
            table[rows] = torch.autograd.grad(nn.functional.cross_entropy(logits, picked, reduction="sum"), hidden)[0]
    release(layerwise.shell)


def _step_back(run: Callable[[Tensor], Tensor], hidden: Tensor, gradients: Rows, rows: slice) -> None:
    with torch.enable_grad():
        output = run(hidden.requires_grad_())
        gradients[rows] = torch.autograd.grad(output, hidden, gradients[rows].to(output.device))[0]


def _watched(layer: nn.Module, observe: Callable[[Tensor, Tensor], None] | None) -> nn.Module:
    return Stub(lambda x: _Watched.apply(x, layer, observe), layer)
