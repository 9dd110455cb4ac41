"""GPUs for a machine that has none. Tensors keep real values on the CPU, and each is tagged with its device.

An operation that mixes devices raises CUDA's own error. torch's fake tensors do that too, but hold no values, so they
could neither route experts nor show that the answer is right.

Each upload, download and wait for the device is logged. A CUDA graph records operations, and a replay runs them again
on the same tensors, so that it misses whatever a real one would.
"""

from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import snugfit
from snugfit.kernels import reference

CPU = torch.device("cpu")
_INDEXING = ("__getitem__", "__setitem__", "index_put", "index_put_")
_READS = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose")
_DYNAMIC_SHAPES = ("nonzero", "unique", "bincount", "masked_select", "argwhere")


def device_of(tensor):
    while torch._C._functorch.is_batchedtensor(tensor):  # transformers makes some masks with vmap
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return getattr(tensor.untyped_storage(), "fake_device", None) or tensor.device


def _real_device(device):
    return CPU if device.type == "cuda" else device


def _get_attribute(getter, tensor):
    device = device_of(tensor)
    faked = {"device": device, "is_cpu": device.type == "cpu", "is_cuda": device.type == "cuda"}
    attribute = getter.__self__.__name__
    if attribute in faked:
        return faked[attribute]
    return getter(tensor)


def _common_device(name, arguments, keywords):
    """The device of an operation's tensors. Raises where CUDA would."""
    tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
    if name in _INDEXING:  # indices may be on the CPU
        index_ids = {id(leaf) for leaf in tree_leaves(arguments[1]) if leaf is not arguments[0]}
        tensors = [tensor for tensor in tensors if id(tensor) not in index_ids or device_of(tensor) != CPU]
    if name in ("copy_", "expand_as", "view_as", "__deepcopy__"):
        tensors = tensors[:1]
    # A scalar on the CPU goes with any device.
    devices = {device_of(tensor) for tensor in tensors if tensor.ndim or device_of(tensor) != CPU}
    if len(devices) > 1 and name != "type_as":
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {devices}")
    return next(iter(devices), CPU)


class FakeGpus(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.used = set()
        self.log = []
        self.recording = None  # the operations of the graph that is being captured

    def note(self, event):
        if self.recording is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing: {event}")
        self.log.append(event)

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = getattr(function, "__name__", "")
        keywords = dict(keywords or {})
        keywords.pop("pin_memory", None)
        for kind in types:
            if not issubclass(kind, torch.Tensor):  # a stand-in for a tensor, whose own operations are to be seen too
                with self:
                    return kind.__torch_function__(function, types, arguments, keywords)
        if name == "__get__":
            return _get_attribute(function, arguments[0])
        if name == "cpu":
            return self._move(arguments[0], CPU)
        if name == "to":
            return self._to(*arguments, **keywords)
        if name == "numpy" and device_of(arguments[0]).type == "cuda":
            raise TypeError("can't convert a cuda tensor to numpy")
        device = _common_device(name, arguments, keywords)
        if keywords.get("device") is not None:
            device = torch.device(keywords["device"])
            keywords["device"] = _real_device(device)
        self._note_transfers(name, arguments, device)
        return self._tag(self._run(partial(function, *arguments, **keywords)), device)

    def _note_transfers(self, name, arguments, device):
        if name == "copy_" and isinstance(arguments[1], torch.Tensor):
            self._note_copy(device_of(arguments[1]), device, non_blocking=False)
        if device.type != "cuda":
            return
        indices = []
        if name in _INDEXING:
            indices = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
        tensors = [index for index in indices if isinstance(index, torch.Tensor)]
        has_host_index = any(isinstance(index, list) for index in indices) or CPU in map(device_of, tensors)
        if has_host_index or (name in ("tensor", "as_tensor", "new_tensor") and not torch.is_tensor(arguments[-1])):
            self._note_copy(CPU, device, non_blocking=False)
        is_fill = name == "__setitem__" and not torch.is_tensor(arguments[2])
        has_mask = not is_fill and any(index.dtype == torch.bool for index in tensors)
        if name in _READS or name in _DYNAMIC_SHAPES or has_mask:
            self.note("wait")

    def _note_copy(self, source, target, non_blocking):
        if source.type != target.type and "meta" not in (source.type, target.type):
            self.note("upload" if target.type == "cuda" else "download")
            if not non_blocking:
                self.note("wait")

    def _run(self, operation):
        result = operation()
        if self.recording is not None:
            self.recording.append((operation, result))
        return result

    def _to(self, tensor, *arguments, copy=False, **keywords):
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*arguments, **keywords)
        if arguments and isinstance(arguments[0], torch.Tensor):
            device = device_of(arguments[0])
        return self._move(tensor, device or device_of(tensor), dtype, copy, memory_format, non_blocking)

    def _move(self, tensor, device, dtype=None, copy=False, memory_format=None, non_blocking=False):
        self._note_copy(device_of(tensor), device, non_blocking)
        if device != device_of(tensor):
            copy = True  # the tag is on the storage, so another device needs another storage
        options = {"copy": copy, "memory_format": memory_format or torch.preserve_format}
        return self._tag(self._run(partial(tensor.to, _real_device(device), dtype, **options)), device)

    def _tag(self, result, device):
        if device.type != "cuda":
            return result
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and not torch._C._functorch.is_batchedtensor(leaf):
                leaf.untyped_storage().fake_device = device
                self.used.add(str(device))
        return result


