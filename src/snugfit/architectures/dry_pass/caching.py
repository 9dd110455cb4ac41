"""Tries a model's own cache, which the general path uses, and measures what it holds."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from snugfit.architectures.dry_pass.trace import is_close
from snugfit.architectures.mixers import cache_keyword, new_cache
from snugfit.architectures.spec import CacheSpec
from snugfit.config.constants import FLOAT32_BYTES

TOLERANCE = 1e-3
_PREFIX = 4  # tokens


class Unsupported(Exception):
    """The model cannot take a path. The message says why, and follows a colon."""


@dataclass(frozen=True)
class CacheTrial:
    takes_chunks: bool
    needs_position_ids: bool
    blocks: list[CacheSpec]
    has_block_layers: bool  # whether it is transformers' default cache, with a layer for each block


def try_cache(model: Any, ids: Tensor, expected: Tensor, num_blocks: int) -> CacheTrial:
    """`expected` are the logits of all the `ids` at once. Raises Unsupported if the cache does not give them."""
    attempt = partial(_try_steps, model, ids, expected, num_blocks)
    # A recurrent layer may take only one token at a time, and fail on more in any way.
    for takes_chunks, needs_position_ids in ((True, False), (True, True), (False, True)):
        with suppress(Exception):
            return attempt(takes_chunks, needs_position_ids)
    return attempt(takes_chunks=False, needs_position_ids=False)


def _try_steps(
    model: Any, ids: Tensor, expected: Tensor, num_blocks: int, takes_chunks: bool, needs_position_ids: bool
) -> CacheTrial:
    length = ids.shape[1]
    borders = [_PREFIX, length - 1, length] if takes_chunks else list(range(_PREFIX, length + 1))
    keyword = cache_keyword(model)
    cache = new_cache(model)
    sizes = []
    for start, end in pairwise([0, *borders]):
        positions = {"position_ids": torch.arange(start, end)[None]} if needs_position_ids else {}
        output = model(input_ids=ids[:, start:end], **positions, **{keyword: cache}, use_cache=True)
        if not is_close(output.logits, expected[:, start:end], TOLERANCE):
            raise Unsupported("it gives other logits with its cache than without")
        cache = output.get(keyword)
        if cache is None:
            raise Unsupported("it does not return a cache")
        if start == 0:  # another sequence comes between, which shows state that the model keeps on itself
            model(input_ids=ids[:, -2:], **{keyword: new_cache(model)}, use_cache=True)
        sizes.append([_other_elements(layer) for layer in _layers_of(cache)])

    layers = _layers_of(cache)
    has_block_layers = type(cache) is DynamicCache and len(layers) == num_blocks
    new_tokens = borders[-1] - borders[0]
    specs = []
    for layer, first, last in zip(layers, sizes[0], sizes[-1], strict=True):
        growth = max(0, last - first) // new_tokens
        specs.append(_layer_spec(layer, growth, constant=last - growth * borders[-1]))
    return CacheTrial(takes_chunks, needs_position_ids, _by_block(specs, num_blocks), has_block_layers)


def _layers_of(cache: Any) -> list[Any]:
    """A cache of another class may hold more than its layers, and then counts as one."""
    layers = getattr(cache, "layers", None)
    if layers and sum(map(_elements, layers)) == _elements(cache):
        return list(layers)
    return [cache]


def _layer_spec(layer: Any, growth: int, constant: int) -> CacheSpec:
    per_token = sum(tensor.numel() // tensor.shape[-2] for tensor in _keys_and_values(layer))
    window = getattr(layer, "sliding_window", 0)
    state_bytes = FLOAT32_BYTES * max(0, constant)
    if window:
        return CacheSpec(state_bytes, growth, window_elements_per_token=per_token, window=window)
    return CacheSpec(state_bytes, growth + per_token)


def _by_block(layers: list[CacheSpec], num_blocks: int) -> list[CacheSpec]:
    """Where layers and blocks do not correspond, each block is given an equal part of all."""
    if len(layers) == num_blocks:
        return layers
    part = CacheSpec(
        state_bytes=sum(layer.state_bytes for layer in layers) // num_blocks,
        elements_per_token=sum(layer.elements_per_token for layer in layers) // num_blocks,
        window_elements_per_token=sum(layer.window_elements_per_token for layer in layers) // num_blocks,
        window=max(layer.window for layer in layers),
    )
    return [part] * num_blocks


def _keys_and_values(layer: Any) -> list[Tensor]:
    tensors = [getattr(layer, "keys", None), getattr(layer, "values", None)]
    return [tensor for tensor in tensors if isinstance(tensor, Tensor) and tensor.ndim > 2 and tensor.numel()]


def _other_elements(layer: Any) -> int:
    return _elements(layer) - sum(tensor.numel() for tensor in _keys_and_values(layer))


def _elements(value: Any) -> int:
    return sum(tensor.numel() for tensor in _held_tensors(value) if tensor.ndim)


def _held_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _held_tensors(list(value.values()))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _held_tensors(item)
    elif hasattr(value, "__dict__") and not callable(value) and not isinstance(value, torch.dtype):
        yield from _held_tensors(vars(value))
