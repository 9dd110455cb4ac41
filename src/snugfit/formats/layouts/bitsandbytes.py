"""bitsandbytes: NF4 and FP4 over the flattened matrix, and int8 by row."""

import json
from typing import Any

from snugfit.config.scheme import Scheme
from snugfit.formats.layouts.entry import Entry, StoredLayer
from snugfit.utils.units import ceil_div

FOUR_BIT = "bitsandbytes-4"
EIGHT_BIT = "bitsandbytes-8"
_STATE_PREFIX = "weight.quant_state.bitsandbytes__"


def describe_4bit(layer: StoredLayer, config: dict[str, Any]) -> Entry:
    kind = "nf4" if layer.has(_STATE_PREFIX + "nf4") else "fp4"
    layer.claim(_STATE_PREFIX + kind, ("U8",))
    num_codes = 2 * layer.claim("weight").nbytes
    state = quant_state(layer, kind)
    if state is None:  # headers alone give only the number of codes
        state = {"shape": [num_codes, 1], "blocksize": 64}
    rows, columns = state["shape"]
    block_size = state["blocksize"]
    if ceil_div(rows * columns, 2) != num_codes // 2:
        raise layer.error(f"its state says {rows} by {columns}, but it holds {num_codes:,} codes")

    is_nested = layer.has("weight.nested_absmax")
    absmax_dtype = "U8" if is_nested else "F32"
    layer.claim("weight.absmax", (absmax_dtype,), (ceil_div(rows * columns, block_size),))
    layer.claim("weight.quant_map", ("F32",), (16,))
    if is_nested:
        nested_blocks = ceil_div(rows * columns, block_size * state.get("nested_blocksize", 256))
        layer.claim("weight.nested_absmax", ("F32",), (nested_blocks,))
        layer.claim("weight.nested_quant_map", ("F32",), (256,))
    scheme = Scheme(bits=4, group_size=block_size, kind=kind, scale_dtype="F32")
    return layer.entry((rows, columns), scheme, FOUR_BIT)


def quant_state(layer: StoredLayer, kind: str) -> dict[str, Any] | None:
    """The JSON that bitsandbytes stores in a tensor, or None if only the headers are available."""
    text = layer.peek(_STATE_PREFIX + kind, 4096)
    if text is None:
        return None
    try:
        state = json.loads(text)
    except ValueError:
        state = None
    match state:
        case {"shape": [int(rows), int(columns)], "blocksize": int(block_size)} if min(rows, columns, block_size) > 0:
            return state
    raise layer.error("its quant_state gives no shape and block size")


def describe_8bit(layer: StoredLayer, config: dict[str, Any]) -> Entry:
    shape = layer.claim("weight", ("I8",), (None, None)).shape
    layer.claim("SCB", shape=shape[:1])
    if layer.has("weight_format"):
        nbytes = layer.claim("weight_format").nbytes
        if any(layer.peek("weight_format", nbytes) or b""):
            raise layer.error("its weights are in a GPU tile order; only row-major can be read")
    return layer.entry(shape, Scheme(bits=8, group_size=None, scale_dtype="F32"), EIGHT_BIT)
