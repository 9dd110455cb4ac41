"""Layer errors in a block where AWQ or SmoothQuant has folded scales into the norms, changing the layers' inputs.

Only the block is given the source's input. Each layer's output is measured and then replaced by the source's, so
that its error does not reach the next layer.
"""

from collections import defaultdict, deque
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from snugfit.evaluation.verification.layers import ROWS, Forward, experts_in, hooked, output_error, relative_error
from snugfit.formats.layouts.names import is_router

# A layer whose error falls below this fraction on the source's input has taken no scales from its norm.
_UNFOLDED_RATIO = 0.8


def changed_norms(block: nn.Module, source_block: nn.Module) -> set[str]:
    source = dict(source_block.named_parameters())
    return {
        name.rpartition(".")[0]
        for name, values in block.named_parameters()
        if values.ndim == 1 and not torch.allclose(values, source[name], rtol=0.02, atol=1e-4)
    }


class FoldedBlock:
    """Compares such a block with the source's. All names are relative to the block."""

    def __init__(self, block: nn.Module, source_block: nn.Module, layers: list[str], is_known: bool) -> None:
        self.block = block
        self.source_block = source_block
        self.layers = layers
        self.is_known = is_known
        self.norms = changed_norms(block, source_block)
        self.layer_errors: dict[str, float] = {}
        self.router_errors: dict[str, float] = {}
        self._rescalable: set[str] = set()
        self._norm_outputs: dict[str, Tensor] = {}
        self._norm_of: dict[str, str] = {}  # the changed norm that a layer reads
        self._unfolded: set[str] = set()  # norms whose change a layer does not undo
        self._calls: dict[str, deque[tuple[Tensor, Tensor]]] = defaultdict(deque)  # the source's inputs and outputs

    def compare(self, run: Forward, run_source: Forward) -> None:
        experts = experts_in(self.source_block)
        dense_layers = [name for name in self.layers if ".experts." not in name]
        inputs: dict[str, Tensor] = {}
        source_inputs: dict[str, Tensor] = {}
        with (
            hooked(self.source_block, self.norms, self._record_norm),
            hooked(self.source_block, experts, partial(_keep_input, source_inputs)),
            hooked(self.block, experts, partial(_keep_input, inputs)),
        ):
            self._compare_layers(dense_layers, run, run_source)
        for name in experts:
            self._compare_experts(name, inputs[name], source_inputs[name])

    @property
    def folded_tensors(self) -> set[str]:
        """The tensors that a fold has changed. The layers' errors cover them, so they are not compared directly."""
        norms = self.norms - self._unfolded
        if self.is_known:  # another architecture's own code may read a norm where no hook sees it
            norms &= set(self._norm_of.values())
        if not norms:
            return set()
        weights = {f"{name}.weight" for name in [*norms, *self.layers]}
        return weights | {f"{name}.bias" for name in norms | self._rescalable}

    def _compare_experts(self, name: str, hidden: Tensor, source_hidden: Tensor) -> None:
        """Every expert is given the same tokens, whatever the router chose."""
        experts: Any = self.block.get_submodule(name)
        for index, expert in enumerate(experts):
            prefix = f"{name}.{index}"
            layers = [layer for layer in self.layers if layer.startswith(f"{prefix}.")]
            source_expert = self.source_block.get_submodule(prefix)
            self._compare_layers(layers, partial(expert, hidden), partial(source_expert, source_hidden))
        if torch.allclose(hidden, source_hidden, rtol=0.02, atol=1e-4):
            return
        for router, weight in self.block.named_parameters():
            if is_router(f".{router}"):
                expected = linear(source_hidden, self.source_block.get_parameter(router))
                self.router_errors[router] = relative_error(linear(hidden, weight), expected)

    def _compare_layers(self, layers: list[str], run: Forward, run_source: Forward) -> None:
        with hooked(self.source_block, layers, self._record_layer):
            run_source()
        self._rescalable |= self._may_be_rescaled(list(self._calls))
        with hooked(self.block, layers, self._compare_layer):
            run()
        self._calls.clear()

    def _may_be_rescaled(self, in_order_of_use: list[str]) -> set[str]:
        """To smooth the last layer of attention or an MLP, scales go into the rows of the layer before it."""
        siblings = defaultdict(list)
        for name in in_order_of_use:
            siblings[name.rpartition(".")[0]].append(name)
        first = -2 if self.is_known else 0  # in an unknown architecture, any layer may feed the last
        return {name for names in siblings.values() for name in names[first:-1]}

    def _record_norm(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            self._norm_outputs[name] = _first_rows(output).clone()

    def _record_layer(self, name: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        x = _first_rows(inputs[0]).clone()
        self._calls[name].append((x, _first_rows(output).clone()))
        for norm, normed in self._norm_outputs.items():
            if torch.equal(x, normed):
                self._norm_of[name] = norm

    def _compare_layer(self, name: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        source_input, expected = self._calls[name].popleft()
        error, exact = self._error(name, _first_rows(output), expected)
        self.layer_errors[name] = error
        _first_rows(output).copy_(exact)
        if name in self._norm_of:
            unfolded_error, _ = self._error(name, module.forward(source_input), expected)
            if unfolded_error < _UNFOLDED_RATIO * error:
                self._unfolded.add(self._norm_of[name])

    def _error(self, name: str, actual: Tensor, expected: Tensor) -> tuple[float, Tensor]:
        """Returns the layer's error, and the output that it would give with none.

        That output keeps the scales that were folded into the layer's rows, so wrong ones show in the next layer.
        """
        source_layer: Any = self.source_block.get_submodule(name)
        bias = source_layer.bias
        if name in self._rescalable:
            scales = _channel_scales(actual, expected)
            expected = expected * scales
            if bias is not None:
                bias = bias * scales
        return output_error(actual, expected, bias), expected


def _channel_scales(actual: Tensor, expected: Tensor) -> Tensor:
    """The scale of each output channel, fitted by least squares with all tokens counting alike."""
    weights = expected / expected.square().sum(-1, keepdim=True).clamp(min=1e-30)
    return (actual * weights).sum(0) / (expected * weights).sum(0).clamp(min=1e-30)


def _first_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)[:ROWS]


def _keep_input(kept: dict[str, Tensor], name: str, experts: Any, inputs: tuple[Tensor], output: Any) -> None:
    kept[name] = _first_rows(experts.routing(*inputs)[0]).clone()
