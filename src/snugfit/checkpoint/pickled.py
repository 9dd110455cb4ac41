"""Tensors in torch's .bin and .pt files. The only part of this package that needs torch."""

import zipfile
from pathlib import Path

from snugfit.checkpoint.header import TORCH_NAMES, HeldTensor, StoredTensor, refuse_lfs_pointer
from snugfit.errors import InputError


def read_pickle(path: Path) -> dict[str, StoredTensor]:
    import torch

    refuse_lfs_pointer(path)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # torch raises whatever its unpickler meets
        raise InputError(
            f"{path} is cut short, or holds objects other than tensors. Those are never loaded, as they can run code."
        ) from error
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise InputError(f"{path} does not hold a table of tensors.")
    dtypes = {f"torch.{torch_name}": name for name, torch_name in TORCH_NAMES.items()}
    tensors: dict[str, StoredTensor] = {}
    for name, value in state.items():
        if str(value.dtype) not in dtypes or value.nbytes > path.stat().st_size:
            raise InputError(f"{path}: {name} has a dtype or a size that the file cannot hold.")
        data = value.detach().contiguous().view(-1).view(torch.uint8).numpy().data
        tensors[str(name)] = HeldTensor(dtypes[str(value.dtype)], tuple(value.shape), path, 0, data)
    return tensors
