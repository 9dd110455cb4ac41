"""Finds the first layer, on any rank, that gave NaN or infinity."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import nn

from snugfit.architectures.meta_model import MetaModel
from snugfit.distributed.group import ProcessGroup
from snugfit.model.activation_peaks import FLOAT16_MAX, ActivationPeaks
from snugfit.model.placed import PlacedModel


class _Part(NamedTuple):
    """The embedding, a block or the head."""

    name: str
    depth: int  # a block's index; the embedding comes before the blocks, and the head after them
    module: nn.Module
    dtype: torch.dtype


class _NonFiniteLayer(NamedTuple):
    """Layers compare in the order in which the model runs them, also across ranks."""

    depth: int
    call_order: int
    name: str
    is_float16: bool


_UNKNOWN_LAYER = _NonFiniteLayer(depth=0, call_order=0, name="the model", is_float16=False)


class NonFiniteTracer:
    def __init__(self, meta_model: MetaModel, model: PlacedModel) -> None:
        self._peaks = ActivationPeaks()
        self._parts = []
        for name, table in model.tables.items():
            if isinstance(table, nn.Module):
                self._parts.append(_Part(name, -1, table, model.home.dtype))
        for block in model.blocks:
            self._parts.append(
                _Part(meta_model.block_names[block.index], block.index, block.module, block.loader.dtype)
            )
        if model.head:
            self._parts.append(_Part(meta_model.head_name, len(meta_model.blocks), model.head, model.home.dtype))

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Watches the activations of this rank's layers. It cannot look inside a fused block."""
        with ExitStack() as hooks:
            for part in self._parts:
                hooks.enter_context(self._peaks.watching(part.module, part.name))
            yield

    def explain(self, group: ProcessGroup) -> str:
        """Returns the error message. Every rank must call it."""
        gathered = group.all_gather_object(self._first_local_layer())
        layers = [_NonFiniteLayer(*values) for values in gathered if values]
        layer = min(layers, default=_UNKNOWN_LAYER)
        if layer.is_float16:
            return f"{layer.name} overflows float16, whose largest value is {FLOAT16_MAX:.0f}. Use --dtype bfloat16."
        return f"{layer.name} gave NaN or infinity. Check the checkpoint with `snugfit verify`."

    def _first_local_layer(self) -> _NonFiniteLayer | None:
        name = self._peaks.first_non_finite()
        if not name:
            return None
        part = next(part for part in self._parts if f"{name}.".startswith(f"{part.name}."))
        return _NonFiniteLayer(
            depth=part.depth,
            call_order=list(self._peaks.by_layer).index(name),
            name=name,
            is_float16=part.dtype == torch.float16,
        )
