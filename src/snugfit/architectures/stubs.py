"""Stand-ins for a model's modules, to skip them or to learn what they are called with."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


class Stub(nn.Module):
    """Stands in for a module. The code around it may still read the real one's attributes."""

    def __init__(self, forward: Callable[..., Any], real: nn.Module) -> None:
        super().__init__()
        vars(self).update(forward=forward, real=real)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """It runs no hooks, which would cost a small model's decoding a few percent."""
        return self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["real"], name)


class BlockList(nn.ModuleList):
    """Stands in for a model's blocks. A model slices them in each pass, for which a ModuleList would be slow."""

    def __getitem__(self, index: Any) -> Any:
        return list(self._modules.values())[index]


class _StopForward(BaseException):
    """Ends a forward pass early."""


@contextmanager
def replacing(root: nn.Module, modules: Mapping[str, nn.Module]) -> Iterator[None]:
    """Puts these modules into `root`, each at its name, until the context ends."""
    originals: dict[str, nn.Module] = {}
    try:
        for name, module in modules.items():
            originals[name] = root.get_submodule(name)
            root.set_submodule(name, module)
        yield
    finally:
        for name, module in reversed(originals.items()):
            root.set_submodule(name, module)


def arguments_of(root: nn.Module, name: str, run: Callable[[], object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the args and kwargs that `run` would call the submodule `name` with. `run` is stopped there."""

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _StopForward(args, kwargs)

    with replacing(root, {name: Stub(stop, root.get_submodule(name))}):
        try:
            run()
        except _StopForward as stopped:
            args, kwargs = stopped.args
            return args, kwargs
    raise RuntimeError(f"the model never called {name}")


def first_output(output: Any) -> Tensor:
    """Unwraps a module's output. Attention also returns its weights, and older blocks return a tuple of one."""
    return output[0] if isinstance(output, tuple | list) else output
