"""Tensors that are computed as they are read, so that a merged model is never in memory or on disk."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from snugfit.checkpoint.header import StoredTensor
from snugfit.checkpoint.reader import Checkpoint
from snugfit.checkpoint.sidefiles import QUANTIZATION_CONFIGS
from snugfit.formats.codecs import read_weight
from snugfit.formats.codecs.tensors import DTYPES, bytes_of
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.names import CACHE_SCALES
from snugfit.formats.layouts.views import transposed, unstacked
from snugfit.utils.errors import InputError
from snugfit.weights import Weight

if TYPE_CHECKING:
    from snugfit.architectures.meta_model import MetaModel

_CHUNK_ELEMENTS = 2**18
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_UNREAD_SCALES = (*CACHE_SCALES, ".output_scale", ".output_zero_point", ".input_scale_ub")

ComputeRows = Callable[[range], Tensor]


@dataclass(frozen=True)
class ComputedTensor(StoredTensor):
    """It is computed in fixed chunks of rows, so that a value's last bit does not depend on how it is read."""

    row_size: int  # in elements. The rows of a stack are those of all its matrices.
    compute: ComputeRows = field(compare=False)

    def read_into(self, buffer: memoryview, start: int) -> None:
        row_bytes = self.row_size * DTYPES[self.dtype].itemsize
        chunk_rows = max(1, _CHUNK_ELEMENTS // self.row_size)
        num_filled = 0
        while num_filled < buffer.nbytes:
            index, offset = divmod(start + num_filled, chunk_rows * row_bytes)
            rows = range(self.nbytes // row_bytes)[index * chunk_rows : (index + 1) * chunk_rows]
            piece = _chunk(self.compute, rows, self.dtype)[offset : offset + buffer.nbytes - num_filled]
            buffer[num_filled : num_filled + piece.nbytes] = piece
            num_filled += piece.nbytes

    def read_strided(self, buffer: memoryview, start: int, stride: int, count: int) -> None:
        size = buffer.nbytes // count
        for index in range(count):
            self.read_into(buffer[index * size : (index + 1) * size], start + index * stride)


@lru_cache(maxsize=2)
def _chunk(compute: ComputeRows, rows: range, dtype: str) -> memoryview:
    return bytes_of(compute(rows).to(DTYPES[dtype]).contiguous())


def dequantized(base: "MetaModel") -> Checkpoint:
    """The checkpoint as it would be in floats, with the same names."""
    catalog = base.catalog
    parameters = base.name_map.parameters
    added_biases = {
        entry.name for name, entry in base.entries.items() if name.endswith(".bias") and name not in parameters
    }
    conv1d_weights = {base.entries[name].name for name in base.name_map.transposed}
    read = lru_cache(maxsize=1)(partial(read_weight, base.checkpoint))

    tensors: dict[str, StoredTensor] = {}
    for name, entry in catalog.entries.items():
        stored = base.checkpoint.tensors[entry.tensors[0]]
        if name in added_biases and any(any(piece) for piece in stored.pieces()):
            raise InputError(f"{base.checkpoint.folder}: its quantizer added {name}, so no adapter can be merged.")
        if name in added_biases or name.endswith(_UNREAD_SCALES):
            continue
        if entry.scheme:
            matrices = unstacked(entry) if len(entry.shape) == 3 else [entry]
            shape = entry.shape
            if name in conv1d_weights:
                matrices = [transposed(entry)]
                shape = shape[::-1]
            compute = partial(_dequantized_rows, read, matrices)
            stored = ComputedTensor(catalog.model_dtype, shape, stored.path, 0, shape[-1], compute)
        tensors[name] = stored

    checkpoint = copy(base.checkpoint)
    checkpoint.tensors = tensors
    checkpoint.files = checkpoint.files - set(QUANTIZATION_CONFIGS)
    checkpoint.config = _without_quantization(checkpoint.config)
    return checkpoint


def _dequantized_rows(read: Callable[[Entry], Weight], matrices: list[Entry], rows: range) -> Tensor:
    height = matrices[0].shape[0]
    pieces = []
    for index in range(rows.start // height, rows[-1] // height + 1):
        matrix = matrices[index]
        local = range(max(0, rows.start - index * height), min(height, rows.stop - index * height))
        if matrix.view and matrix.view.is_transposed:
            pieces.append(read(matrix.view.base).slice_columns(local).dequantize().T)
        else:
            pieces.append(read(matrix).rows(slice(local.start, local.stop)).dequantize())
    return torch.cat(pieces)


def _without_quantization(config: dict[str, object]) -> dict[str, object]:
    kept = {key: value for key, value in config.items() if key not in _QUANTIZATION_KEYS}
    text_config = kept.get("text_config")
    if isinstance(text_config, dict):
        kept["text_config"] = _without_quantization(text_config)
    return kept
