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

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["real"], name)


class _Reached(BaseException):  # ends a forward pass early
    pass


@contextmanager
def replacing(root: nn.Module, modules: Mapping[str, nn.Module]) -> Iterator[None]:
    real: dict[str, nn.Module] = {}
    try:
        for name, module in modules.items():
            real[name] = root.get_submodule(name)
            root.set_submodule(name, module)
        yield
    finally:
        for name, module in reversed(real.items()):
            root.set_submodule(name, module)


def arguments_of(root: nn.Module, name: str, run: Callable[[], object]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What a module would be called with. `run` goes only that far."""

    def stop(*positional: Any, **keywords: Any) -> None:
        raise _Reached(positional, keywords)

    with replacing(root, {name: Stub(stop, root.get_submodule(name))}):
        try:
            run()
        except _Reached as reached:
            return reached.args[0], reached.args[1]
    raise RuntimeError(f"the model never called {name}")


def first_of(output: Any) -> Tensor:
    """Attention also returns its weights, and older blocks a tuple of one."""
    return output[0] if isinstance(output, tuple | list) else output
