"""Carries text through a model one block at a time, so that only one block need be in memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.data.windows import Window
from snugfit.model.attention import WholeSequences
from snugfit.model.loader import Loader

_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 8192


class _Stub(nn.Module):
    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward


class _Reached(Exception):  # ends a forward pass early
    pass


@dataclass
class Batch:
    """Some windows between two blocks. Activations wait in host memory, where there is most room."""

    windows: list[Window]
    device: torch.device
    hidden: Tensor
    arguments: list[tuple[tuple[Any, ...], dict[str, Any]]]  # what the model passed to each block still to come
    # Outputs of the current block's modules that are final, and so are replayed instead of computed.
    settled: dict[str, Tensor] = field(default_factory=dict)

    def input_of(self, block: nn.Module, name: str) -> Tensor:
        """[tokens, features]. The block runs only as far as that layer."""

        def stop(module: nn.Module, arguments: tuple[Tensor]) -> None:
            raise _Reached(arguments[0])

        with block.get_submodule(name).register_forward_pre_hook(stop):
            try:
                self._run(block)
            except _Reached as reached:
                return reached.args[0].flatten(0, -2)
        raise RuntimeError(f"the block never called {name}")

    def advance(self, block: nn.Module) -> None:
        self.hidden = self._run(block).cpu()
        self.arguments, self.settled = self.arguments[1:], {}

    def _run(self, block: nn.Module) -> Tensor:
        positional, keywords = self.arguments[0]
        with self._replaying(block):
            return block(self.hidden.to(self.device), *positional, **keywords)

    @contextmanager
    def _replaying(self, block: nn.Module) -> Iterator[None]:
        real = {name: block.get_submodule(name) for name in self.settled}
        for name, module in real.items():
            output = self.settled[name].to(self.device)[None]
            result = (output, None) if hasattr(module, "head_dim") else output  # attention also returns its weights
            block.set_submodule(name, _Stub(lambda *_, result=result, **__: result))
        try:
            yield
        finally:
            for name, module in real.items():
                block.set_submodule(name, module)


def enter(loader: Loader, windows: list[Window]) -> list[Batch]:
    """The windows as they reach the first block."""
    shell = loader.shell(head=False)
    limit = _CPU_BATCH_TOKENS if loader.device.type == "cpu" else _GPU_BATCH_TOKENS
    return [_record(shell, loader, group) for group in _group(windows, limit)]


def logits_of(shell: Any, hidden: Tensor) -> Tensor:
    """What the model makes of its last block's output [1, tokens, features]."""
    shell.get_decoder().layers = nn.ModuleList([_Stub(lambda *_, **__: hidden)])
    ids = hidden.new_zeros(hidden.shape[:2], dtype=torch.long)
    return shell(input_ids=ids, use_cache=False).logits[0]


def _record(shell: Any, loader: Loader, windows: list[Window]) -> Batch:
    batch = Batch(windows, loader.device, torch.empty(0), [])

    def record(hidden: Tensor, *positional: Any, **keywords: Any) -> Tensor:
        if not batch.arguments:
            batch.hidden = hidden.cpu()
        batch.arguments.append((positional, keywords))
        return hidden

    shell.get_decoder().layers = nn.ModuleList([_Stub(record)] * len(loader.skeleton.blocks))
    shell(
        input_ids=torch.tensor([[token for window in windows for token in window]], device=loader.device),
        position_ids=torch.cat([torch.arange(len(window), device=loader.device) for window in windows])[None],
        sequences=WholeSequences([len(window) for window in windows]),
        use_cache=False,
    )
    return batch


def _group(windows: list[Window], limit: int) -> list[list[Window]]:
    groups: list[list[Window]] = []
    room = 0
    for window in windows:
        if len(window) > room:
            groups.append([])
            room = limit
        groups[-1].append(window)
        room -= len(window)
    return groups
