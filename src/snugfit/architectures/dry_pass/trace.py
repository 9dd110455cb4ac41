"""Records the calls of a model's modules in one forward pass, and what each asks of the cache."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from snugfit.architectures.experts import experts_class
from snugfit.architectures.tensors import arguments_by_key, map_tensors

_DROPPED = torch.empty(0, device="cpu")


@dataclass(eq=False)
class Call:
    name: str  # of the module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    children: list["Call"] = field(default_factory=list)
    cache_uses: list[str] = field(default_factory=list)  # the attributes that its own code read

    @property
    def arguments(self) -> dict[int | str, Any]:
        return arguments_by_key(self.args, self.kwargs)

    @property
    def input(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs["hidden_states"]

    def walk(self) -> Iterator["Call"]:
        """This call and all within it, in the order in which they began."""
        yield self
        for child in self.children:
            yield from child.walk()


class Trace:
    """All the activations of a large model would take gigabytes, so most calls are kept without their tensors.

    Blocks keep theirs, and experts their arguments. So do norms and modules that hold others, if `is_detailed`.
    """

    def __init__(self, blocks_name: str, is_detailed: bool = False) -> None:
        self.blocks_name = blocks_name
        self.is_detailed = is_detailed
        self.root = Call("", (), {})
        self._stack = [self.root]
        self._is_in_cache = False

    @contextmanager
    def recording(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    def block_calls(self) -> list[tuple[int, Call]]:
        """Each call of a block, with the block's index."""
        calls = []
        for call in self.root.walk():
            if self._is_block(call.name):
                calls.append((int(call.name.rpartition(".")[2]), call))
        return calls

    def watched(self, cache: DynamicCache) -> Any:
        """Returns an empty cache like `cache`, whose every use is noted on the call that makes it."""
        trace = self

        class WatchedCache(DynamicCache):  # type: ignore[misc]
            def __getattribute__(self, name: str) -> Any:
                value = super().__getattribute__(name)
                if trace._is_in_cache or name.startswith("__"):
                    return value
                trace._stack[-1].cache_uses.append(name)
                return partial(trace._call_in_cache, value) if callable(value) else value

        watched: Any = WatchedCache.__new__(WatchedCache)
        vars(watched).update(vars(cache))
        return watched

    def _call_in_cache(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_in_cache = True
        try:
            return method(*args, **kwargs)
        finally:
            self._is_in_cache = False

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_wide = not module._modules and getattr(module._parameters.get("weight"), "ndim", 0) != 1
        if not (self._is_block(name) or experts_class(module) or (self.is_detailed and not is_wide)):
            args, kwargs = map_tensors(lambda tensor: _DROPPED, (args, kwargs))
        call = Call(name, args, dict(kwargs))
        self._stack[-1].children.append(call)
        self._stack.append(call)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self._stack.pop()
        if self._is_block(call.name):
            call.output = output

    def _is_block(self, name: str) -> bool:
        return name.rpartition(".")[0] == self.blocks_name


def is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether every row is within `tolerance` of its length. NaN is close to nothing."""
    if actual.shape != expected.shape:
        return False
    errors = (actual.double() - expected.double()).norm(dim=-1)
    return bool((errors <= tolerance * expected.double().norm(dim=-1)).all())
