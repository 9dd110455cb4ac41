"""gpt-oss's stacked experts. Their codes are packed the way CodebookWeight holds them."""

import torch
from torch import Tensor

from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs.tensors import read_stored
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.mxfp4 import GROUP_SIZE, experts_of
from snugfit.weights import CodebookWeight
from snugfit.weights.codebook import float4_codebook


def read_expert(checkpoint: Checkpoint, entry: Entry) -> CodebookWeight:
    """Reads only the entry's rows of the stack."""
    rows, columns = entry.shape
    blocks_name, scales_name = entry.tensors
    words = read_stored(checkpoint, blocks_name, (rows, columns // 2), entry.first_row)
    scales = read_stored(checkpoint, scales_name, (rows, columns // GROUP_SIZE), entry.first_row)
    return CodebookWeight(words, scales.view(torch.float8_e8m0fnu), float4_codebook(words.device), columns)


def dequantized_stack(checkpoint: Checkpoint, stack: Entry) -> Tensor:
    """bfloat16 holds every MXFP4 value exactly."""
    values = torch.empty(stack.shape, dtype=torch.bfloat16, device="cpu")
    for index, expert in enumerate(experts_of(stack)):
        values[index] = read_expert(checkpoint, expert).dequantize().T
    return values
