"""Splits the inputs of a vision encoder into tiles that it can take one at a time."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def split_tiles(inputs: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    """Returns the inputs for each tile, or all of them as one if they are not just a batch of tiles.

    Where every tensor has one entry for each tile, nothing tells the model which tiles belong together. It must then
    encode each without regard to the others, as it does the images of different prompts.
    """
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    has_lists = any(isinstance(value, list | tuple) for value in inputs.values())
    if has_lists or max((tensor.ndim for tensor in tensors.values()), default=0) < 3:
        return [dict(inputs)]
    # [tiles, ...], or [1 prompt, tiles, channels, height, width]
    is_nested = any(tensor.ndim == 5 and len(tensor) == 1 for tensor in tensors.values())
    dim = 1 if is_nested else 0
    shapes = {tuple(tensor.shape[: dim + 1]) for tensor in tensors.values()}
    if len(shapes) > 1 or any(tensor.ndim < 3 for tensor in tensors.values() if is_nested):
        return [dict(inputs)]

    tiles = []
    for index in range(shapes.pop()[dim]):
        tile = {name: tensor.narrow(dim, index, 1) for name, tensor in tensors.items()}
        tiles.append({**inputs, **tile})
    return tiles
