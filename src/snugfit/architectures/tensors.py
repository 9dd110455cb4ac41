"""Finds, changes and slices the tensors in the arguments and outputs of transformers' modules."""

import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Copies plain tuples, lists and dicts. Any other object, such as a cache, stays as it is."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(change, item) for item in value)
    if type(value) is dict:
        return {key: map_tensors(change, item) for key, item in value.items()}
    return value


def arguments_by_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int | str, Any]:
    """A call's arguments, by position or by keyword."""
    arguments: dict[int | str, Any] = dict(enumerate(args))
    arguments.update(kwargs.items())
    return arguments


def to_bytes(value: Any) -> bytes:
    """Takes tensors in plain containers. A view is saved without the rest of its storage."""
    file = io.BytesIO()
    torch.save(map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), value), file)
    return file.getvalue()


def from_bytes(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)


def token_dim(tensor: Tensor, num_tokens: int) -> int | None:
    """The dimension that runs over the tokens of a batch of one row, or None if the tensor has none."""
    shape = tensor.shape
    if shape[:2] == (1, num_tokens):
        return 1
    if shape[1:3] == (1, num_tokens):  # M-RoPE's positions, and several residual streams
        return 2
    if shape[:1] == (num_tokens,):
        return 0
    return None


def slice_tokens(value: Any, tokens: range, num_tokens: int) -> Any:
    """Narrows every tensor that runs over all `num_tokens` to some of them."""

    def narrow(tensor: Tensor) -> Tensor:
        dim = token_dim(tensor, num_tokens)
        return tensor if dim is None else tensor.narrow(dim, tokens.start, len(tokens))

    return map_tensors(narrow, value)


def concatenate_tokens(outputs: list[Any], lengths: list[int]) -> Any:
    """Joins the outputs of one module for several sequences."""
    first = outputs[0]
    if isinstance(first, tuple | list):
        return tuple(concatenate_tokens(list(items), lengths) for items in zip(*outputs, strict=True))
    if not isinstance(first, Tensor):
        return first
    longest = lengths.index(max(lengths))
    dim = token_dim(outputs[longest], lengths[longest])
    return None if dim is None else torch.cat(outputs, dim)
