"""The error of each linear layer of a block, which lets a failed proof name the layer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.model.experts import Experts

_ROWS = 64  # the first tokens, which see no others
_MAY_BE_RESCALED = ("v_proj", "up_proj", "kv_b_proj")  # to smooth the layer that reads their output
Run = Callable[[], object]  # a block, on the source's input


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The median over tokens. A mean would speak only of the few tokens with massive activations."""
    errors, sizes = (actual - expected).norm(dim=-1), expected.norm(dim=-1)
    return (errors / sizes.clamp(min=1e-20)).median().item()


def has_folded_scales(block: nn.Module, source_block: nn.Module) -> bool:
    """AWQ and SmoothQuant move scales from layers into norms, so a layer's inputs are not the source's."""
    ours, theirs = ([p for p in b.parameters() if p.ndim == 1] for b in (block, source_block))
    return not all(torch.allclose(a, b, rtol=0.02, atol=1e-4) for a, b in zip(ours, theirs, strict=True))


def errors_alone(block: nn.Module, source_block: nn.Module, layers: list[str], run_source: Run) -> dict[str, float]:
    """Each layer is given what the source's is given."""
    errors = {}

    def compare(name: str, module: nn.Module, inputs: tuple[Tensor], expected: Tensor) -> None:
        errors[name] = _error(module, block.get_submodule(name)(*inputs), expected)

    mixtures = [name for name, module in source_block.named_modules() if isinstance(module, Experts)]
    with _hooked(source_block, layers, compare), _hooked(source_block, mixtures, _try_the_unchosen):
        run_source()
    return errors


def errors_in_place(
    block: nn.Module, source_block: nn.Module, layers: list[str], run: Run, run_source: Run
) -> dict[str, float]:
    """Only the block is given the source's input. Each layer hands on the source's output, and so no error."""
    errors, expected = {}, {}

    def record(name: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        expected[name] = output[..., :_ROWS, :].clone()

    def compare(name: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        errors[name] = _error(source_block.get_submodule(name), output[..., :_ROWS, :], expected[name])
        output[..., :_ROWS, :] = expected[name]

    alike = [name for name in layers if ".experts." not in name and not name.endswith(_MAY_BE_RESCALED)]
    with _hooked(source_block, alike, record), _hooked(block, alike, compare):
        run_source()
        run()
    return errors


def _error(source_layer: Any, actual: Tensor, expected: Tensor) -> float:
    bias = 0 if source_layer.bias is None else source_layer.bias  # a large bias would hide a wrong weight
    return relative_error(actual - bias, expected - bias)


def _try_the_unchosen(name: str, experts: Experts, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    hidden, chosen, _ = inputs
    for index in set(range(len(experts))) - set(chosen.unique().tolist()):
        experts[index](hidden[:_ROWS])


@contextmanager
def _hooked(root: nn.Module, names: Iterable[str], hook: Callable[..., None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(root.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield
