"""Layers of ModelOpt and AutoRound whose tensors are those of compressed-tensors, but for the shape of the scales."""

from dataclasses import replace

from snugfit.checkpoint.header import FLOAT_DTYPES
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts import compressed_tensors as ct
from snugfit.formats.layouts import compressed_tensors_layers
from snugfit.formats.layouts.entry import Entry, StoredLayer
from snugfit.formats.layouts.mxfp8 import Mxfp8Scheme


def describe_as(layer: StoredLayer, scheme: Scheme) -> Entry:
    """Raises InputError if the layer's tensors do not fit `scheme`."""
    if scheme.activations == "static" and not any(map(layer.has, ct.ACTIVATION_PARTS)):
        scheme = replace(scheme, activations=None)
    if scheme.bits == 4 or isinstance(scheme, Mxfp8Scheme):
        return compressed_tensors_layers.describe_as(layer, scheme)

    shape = layer.claim("weight", ("I8",) if scheme.kind == "int" else ("F8_E4M3",), (None, None)).shape
    scales = layer.claim("weight_scale", FLOAT_DTYPES)
    expected = scheme.scale_shape(*shape)
    if _squeezed(scales.shape) != _squeezed(expected):
        raise layer.error(f"weight_scale has shape {list(scales.shape)}, and {scheme} has {list(expected)}")
    layer.claim_if_present(*ct.ACTIVATION_PARTS)
    return layer.entry(shape, replace(scheme, scale_dtype=scales.dtype), ct.PLAIN)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
