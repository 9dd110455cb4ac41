"""Stands in for tensors that a checkpoint rightly lacks."""

import copy
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from snugfit.checkpoint.header import HeldTensor, StoredTensor
from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs.tensors import bytes_of
from snugfit.formats.layouts import Entry


def matches_any(patterns: Iterable[str] | None, name: str) -> bool:
    """As transformers matches its `_keys_to_ignore_on_load_missing` and `_keys_to_ignore_on_load_unexpected`."""
    return any(re.search(pattern, name) for pattern in patterns or ())


def described_entry(checkpoint: Checkpoint, name: str, parameter: Tensor, dtype: str) -> Entry:
    """An entry with a header and no data, which is enough for a memory plan."""
    return _added(checkpoint, name, StoredTensor(dtype, tuple(parameter.shape), checkpoint.folder, 0))


def initialized_entry(checkpoint: Checkpoint, name: str, model: Any) -> Entry:
    """A parameter that the model computes as it is initialized, such as a table of sinusoids."""
    module_name, _, parameter_name = name.rpartition(".")
    module = copy.deepcopy(model.get_submodule(module_name)).to_empty(device="cpu", recurse=False)
    parameter = getattr(module, parameter_name).zero_()
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model._init_weights(module)
    data = bytes_of(parameter.detach().float())
    return _added(checkpoint, name, HeldTensor("F32", tuple(parameter.shape), checkpoint.folder, 0, data))


def _added(checkpoint: Checkpoint, name: str, tensor: StoredTensor) -> Entry:
    checkpoint.tensors[name] = tensor
    return Entry(name, tensor.shape, (name,))
