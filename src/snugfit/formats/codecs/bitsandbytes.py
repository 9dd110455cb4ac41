"""bitsandbytes blocks run over the flattened matrix, and its bytes hold the high nibble first."""

import math
from typing import Any

import torch
from torch import Tensor

from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.tensors import LayerTensors
from snugfit.formats.layouts.bitsandbytes import quant_state
from snugfit.formats.layouts.entry import StoredLayer
from snugfit.weights import CodebookWeight, IntegerWeight
from snugfit.weights.packing import pack


def read_4bit(tensors: LayerTensors, scheme: Scheme) -> CodebookWeight:
    rows, columns = tensors.entry.shape
    state = quant_state(StoredLayer(tensors.checkpoint, tensors.entry.stem), scheme.kind) or {}
    scales = _block_scales(tensors, state)
    pairs = tensors["weight"].view(-1).view(torch.uint8)
    codes = torch.stack([pairs >> 4, pairs & 15], 1).view(-1)
    codes = codes[: rows * columns].view(rows, -1)

    # Blocks cross the ends of rows that they do not divide. Groups of the common divisor never do.
    group_size = math.gcd(columns, state["blocksize"])
    scales = scales.repeat_interleave(state["blocksize"] // group_size)
    scales = scales[: codes.numel() // group_size].view(rows, -1)
    return CodebookWeight(pack(codes, 4), scales, codebook=tensors["weight.quant_map"], columns=columns)


def _block_scales(tensors: LayerTensors, state: dict[str, Any]) -> Tensor:
    """One scale for each block. With double quantization, the stored scales are themselves codes."""
    absmax = tensors["weight.absmax"]
    if not tensors.entry.has("weight.nested_absmax"):
        return absmax
    nested_scales = tensors["weight.nested_absmax"].repeat_interleave(state.get("nested_blocksize", 256))
    codebook = tensors["weight.nested_quant_map"]
    return codebook[absmax.int()] * nested_scales[: len(absmax)] + state.get("nested_offset", 0.0)


def read_8bit(tensors: LayerTensors, scheme: Scheme) -> IntegerWeight:
    levels = tensors["weight"].short()
    scales = tensors["SCB"].float()[:, None] / 127
    return IntegerWeight.from_levels(levels, scales, bits=8)