class _Event:
    def __init__(self, gpus):
        self.gpus = gpus

    def record(self, stream=None):
        self.position = len(self.gpus.log)

    def synchronize(self):
        """The device is busy meanwhile if a graph has been launched, or inputs sent, since the event was recorded."""
        has_later_work = {"upload", "replay"} & set(self.gpus.log[self.position :])
        self.gpus.note("wait for an earlier step" if has_later_work else "wait")


class _Graph:
    def __init__(self, gpus):
        self.gpus = gpus
        self.operations = []

    @contextmanager
    def capturing(self, *_, **__):
        self.gpus.recording = self.operations
        try:
            yield
        finally:
            self.gpus.recording = None

    def replay(self):
        self.gpus.note("replay")
        with torch._C.DisableTorchFunction():
            for operation, result in self.operations:
                for old, new in zip(tree_leaves(result), tree_leaves(operation()), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def pool(self):
        return None


class ReplayableKernels(reference.ReferenceKernels):
    """Their attention for single tokens depends on tensors alone, as a GPU kernel's does."""

    can_replay = True

    def attend(self, query, key, value, params, cache, metadata):
        if metadata.max_query_len > 1:
            return super().attend(query, key, value, params, cache, metadata)
        reference.store(key, value, cache, metadata)
        pages = reference.by_page(cache, value.shape[-1])
        keys, values = (tensor[metadata.page_table].flatten(1, 2).nan_to_num() for tensor in pages)
        return reference._decode_batch(query, keys, values, params, metadata.positions)


class _InlineExecutor(nullcontext):
    """Replaces a thread pool, since a TorchFunctionMode does not reach other threads."""

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


@contextmanager
def fake_gpus(monkeypatch, count=2, size=2**34):
    with monkeypatch.context() as patch:
        for name in ("empty_cache", "set_per_process_memory_fraction", "_lazy_init", "synchronize"):
            patch.setattr(torch.cuda, name, lambda *_: None)
        patch.setenv("SNUGFIT_NO_TRITON", "1")
        patch.setattr(torch.cuda, "device_count", lambda: count)
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (size, size))
        patch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
        patch.setattr(torch.cuda, "Stream", nullcontext)
        patch.setattr(torch.cuda, "stream", nullcontext)
        patch.setattr("snugfit.model.prefetch.ThreadPoolExecutor", lambda *_: _InlineExecutor())
        with FakeGpus() as mode:
            patch.setattr(torch.cuda, "current_stream", lambda _=None: None)
            patch.setattr(torch.cuda, "Event", lambda **_: _Event(mode))
            patch.setattr(torch.cuda, "CUDAGraph", lambda: _Graph(mode))
            patch.setattr(torch.cuda, "graph", _Graph.capturing)
            yield mode


@contextmanager
def on_gpu(monkeypatch, folder, **options):
    monkeypatch.setattr("snugfit.model.placed.kernels_for", lambda _, dtype, *__: ReplayableKernels(dtype))
    monkeypatch.setattr("snugfit.planner.obstacles.kernels_obstacle", lambda *_, **__: None)
    options = {"dtype": "float32", "max_model_len": 256, "max_num_seqs": 4} | options
    with fake_gpus(monkeypatch, count=1) as gpus, snugfit.load(folder, **options) as model:
        yield gpus, model
