"""GGUF's blocks. A layer is one tensor of bytes, `weight_<TYPE>`, with a row for each row of the matrix."""

import math
from dataclasses import replace
from typing import Any

from snugfit.checkpoint.header import TensorSpec
from snugfit.config.gguf_types import GGUF_SCHEMES
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts.entry import Entry, StoredLayer

METHOD = "gguf"
LAYOUT = "gguf"
HEAD_ORDER = "weight_head_order"  # where the columns are heads, stored in another order: the place of each
SUFFIXES = {f"weight_{type_name}": scheme for type_name, scheme in GGUF_SCHEMES.items()}


def describe(layer: StoredLayer, config: dict[str, Any]) -> Entry:
    suffix = next(filter(layer.has, SUFFIXES), None)
    if suffix is None:
        raise layer.error("the config says gguf, but its tensors are not GGUF's blocks")
    scheme = SUFFIXES[suffix]
    rows, row_bytes = layer.claim(suffix, ("U8",), (None, None)).shape
    block_size, block_bytes = _block_sizes(scheme)
    if row_bytes % block_bytes:
        raise layer.error(f"a row of {row_bytes} bytes is not whole blocks of {scheme}")
    columns = row_bytes // block_bytes * block_size
    if layer.has(HEAD_ORDER):
        (num_heads,) = layer.claim(HEAD_ORDER, ("I64",), (None,)).shape
        scheme = replace(scheme, superblock_size=math.gcd(block_size, columns // num_heads))
    return layer.entry((rows, columns), scheme, LAYOUT)


def specs(entry: Entry, scheme: Scheme) -> dict[str, TensorSpec]:
    rows, columns = entry.shape
    block_size, block_bytes = _block_sizes(scheme)
    return {f"weight_{scheme}": TensorSpec("U8", (rows, columns // block_size * block_bytes))}


def config(layers: dict[Scheme, list[Entry]], float_layers: list[str]) -> dict[str, Any]:
    return {"quant_method": METHOD}


def _block_sizes(scheme: Scheme) -> tuple[int, int]:
    """The weights and the bytes of a block."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # it takes as long as the rest of `inspect`

    return GGML_QUANT_SIZES[GGMLQuantizationType[str(scheme)]]
