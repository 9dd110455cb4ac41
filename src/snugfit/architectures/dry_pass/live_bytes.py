"""Counts the bytes of the tensors that are alive while code runs on the meta device."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from snugfit.architectures.tensors import tensors_in


class LiveBytes(TorchDispatchMode):
    """Only what operators make while it is entered is counted. A value that the code reads from a tensor is zero."""

    def __init__(self) -> None:
        super().__init__()
        self.live = 0
        self._peak = 0
        self._is_paused = False
        self._storages: dict[int, Any] = {}  # a weak reference to each, by its id
        self._layouts: dict[Any, tuple[Any, ...]] = {}  # of what an operator gave, by its arguments

    def take_peak(self) -> int:
        """The peak since the last call."""
        peak = self._peak
        self._peak = self.live
        return peak

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        if self._is_paused or operator.is_view or operator._schema.is_mutable:
            return operator(*args, **kwargs)
        output = self._run(operator, args, kwargs)
        inputs = {id(tensor.untyped_storage()) for tensor in tensors_in([args, kwargs])}
        for tensor in tensors_in(output):
            if id(tensor.untyped_storage()) not in inputs:
                self._count(tensor.untyped_storage())
        return output

    def _run(self, operator: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Many operators work their shapes out in Python, which is slow for a scan that loops over its tokens."""
        key = (operator, outline(args), outline(kwargs))
        if key in self._layouts:
            shape, strides, dtype = self._layouts[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        output = operator(*args, **kwargs)
        if isinstance(output, Tensor) and output.is_meta:
            is_new = all(output.untyped_storage() is not given.untyped_storage() for given in tensors_in(args))
            if is_new:
                self._layouts[key] = (output.shape, output.stride(), output.dtype)
        return output

    def _count(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        size = storage.nbytes()
        if key in self._storages:
            return

        def release(_: object) -> None:
            self.live -= size
            del self._storages[key]

        self._storages[key] = weakref.ref(storage, release)
        self.live += size
        self._peak = max(self._peak, self.live)


def outline(value: Any) -> Any:
    """All of a value but the contents of its tensors, in a form that can be hashed."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, Mapping):
        return tuple((key, outline(item)) for key, item in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(outline, value))
    if isinstance(value, int | float | str | torch.dtype | torch.device | torch.memory_format):
        return type(value), value
    return type(value)
