"""The error of each linear layer of a block, which lets a failed proof name the layer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.model.experts import Experts

_ROWS = 64  # of activations that are kept
_MAY_BE_RESCALED = ("v_proj", "up_proj", "kv_b_proj")  # to smooth the layer that reads their output


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The median over tokens. A mean would speak only of the few tokens with massive activations."""
    errors, sizes = (actual - expected).norm(dim=-1), expected.norm(dim=-1)
    return (errors / sizes.clamp(min=1e-20)).median().item()


class LayerComparison:
    """Each layer is given what the source's is given, unless scales were folded. Then only the block is."""

    def __init__(self, block: nn.Module, source_block: nn.Module, layers: list[str]) -> None:
        self.block, self.source_block, self.layers = block, source_block, layers
        self.errors: dict[str, float] = {}
        self._outputs: dict[str, Tensor] = {}
        # AWQ and SmoothQuant move scales from layers into norms.
        ours, theirs = ([p for p in b.parameters() if p.ndim == 1] for b in (block, source_block))
        pairs = zip(ours, theirs, strict=True)
        self.has_folded_scales = not all(torch.allclose(a, b, rtol=0.02, atol=1e-4) for a, b in pairs)

    @contextmanager
    def recording(self, names_are_known: bool) -> Iterator[None]:
        """Around a run of the block on the source's input."""

        def record(name: str, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            self._outputs[name] = output.flatten(0, -2)[:_ROWS].clone()

        alike = [
            n for n in self.layers if names_are_known and ".experts." not in n and not n.endswith(_MAY_BE_RESCALED)
        ]
        with _hooked(self.block, alike, record):
            yield

    @contextmanager
    def comparing(self) -> Iterator[None]:
        """Around a run of the source's block."""
        mixtures = [name for name, module in self.source_block.named_modules() if isinstance(module, Experts)]
        with (
            _hooked(self.source_block, self._outputs if self.has_folded_scales else self.layers, self._compare),
            _hooked(self.source_block, () if self.has_folded_scales else mixtures, _try_the_unchosen),
        ):
            yield

    def _compare(self, name: str, module: Any, inputs: tuple[Tensor], expected: Tensor) -> None:
        if name in self._outputs:
            actual, expected = self._outputs[name], expected.flatten(0, -2)[:_ROWS]
        else:
            actual = self.block.get_submodule(name)(*inputs)
        bias = 0 if module.bias is None else module.bias  # a large bias would hide a wrong weight
        self.errors[name] = relative_error(actual - bias, expected - bias)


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
