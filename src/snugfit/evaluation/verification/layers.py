"""The error of each linear layer of a block, which lets a failed verification name the layer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from snugfit.architectures.experts import Experts

ROWS = 64  # the first tokens of a window, which attend to no later ones
Forward = Callable[[], object]  # runs a block on the source's input


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The median over tokens. A mean would speak only of the few tokens with massive activations."""
    errors = (actual - expected).norm(dim=-1)
    sizes = expected.norm(dim=-1)
    return (errors / sizes.clamp(min=1e-20)).median().item()


def output_error(actual: Tensor, expected: Tensor, bias: Tensor | None) -> float:
    """The relative error without the bias, since a large bias would hide a wrong weight."""
    if bias is None:
        return relative_error(actual, expected)
    return relative_error(actual - bias, expected - bias)


def isolated_errors(
    block: nn.Module, source_block: nn.Module, layers: list[str], run_source: Forward
) -> dict[str, float]:
    """The error of each layer when it is given the input of the source's layer."""
    errors = {}

    def compare(name: str, module: nn.Linear, inputs: tuple[Tensor], expected: Tensor) -> None:
        errors[name] = output_error(block.get_submodule(name)(*inputs), expected, module.bias)

    with hooked(source_block, layers, compare), hooked(source_block, experts_in(source_block), _run_unrouted_experts):
        run_source()
    return errors


def experts_in(block: nn.Module) -> list[str]:
    return [name for name, module in block.named_modules() if isinstance(module, Experts)]


def _run_unrouted_experts(name: str, experts: Experts, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """Runs the experts that the router did not choose, so that their layers are measured too."""
    hidden, chosen, _ = experts.routing(*inputs)
    for index in set(range(len(experts))) - set(chosen.unique().tolist()):
        experts[index](hidden[:ROWS])


@contextmanager
def hooked(root: nn.Module, names: Iterable[str], hook: Callable[..., None]) -> Iterator[None]:
    """Adds a forward hook to each named module. The hook takes that name as its first argument."""
    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(root.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield
