"""`quant_method: fp8`: one scale a tensor, or one a block."""

from typing import Any

from snugfit.checkpoint.header import FLOAT_DTYPES, TensorSpec
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts.entry import Entry, Layer

LAYOUT = "fp8"


def describe(layer: Layer, config: dict[str, Any]) -> Entry:
    rows, columns = layer.take("weight", ("F8_E4M3",), (None, None)).shape
    layer.take_any("input_scale")
    activations = "static" if layer.has("input_scale") else "dynamic"
    if layer.has("weight_scale_inv"):  # edge blocks are partial, so only the config can give their size
        match config.get("weight_block_size"):
            case [int(block_rows), int(group_size)] if min(block_rows, group_size) > 0:
                dtype = layer.take("weight_scale_inv", FLOAT_DTYPES).dtype
                scheme = Scheme(8, group_size, "fp8", dtype, block_rows=block_rows, activations=activations)
                layer.take("weight_scale_inv", shape=scheme.scale_shape(rows, columns))
                return layer.entry((rows, columns), scheme, LAYOUT)
        raise layer.error("it has block scales, and the config gives no weight_block_size")
    scale = layer.take("weight_scale", FLOAT_DTYPES)
    if scale.shape not in ((), (1,), (rows, 1)):
        raise layer.error(f"weight_scale has shape {list(scale.shape)}, which is neither one scale nor one a row")
    scheme = Scheme(
        8, None, "fp8", scale.dtype, block_rows=1 if len(scale.shape) == 2 else None, activations=activations
    )
    return layer.entry((rows, columns), scheme, LAYOUT)


def specs(entry: Entry, scheme: Scheme) -> dict[str, TensorSpec]:
    if scheme.block_rows is None:
        scales = {"weight_scale": TensorSpec(scheme.scale_dtype, ())}
    else:
        scales = {"weight_scale_inv": TensorSpec(scheme.scale_dtype, scheme.scale_shape(*entry.shape))}
    return {"weight": TensorSpec("F8_E4M3", entry.shape), **scales}


def config(layers: dict[Scheme, list[Entry]], in_float: list[str]) -> dict[str, Any]:
    scheme = next(iter(layers))
    return {
        "quant_method": "fp8",
        "activation_scheme": scheme.activations or "dynamic",
        "ignored_layers": in_float,
        "modules_to_not_convert": in_float,
    } | ({"weight_block_size": [scheme.block_rows, scheme.group_size]} if scheme.block_rows else {})
