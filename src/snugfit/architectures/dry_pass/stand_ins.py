"""Weights that take no memory, and still give every token and every layer values of its own."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from snugfit.architectures.experts import experts_class
from snugfit.architectures.linears import linear_names
from snugfit.utils.units import ceil_div

_POOL_SIZE = 2**18
_MAX_REAL_ELEMENTS = 2**16  # in a larger tensor, the rows overlap
_VIEW_SCALE = 0.02
_SCAN_CHUNK = 8


class StandInWeights(TorchFunctionMode):
    """Gives a model's parameters seeded values. While it is entered, a linear layer only picks and scales its inputs.

    The meta device would not do: it has no values to compare, and code that reads one fails on it.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.gain = 1.0  # of each linear layer but the routers, whose softmax it would saturate
        self.multiplied: set[int] = set()  # the ids of the weights that `linear` has been given
        self._pool = 2 * torch.rand(_POOL_SIZE, generator=torch.Generator().manual_seed(0), device="cpu") - 1
        self._view_pool = _VIEW_SCALE * self._pool
        self._scaled_pools: dict[int, Tensor] = {}
        self._offsets: dict[int, int] = {}  # into the pool, by the id of a parameter
        for module in model.modules():
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    module._parameters[name] = self._stand_in(parameter)
            for name, buffer in list(module.named_buffers(recurse=False)):
                if name not in module._non_persistent_buffers_set and _is_unset_vector(buffer):
                    module._buffers[name] = self._stand_in(nn.Parameter(buffer)).data
            if experts_class(module):
                module.forward = partial(_run_experts, len(module.get_parameter("down_proj")))
        self._quantizable = {id(model.get_submodule(name).weight) for name in linear_names(model)}

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.linear:
            return self._linear(*args, **kwargs)
        if function is functional.embedding:
            ids, weight = args[:2]
            return self._values(31 * ids[..., None], weight.shape[1])
        return function(*args, **kwargs)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        self.multiplied.add(id(weight))
        rows, columns = weight.shape
        offset = self._offsets.get(id(weight), 0)
        first = offset % columns
        picked = torch.cat([x] * ceil_div(first + rows, columns), -1)[..., first : first + rows]
        gain = self.gain if id(weight) in self._quantizable else 1.0
        output = picked * (gain * self._values(offset, rows)).to(x.dtype)
        return output if bias is None else output + bias

    def _values(self, offset: int | Tensor, count: int) -> Tensor:
        if isinstance(offset, int) and offset + count <= _POOL_SIZE:
            return self._pool[offset : offset + count]
        return self._pool[(offset + torch.arange(count, device="cpu")) % _POOL_SIZE]

    def _scaled_pool(self, columns: int) -> Tensor:
        """Matrices of one width share their memory, so that a deep model takes no more than a shallow one."""
        if columns not in self._scaled_pools:
            self._scaled_pools[columns] = self._pool[: 2 * _MAX_REAL_ELEMENTS] / math.sqrt(max(1, columns))
        return self._scaled_pools[columns]

    def _stand_in(self, parameter: nn.Parameter) -> nn.Parameter:
        shape = parameter.shape
        offset = 37 * len(self._offsets) % _MAX_REAL_ELEMENTS
        if not parameter.is_floating_point():
            values = torch.zeros((), dtype=parameter.dtype, device="cpu").expand(shape)
        elif len(shape) < 2:  # norms, biases and decay rates
            values = 0.5 + 0.25 * self._values(offset, shape.numel()).view(shape)
        elif shape.numel() <= _MAX_REAL_ELEMENTS:
            values = self._scaled_pool(shape[-1])[offset : offset + shape.numel()].view(shape)
        else:
            strides = [1 if size * len(shape) <= 2 * _MAX_REAL_ELEMENTS else 0 for size in shape]
            values = self._view_pool.as_strided(shape, strides, offset)
        stand_in = nn.Parameter(values, requires_grad=False)
        self._offsets[id(stand_in)] = offset
        return stand_in


def _is_unset_vector(buffer: Tensor) -> bool:
    """As a router's bias is before it is loaded. With zeros, nothing would show what it does."""
    return buffer.ndim == 1 and buffer.is_floating_point() and not buffer.any()


@contextmanager
def short_scans(model: nn.Module) -> Iterator[None]:
    """A recurrent layer pads its few tokens to a chunk, whose size is its attribute or a function's default."""
    mixers = [module for module in model.modules() if hasattr(module, "A_log")]
    for mixer in mixers:
        if hasattr(mixer, "chunk_size"):
            vars(mixer)["chunk_size"] = _SCAN_CHUNK
    with ExitStack() as undo:
        for source in {inspect.getmodule(type(mixer)) for mixer in mixers}:
            for name, function in inspect.getmembers(source, _has_default_chunk_size):
                undo.callback(setattr, source, name, function)
                setattr(source, name, partial(function, chunk_size=_SCAN_CHUNK))
        yield


def _has_default_chunk_size(function: Any) -> bool:
    if isinstance(function, nn.Module):  # the kernels library wraps a function in one
        function = function.forward
    elif not inspect.isfunction(function):
        return False
    parameter = inspect.signature(function).parameters.get("chunk_size")
    return parameter is not None and isinstance(parameter.default, int)


def _run_experts(num_experts: int, hidden_states: Tensor, *routing: Tensor, **named_routing: Tensor) -> Tensor:
    """Each expert only scales its input."""
    if not routing and not named_routing:
        return hidden_states
    topk_ids, topk_weights = *routing, *named_routing.values()
    gains = topk_weights * (1 + topk_ids / num_experts)
    return hidden_states * gains.sum(-1, keepdim=True).to(hidden_states.dtype)
