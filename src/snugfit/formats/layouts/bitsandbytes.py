"""bitsandbytes: NF4 and FP4 over the flattened matrix, and int8 by row."""

import json
from typing import Any

from snugfit.config.scheme import Scheme
from snugfit.formats.layouts.entry import Entry, Layer
from snugfit.utils.units import ceil_div

FOUR_BIT, EIGHT_BIT = "bitsandbytes-4", "bitsandbytes-8"
STATE = "weight.quant_state.bitsandbytes__"


def describe_4bit(layer: Layer, config: dict[str, Any]) -> Entry:
    kind = "nf4" if layer.has(STATE + "nf4") else "fp4"
    layer.take(STATE + kind, ("U8",))
    codes = 2 * layer.take("weight").nbytes
    state = quant_state(layer, kind) or {"shape": [codes, 1], "blocksize": 64}  # headers alone give only the count
    (rows, columns), block = state["shape"], state["blocksize"]
    if ceil_div(rows * columns, 2) != codes // 2:
        raise layer.error(f"its state says {rows} by {columns}, but it holds {codes:,} codes")
    nested = layer.has("weight.nested_absmax")
    layer.take("weight.absmax", ("U8",) if nested else ("F32",), (ceil_div(rows * columns, block),))
    layer.take("weight.quant_map", ("F32",), (16,))
    if nested:
        blocks = ceil_div(rows * columns, block * state.get("nested_blocksize", 256))
        layer.take("weight.nested_absmax", ("F32",), (blocks,))
        layer.take("weight.nested_quant_map", ("F32",), (256,))
    return layer.entry((rows, columns), Scheme(4, block, kind, "F32"), FOUR_BIT)


def quant_state(layer: Layer, kind: str) -> dict[str, Any] | None:
    if (text := layer.peek(STATE + kind, 4096)) is None:
        return None
    try:
        match state := json.loads(text):
            case {"shape": [int(rows), int(columns)], "blocksize": int(block)} if min(rows, columns, block) > 0:
                return state
    except ValueError:
        pass
    raise layer.error("its quant_state gives no shape and block size")


def describe_8bit(layer: Layer, config: dict[str, Any]) -> Entry:
    shape = layer.take("weight", ("I8",), (None, None)).shape
    layer.take("SCB", shape=shape[:1])
    if layer.has("weight_format") and any(layer.peek("weight_format", layer.take("weight_format").nbytes) or b""):
        raise layer.error("its weights are in a GPU tile order; only row-major can be read")
    return layer.entry(shape, Scheme(8, None, scale_dtype="F32"), EIGHT_BIT)
