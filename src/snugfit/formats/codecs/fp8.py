"""`quant_method: fp8`. Its `weight_scale_inv` multiplies, despite the name."""

from torch import Tensor

from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.tensors import LayerTensors
from snugfit.formats.layouts import Entry
from snugfit.weights import Float8Weight


def read(tensors: LayerTensors, scheme: Scheme) -> Float8Weight:
    scale_suffix = "weight_scale_inv" if scheme.group_size else "weight_scale"
    scales = tensors.float_scales(scale_suffix, scheme)
    return Float8Weight(tensors["weight"], scales, scheme.group_size or tensors.columns)


def encode(weight: Float8Weight, entry: Entry) -> dict[str, Tensor]:
    scale_suffix = "weight_scale_inv" if entry.scheme and entry.scheme.block_rows else "weight_scale"
    return {"weight": weight.values, scale_suffix: one_per_block(weight.scales, entry)}


def one_per_block(per_row: Tensor, entry: Entry) -> Tensor:
    """Keeps one row of `per_row` for each block of rows that share a scale. This undoes `LayerTensors.per_row`."""
    if entry.scheme and entry.scheme.block_rows:
        return per_row[:: entry.scheme.block_rows]
    return per_row[:: len(per_row)]
