"""compressed-tensors' two 2:4 layouts, which later versions of that library no longer read. Both expand exactly."""

import torch
from torch import Tensor

from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.compressed_tensors import from_values
from snugfit.formats.codecs.tensors import LayerTensors
from snugfit.utils.errors import InputError
from snugfit.weights import DenseWeight, IntegerWeight, Weight
from snugfit.weights.packing import unpack


def read_bitmask(tensors: LayerTensors, scheme: Scheme) -> Weight:
    kept = tensors["compressed"]
    mask = unpack(tensors["bitmask"], 1, tensors.columns).bool()
    if mask.sum() != kept.numel():
        raise InputError(
            f"{tensors.checkpoint.folder}: {tensors.entry.stem}.bitmask does not keep 2 of every 4 weights."
        )
    raw = kept.view(torch.uint8) if kept.itemsize == 1 else kept  # torch cannot scatter float8
    values = raw.new_zeros(mask.shape).masked_scatter_(mask, raw).view(kept.dtype)
    if scheme.kind == "float":
        return DenseWeight(values)
    return from_values(values, tensors, scheme)


def read_marlin_24(tensors: LayerTensors, scheme: Scheme) -> IntegerWeight:
    rows, columns = tensors.entry.shape
    kept = _untile(unpack(tensors["weight_packed"], scheme.bits, 16 * rows), scheme.bits, rows)
    kept = kept.short() - 2 ** (scheme.bits - 1)
    # Each pair of kept values has two 2-bit positions among its four columns.
    positions = unpack(_unshuffle(tensors["meta"], rows), 2, columns // 2).long()
    levels = kept.new_zeros(rows, columns // 4, 4)
    levels.scatter_(2, positions.view(rows, -1, 2), kept.view(rows, -1, 2))
    scales = tensors["scale_packed"]
    if scheme.group_size and scheme.group_size < columns // 2:
        scales = scales.unflatten(1, (-1, 4, 2)).mT.flatten(1)
    return IntegerWeight.from_levels(levels.flatten(1), scales.T, scheme.bits)


def _untile(codes: Tensor, bits: int, rows: int) -> Tensor:
    """Reorders codes from a tensor core's fragments to [rows, kept columns]."""
    # Inside a word, the even values come first.
    codes = codes.unflatten(1, (-1, 2, 16 // bits)).mT.flatten(1)
    # 1,024 codes cover 64 rows by 16 columns. Row = (t, a, b, j) and column = (h, p, e), most significant first.
    codes = codes.view(len(codes), rows // 64, 4, 2, 4, 4, 2, 2, 2)  # [.., .., t, a, p, j, b, h, e]
    return codes.permute(1, 2, 3, 6, 5, 0, 7, 4, 8).reshape(rows, -1)


def _unshuffle(meta: Tensor, rows: int) -> Tensor:
    """Reorders the sparsity metadata from CUTLASS's order to [rows, columns / 16] of int16."""
    # Row = (block, q, w, h, e) with sizes (-, 8, 2, 2, 2), and column = (pair, c).
    meta = meta.view(-1, rows // 64, 2, 8, 2, 2, 2)  # [pair, block, h, q, e, c, w]
    return meta.permute(1, 3, 6, 2, 4, 0, 5).reshape(rows, -1)
