"""The order of a block's linear layers and what feeds them, learnt by watching it run once."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from snugfit.architectures.experts import Experts
from snugfit.model.lazy import LazyLinear
from snugfit.model.stubs import Stub, first_of


@dataclass
class Sublayer:
    """A module that holds linear layers or experts: attention, say, or an MLP. All names are from the block."""

    name: str
    output_length: int | None  # of the tuple that it returns; None for a tensor
    output_dimensions: int
    stages: list[tuple[str, ...]] = field(default_factory=list)  # the layers of a stage read the same input
    norms: dict[tuple[str, ...], str] = field(default_factory=dict)  # whose output is a stage's input
    writes: bool = False  # its last layer gives its output

    def replay(self, output: Tensor, real: nn.Module) -> nn.Module:
        """A stand-in that returns `output` [tokens, features] in the form that the module would."""
        shaped = output[None] if self.output_dimensions == 3 else output
        result = shaped if self.output_length is None else (shaped, *[None] * (self.output_length - 1))
        return Stub(lambda *_, **__: result, real)


def find_sublayers(block: nn.Module, run: Callable[[], object], tokens: int) -> list[Sublayer]:
    """In order of use. A layer that does not see each of the `tokens` exactly once is in none."""
    modules = {name: module for name, module in block.named_modules() if ".experts." not in f".{name}"}
    calls: dict[str, list[tuple[Any, Any]]] = defaultdict(list)

    def record(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        calls[name].append((inputs[0] if inputs else None, output))

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        run()
    once = {name: seen[0] for name, seen in calls.items() if len(seen) == 1}
    norms = {name: output for name, (_, output) in once.items() if _is_norm(modules[name])}

    parts: dict[str, Sublayer] = {}
    for name, (x, output) in once.items():
        if isinstance(modules[name], Experts):
            parts[name] = Sublayer(name, None, 2)
        elif isinstance(modules[name], LazyLinear) and x is not None and x.shape[:-1].numel() == tokens:
            owner = name.rpartition(".")[0]
            whole = once.get(owner, (None, output))[1]
            length = len(whole) if isinstance(whole, tuple) else None
            part = parts.setdefault(owner, Sublayer(owner, length, first_of(whole).ndim))
            place = next((i for i, stage in enumerate(part.stages) if _same(once[stage[0]][0], x)), len(part.stages))
            part.stages[place : place + 1] = [(*part.stages[place], name) if place < len(part.stages) else (name,)]
            part.writes = (
                bool(owner) and owner in once and part.stages[-1] == (name,) and _same(first_of(whole), output)
            )
    for part in parts.values():
        part.norms = {s: norm for s in part.stages for norm, output in norms.items() if _same(output, once[s[0]][0])}
    return list(parts.values())


def _is_norm(module: nn.Module) -> bool:
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.ndim == 1


def _same(a: Any, b: Tensor) -> bool:
    """The same memory, which equal values would not show: a dead layer's zeros equal another's."""
    return isinstance(a, Tensor) and (a.data_ptr(), a.numel(), a.shape[-1]) == (b.data_ptr(), b.numel(), b.shape[-1])
