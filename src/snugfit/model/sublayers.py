"""Finds the order of a block's linear layers and what feeds them, by running it once with hooks."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from snugfit.architectures.experts import DenselyRoutedExperts, Experts
from snugfit.architectures.stubs import Stub, first_output
from snugfit.model.lazy import LazyLinear


@dataclass
class Sublayer:
    """A module that holds linear layers or experts, such as attention or an MLP. Names are relative to the block."""

    name: str
    output_length: int | None  # of the tuple that it returns; None for a tensor
    output_ndim: int
    returns_list: bool = False  # in place of that tuple
    stages: list[tuple[str, ...]] = field(default_factory=list)  # the layers of a stage read the same input
    norms: dict[tuple[str, ...], str] = field(default_factory=dict)  # for each stage that reads a norm's output
    writes: bool = False  # whether its output is that of its last linear layer

    def replay(self, output: Tensor, real: nn.Module) -> nn.Module:
        """Returns a stub that gives `output` [tokens, features] in the form that the real module would."""
        result: Any = output[None] if self.output_ndim == 3 else output
        if isinstance(real, Experts):
            result = real.as_output(output)
        if self.output_length is not None:
            result = (result,) + (None,) * (self.output_length - 1)
        if self.returns_list:
            result = list(result)
        return Stub(lambda *_, **__: result, real)


class _Call(NamedTuple):
    input: Any  # the first positional argument, or None
    output: Any


def find_sublayers(block: nn.Module, run: Callable[[], object], tokens: int) -> list[Sublayer]:
    """Returns the sublayers in order of use. A layer that does not get each token exactly once is left out."""
    modules = {name: module for name, module in block.named_modules() if ".experts." not in f".{name}"}
    calls = _record_single_calls(modules, run)

    sublayers: dict[str, Sublayer] = {}
    for name, call in calls.items():
        module = modules[name]
        if isinstance(module, Experts):
            if _has_one_input_per_token(module, call, tokens):
                sublayers[name] = Sublayer(name, output_length=None, output_ndim=2)
        elif isinstance(module, LazyLinear) and call.input is not None and call.input.shape[:-1].numel() == tokens:
            _add_linear(sublayers, name, calls)

    norms = [name for name in calls if _is_norm(modules[name])]
    for sublayer in sublayers.values():
        for stage in sublayer.stages:
            for norm in norms:
                if _same_memory(calls[norm].output, calls[stage[0]].input):
                    sublayer.norms[stage] = norm
    # One that lies within another, such as an indexer within attention, must be done while the other still runs.
    order = list(calls)
    return sorted(sublayers.values(), key=lambda sublayer: order.index(_last_name(sublayer, calls)))


def _last_name(sublayer: Sublayer, calls: dict[str, _Call]) -> str:
    """The module whose return ends the sublayer."""
    if sublayer.name and sublayer.name in calls:
        return sublayer.name
    return sublayer.stages[-1][-1]


def _has_one_input_per_token(experts: Experts, call: _Call, tokens: int) -> bool:
    if isinstance(experts, DenselyRoutedExperts):
        return int(call.input.any(-1).sum()) <= tokens
    return len(call.output) == tokens


def _record_single_calls(modules: dict[str, nn.Module], run: Callable[[], object]) -> dict[str, _Call]:
    """Returns the call of each module that `run` calls exactly once, in the order in which they returned."""
    calls: dict[str, list[_Call]] = defaultdict(list)

    def record(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        calls[name].append(_Call(inputs[0] if inputs else None, output))

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        run()
    return {name: module_calls[0] for name, module_calls in calls.items() if len(module_calls) == 1}


def _add_linear(sublayers: dict[str, Sublayer], name: str, calls: dict[str, _Call]) -> None:
    """Adds a linear layer to its parent's sublayer: to the stage that reads the same input, or as a new stage."""
    call = calls[name]
    parent = name.rpartition(".")[0]
    parent_output = calls[parent].output if parent in calls else call.output
    if parent not in sublayers:
        output_length = len(parent_output) if isinstance(parent_output, tuple | list) else None
        output_ndim = first_output(parent_output).ndim
        sublayers[parent] = Sublayer(parent, output_length, output_ndim, returns_list=isinstance(parent_output, list))
    sublayer = sublayers[parent]

    for index, stage in enumerate(sublayer.stages):
        if _same_memory(calls[stage[0]].input, call.input):
            sublayer.stages[index] = (*stage, name)
            sublayer.writes = False
            return
    sublayer.stages.append((name,))
    sublayer.writes = parent != "" and parent in calls and _same_memory(first_output(parent_output), call.output)


def _is_norm(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.ndim == 1


def _same_memory(a: Any, b: Tensor) -> bool:
    """Equal values would not do as a test: the zeros of one dead layer equal those of another."""
    return isinstance(a, Tensor) and (a.data_ptr(), a.numel(), a.shape[-1]) == (b.data_ptr(), b.numel(), b.shape[-1])
