"""`quant_method: fp8`, which has one scale for each tensor, row or block."""

from dataclasses import replace
from typing import Any

from snugfit.checkpoint.header import FLOAT_DTYPES, TensorSpec
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts.entry import Entry, StoredLayer
from snugfit.formats.layouts.mxfp8 import EXPONENT_DTYPES, GROUP_SIZE, Mxfp8Scheme

LAYOUT = "fp8"


def describe(layer: StoredLayer, config: dict[str, Any]) -> Entry:
    rows, columns = layer.claim("weight", ("F8_E4M3",), (None, None)).shape
    layer.claim_if_present("input_scale")
    activations = "static" if layer.has("input_scale") else "dynamic"
    has_blocks = layer.has("weight_scale_inv")

    block_rows: int | None
    if has_blocks:
        block_rows, group_size = _block_size(layer, config)
        scale = layer.claim("weight_scale_inv", FLOAT_DTYPES + EXPONENT_DTYPES)
    else:
        scale = layer.claim("weight_scale", FLOAT_DTYPES)
        if scale.shape not in ((), (1,), (rows, 1)):
            raise layer.error(f"weight_scale has shape {list(scale.shape)}, which is neither one scale nor one a row")
        block_rows = 1 if len(scale.shape) == 2 else None
        group_size = None

    scheme = Scheme(8, group_size, kind="fp8", scale_dtype=scale.dtype, block_rows=block_rows, activations=activations)
    if scale.dtype in EXPONENT_DTYPES:
        is_mxfp8 = (block_rows, group_size) == (1, GROUP_SIZE)
        scheme = Mxfp8Scheme(activations=activations) if is_mxfp8 else replace(scheme, scale_dtype="F32")
    if has_blocks:
        layer.claim("weight_scale_inv", shape=scheme.scale_shape(rows, columns))
    return layer.entry((rows, columns), scheme, LAYOUT)


def _block_size(layer: StoredLayer, config: dict[str, Any]) -> tuple[int, int]:
    """The rows and columns of a block. Blocks at the edges are partial, so only the config can tell."""
    match config.get("weight_block_size"):
        case [int(block_rows), int(block_columns)] if min(block_rows, block_columns) > 0:
            return block_rows, block_columns
    raise layer.error("it has block scales, and the config gives no weight_block_size")


def specs(entry: Entry, scheme: Scheme) -> dict[str, TensorSpec]:
    tensors = {"weight": TensorSpec("F8_E4M3", entry.shape)}
    if scheme.block_rows is None:
        tensors["weight_scale"] = TensorSpec(scheme.scale_dtype, ())
    else:
        tensors["weight_scale_inv"] = TensorSpec(scheme.scale_dtype, scheme.scale_shape(*entry.shape))
    return tensors


def config(layers: dict[Scheme, list[Entry]], float_layers: list[str]) -> dict[str, Any]:
    scheme = next(iter(layers))
    result: dict[str, Any] = {
        "quant_method": "fp8",
        "activation_scheme": scheme.activations or "dynamic",
        "ignored_layers": float_layers,
        "modules_to_not_convert": float_layers,
    }
    if scheme.block_rows:
        result["weight_block_size"] = [scheme.block_rows, scheme.group_size]
    return result
