"""What stands in a placed model's list of blocks: a loaded block on its device, or one that another stage runs."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionCacheLayerMixin

from snugfit.model.attention import PagedAttention
from snugfit.model.devices import to_device
from snugfit.model.forward_context import ForwardContext
from snugfit.model.fused import FusedBlock
from snugfit.model.handover import hidden_states_of
from snugfit.model.resident import ResidentLoader


@dataclass(frozen=True, eq=False)
class PlacedBlock:
    """Running it moves the arguments to the block's device, and leaves the result there."""

    index: int
    module: nn.Module  # transformers' block, with its leaves replaced
    fused: Callable[[Tensor, Any], Tensor] | None  # takes the hidden states, and RoPE's cos and sin
    attentions: list[PagedAttention]
    loader: ResidentLoader
    context: ForwardContext
    is_at_home: bool  # whether all the model is computed on this device, so that nothing need be moved

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.is_at_home:
            args, kwargs = self.on_device(args, kwargs)
        if self.fused is None or self.context.unfused:
            return self.module(*args, **kwargs)
        hidden = hidden_states_of(args, kwargs)
        if not self.loader.meta_model.spec.is_chained:  # the model may use the block's input again
            hidden = hidden.clone()
        return self.fused(hidden, kwargs.get("position_embeddings"))

    def on_device(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        device = self.loader.device
        dtype = self.loader.dtype
        hidden = hidden_states_of(args, kwargs)
        is_shared = self.loader.meta_model.spec.is_chained

        def move(value: Any) -> Any:
            if isinstance(value, MutableMapping):  # blocks share it, so it stays the same object
                value.update(to_device(dict(value), device, dtype))
            elif isinstance(value, list):
                value[:] = to_device(value, device, dtype)
            elif is_shared and value is not hidden:
                return self.context.moved(value, device, dtype)
            else:
                return to_device(value, device, dtype)
            return value

        return tuple(map(move, args)), {key: move(value) for key, value in kwargs.items()}


class FusedModule(nn.Module):
    """A fused block that can have hooks, as one on disk needs."""

    def __init__(self, block: FusedBlock) -> None:
        super().__init__()
        vars(self)["forward"] = block


def advance_cache(index: int, args: tuple[Any, ...], kwargs: dict[str, Any], num_tokens: int) -> None:
    """For a block that another stage runs. The model sizes its masks by the first layers of its cache."""
    for cache in (*args, *kwargs.values()):
        if not isinstance(cache, Cache):
            continue
        layer = cache.layers[index]
        if isinstance(layer, CacheLayerMixin):
            placeholder: Tensor = torch.zeros(1, 1, num_tokens, 1, device=hidden_states_of(args, kwargs).device)
            layer.update(placeholder, placeholder)
        if isinstance(layer, LinearAttentionCacheLayerMixin):
            layer.cumulative_length_linear += num_tokens
