"""Tensors in torch's .bin and .pt files. The only part of this package that needs torch."""

import zipfile
from pathlib import Path
from typing import Any

from snugfit.checkpoint.header import TORCH_NAMES, HeldTensor, StoredTensor, refuse_lfs_pointer
from snugfit.utils.errors import InputError

_DTYPES = {f"torch.{torch_name}": name for name, torch_name in TORCH_NAMES.items()}


def read_pickle(path: Path) -> dict[str, StoredTensor]:
    """Finds each tensor's offset without loading it if it can, since mapped pages count toward the process's memory."""
    refuse_lfs_pointer(path)
    is_zip = zipfile.is_zipfile(path)
    if is_zip:
        state = _load(path, map_location="meta")
        if all(value.is_contiguous() for value in state.values()):
            return {name: _stored_tensor(path, name, value) for name, value in state.items()}
    state = _load(path, map_location="cpu", mmap=is_zip)
    return {name: _held_tensor(path, name, value) for name, value in state.items()}


def _load(path: Path, **options: Any) -> dict[str, Any]:
    import torch

    try:
        state = torch.load(path, weights_only=True, **options)
    except Exception as error:  # torch raises whatever its unpickler meets
        raise InputError(
            f"{path} is cut short, or holds objects other than tensors. Those are never loaded, as they can run code."
        ) from error
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise InputError(f"{path} does not hold a table of tensors.")
    return {str(name): value for name, value in state.items()}


def _stored_tensor(path: Path, name: str, value: Any) -> StoredTensor:
    storage_start = value.untyped_storage()._checkpoint_offset or 0
    offset = storage_start + value.storage_offset() * value.itemsize
    dtype = _checked_dtype(path, name, value, offset)
    return StoredTensor(dtype, tuple(value.shape), path, offset)


def _held_tensor(path: Path, name: str, value: Any) -> StoredTensor:
    import torch

    dtype = _checked_dtype(path, name, value, offset=0)
    data = value.detach().contiguous().view(-1).view(torch.uint8).numpy().data
    return HeldTensor(dtype, tuple(value.shape), path, offset=0, data=data)


def _checked_dtype(path: Path, name: str, value: Any, offset: int) -> str:
    if str(value.dtype) not in _DTYPES or offset + value.nbytes > path.stat().st_size:
        raise InputError(f"{path}: {name} has a dtype or a size that the file cannot hold.")
    return _DTYPES[str(value.dtype)]
