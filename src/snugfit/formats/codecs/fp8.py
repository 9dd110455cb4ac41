"""`quant_method: fp8`. Its `weight_scale_inv` multiplies, despite the name."""

from torch import Tensor

from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.tensors import Parts
from snugfit.formats.layouts import Entry
from snugfit.weights import Float8Weight


def read(parts: Parts, scheme: Scheme) -> Float8Weight:
    scales = parts.by_row("weight_scale_inv" if scheme.group_size else "weight_scale", scheme)
    return Float8Weight(parts["weight"], scales, scheme.group_size or parts.columns)


def encode(weight: Float8Weight, entry: Entry) -> dict[str, Tensor]:
    scales = shared_scales(weight.scales, entry)
    return {
        "weight": weight.values,
        "weight_scale_inv" if entry.scheme and entry.scheme.block_rows else "weight_scale": scales,
    }


def shared_scales(by_row: Tensor, entry: Entry) -> Tensor:
    """The reverse of `Parts.by_row`."""
    return by_row[:: (entry.scheme and entry.scheme.block_rows) or len(by_row)]
