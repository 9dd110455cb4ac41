"""Stored tensors beside the source's, for those that the text may never reach: any row of an embedding, say."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.constants import chunk_elements
from snugfit.formats.codecs import read_weight
from snugfit.formats.codecs.tensors import read_dense, read_rows
from snugfit.formats.layouts import Entry

_SMALL_ROW = 0.1  # of the rows' root mean square. Below it, rounding is measured against that size.


def tensor_errors(model: MetaModel, source: MetaModel, names: Iterable[str]) -> dict[str, float]:
    """Each tensor's relative error in its worst row. A vector's rows are its elements."""
    errors = {}
    compared = set()
    for name in names:
        pair = model.entries[name], source.entries[name]
        if pair not in compared:  # an output layer may be the embedding
            compared.add(pair)
            errors[name] = _worst_row_error(model, source, name)
    return errors


def _worst_row_error(model: MetaModel, source: MetaModel, name: str) -> float:
    entry = model.entries[name]
    if not math.prod(entry.shape):
        return 0.0
    # Only the differences between a router's biases choose experts, and a common offset would hide them.
    is_router_bias = len(entry.shape) == 1 and source.stays_float32(name)
    errors = []
    sizes = []
    source_chunks = _row_chunks(source.checkpoint, source.entries[name])
    for actual, expected in zip(_row_chunks(model.checkpoint, entry), source_chunks, strict=True):
        is_same_infinity = expected.isinf() & (actual == expected)  # as a bound that is not set
        actual = actual.masked_fill(is_same_infinity, 0)
        expected = expected.masked_fill(is_same_infinity, 0)
        error = (actual - expected).norm(dim=1)
        if len(entry.shape) == 1 and name.endswith(".weight"):
            # Gemma's norms multiply by 1 + weight. llm-compressor rounds that sum, and stores it less 1.
            rounded = ((expected + 1).to(model.dtype) - 1).float()
            error = error.minimum((actual - rounded).norm(dim=1))
        errors.append(error)
        if is_router_bias:
            expected = expected - expected.mean()
        sizes.append(expected.norm(dim=1))
    size = torch.cat(sizes)
    floor = _SMALL_ROW * size.square().mean().sqrt().item()
    relative_errors = torch.cat(errors) / size.clamp(min=max(floor, 1e-6))
    return relative_errors.max().item()


def _row_chunks(checkpoint: Checkpoint, entry: Entry) -> Iterator[Tensor]:
    if len(entry.shape) != 2:
        values = torch.atleast_1d(read_dense(checkpoint, entry))
        yield values.reshape(len(values), -1).float()
        return
    rows, columns = entry.shape
    chunk_rows = max(1, chunk_elements(on_gpu=False) // columns)
    weight = None if entry.has_float_rows else read_weight(checkpoint, entry)
    for start in range(0, rows, chunk_rows):
        if weight is None:
            yield read_rows(checkpoint, entry, start, chunk_rows).float()
        else:
            yield weight.rows(slice(start, start + chunk_rows)).dequantize()
