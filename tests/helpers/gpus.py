"""GPUs for a machine that has none. Tensors keep real values on the CPU, and each is tagged with its device.

An operation that mixes devices raises CUDA's own error. torch's fake tensors do that too, but hold no values, so they
could neither route experts nor show that the answer is right.
"""

from concurrent.futures import Future
from contextlib import contextmanager, nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves

CPU = torch.device("cpu")
_INDEXING = ("__getitem__", "__setitem__", "index_put", "index_put_")


def device_of(tensor):
    return getattr(tensor.untyped_storage(), "pretended_device", None) or tensor.device


class FakeGpus(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.used = set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = getattr(function, "__name__", ""), dict(keywords or {})
        keywords.pop("pin_memory", None)
        if name == "__get__":
            attribute, device = function.__self__.__name__, device_of(arguments[0])
            facts = {"device": device, "is_cpu": device.type == "cpu", "is_cuda": device.type == "cuda"}
            return facts[attribute] if attribute in facts else function(*arguments)
        if name in ("to", "cpu"):
            return self._moved(name, arguments, keywords)
        if name == "numpy" and device_of(arguments[0]).type == "cuda":
            raise TypeError("can't convert a cuda tensor to numpy")
        device = self._common_device(name, arguments, keywords)
        if keywords.get("device") is not None:
            device = torch.device(keywords["device"])
            keywords["device"] = CPU if device.type == "cuda" else device
        return self._tagged(function(*arguments, **keywords), device)

    def _common_device(self, name, arguments, keywords):
        tensors = [leaf for leaf in tree_flatten((arguments, keywords))[0] if isinstance(leaf, torch.Tensor)]
        if name in _INDEXING:  # indices may be on the CPU
            indices = {id(leaf) for leaf in tree_leaves(arguments[1])}
            tensors = [t for t in tensors if t is arguments[0] or id(t) not in indices or device_of(t) != CPU]
        if name in ("copy_", "expand_as", "view_as"):
            tensors = tensors[:1]
        devices = {device_of(tensor) for tensor in tensors if tensor.ndim or device_of(tensor) != CPU}
        if len(devices) > 1 and name != "type_as":
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {devices}")
        return next(iter(devices), CPU)

    def _moved(self, name, arguments, keywords):
        (tensor, *others), copy = arguments, keywords.pop("copy", False)
        device, dtype, _, layout = torch._C._nn._parse_to(*others, **keywords) if name == "to" else (CPU, None, 0, None)
        if others and isinstance(others[0], torch.Tensor):
            device = device_of(others[0])
        device = device or device_of(tensor)
        copy |= device != device_of(tensor)
        real = CPU if device.type == "cuda" else device
        return self._tagged(tensor.to(real, dtype, copy=copy, memory_format=layout or torch.preserve_format), device)

    def _tagged(self, result, device):
        for leaf in tree_leaves(result) if device.type == "cuda" else ():
            if isinstance(leaf, torch.Tensor):
                leaf.untyped_storage().pretended_device = device
                self.used.add(str(device))
        return result


class _AtOnce(nullcontext):
    """In place of a thread, which the mode above would not reach."""

    def submit(self, work, *arguments):
        (future := Future()).set_result(work(*arguments))
        return future


@contextmanager
def fake_gpus(monkeypatch, count=2, size=2**34):
    with monkeypatch.context() as patch:
        for name in ("empty_cache", "set_per_process_memory_fraction", "_lazy_init"):
            patch.setattr(torch.cuda, name, lambda *_: None)
        patch.setenv("SNUGFIT_NO_TRITON", "1")
        patch.setattr(torch.cuda, "device_count", lambda: count)
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (size, size))
        patch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
        patch.setattr(torch.cuda, "Stream", nullcontext)
        patch.setattr(torch.cuda, "stream", nullcontext)
        patch.setattr("snugfit.model.prefetch.ThreadPoolExecutor", lambda *_: _AtOnce())
        with FakeGpus() as mode:
            yield mode
