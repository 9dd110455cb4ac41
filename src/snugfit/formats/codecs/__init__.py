"""Turns a checkpoint's bytes into a Weight, and back. Each layout has a reader, and an encoder if snugfit writes it."""

from collections.abc import Callable

import torch
from torch import Tensor

from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.scheme import Scheme
from snugfit.formats.codecs import awq, bitsandbytes, compressed_tensors, fp8, gguf, gptq, mxfp4, sparse
from snugfit.formats.codecs.tensors import LayerTensors, read_dense
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts import compressed_tensors as ct
from snugfit.formats.layouts.awq import LAYOUT as AWQ
from snugfit.formats.layouts.bitsandbytes import EIGHT_BIT, FOUR_BIT
from snugfit.formats.layouts.fp8 import LAYOUT as FP8
from snugfit.formats.layouts.gguf import LAYOUT as GGUF
from snugfit.formats.layouts.gptq import V1, V1_BY_WORD, V2
from snugfit.formats.layouts.mxfp4 import LAYOUT as MXFP4
from snugfit.weights import DenseWeight, Weight

_READERS: dict[str, Callable[[LayerTensors, Scheme], Weight]] = {
    V1: gptq.read,
    V1_BY_WORD: gptq.read,
    V2: gptq.read,
    AWQ: awq.read,
    FOUR_BIT: bitsandbytes.read_4bit,
    EIGHT_BIT: bitsandbytes.read_8bit,
    FP8: fp8.read,
    GGUF: gguf.read,
    ct.PACKED: compressed_tensors.read_packed,
    ct.LOOSE: compressed_tensors.read_packed,
    ct.PLAIN: compressed_tensors.read_plain,
    ct.FP4: compressed_tensors.read_fp4,
    ct.BITMASK: sparse.read_bitmask,
    ct.MARLIN_24: sparse.read_marlin_24,
}
_ENCODERS: dict[str, Callable[..., dict[str, Tensor]]] = {
    V1: gptq.encode,
    V2: gptq.encode,
    AWQ: awq.encode,
    FP8: fp8.encode,
    GGUF: gguf.encode,
    ct.PACKED: compressed_tensors.encode_packed,
    ct.PLAIN: compressed_tensors.encode_plain,
    ct.FP4: compressed_tensors.encode_fp4,
}


def read_weight(checkpoint: Checkpoint, entry: Entry) -> Weight:
    if entry.scheme is None:
        return DenseWeight(read_dense(checkpoint, entry))
    if entry.parts:
        return joined_weights([read_weight(checkpoint, part) for part in entry.parts])
    if entry.view:
        rows = entry.view.rows
        return compacted(read_weight(checkpoint, entry.view.base).rows(slice(rows.start, rows.stop, rows.step)))
    if entry.layout != MXFP4:
        return read_quantized(LayerTensors(checkpoint, entry))
    if len(entry.shape) == 3:
        return DenseWeight(mxfp4.dequantized_stack(checkpoint, entry))
    return mxfp4.read_expert(checkpoint, entry)


def joined_weights(weights: list[Weight]) -> Weight:
    """They stay packed if they are stored in one form."""
    first, *others = weights
    if all(first.can_join(other) for other in others):
        return first.joined(others)
    return DenseWeight(torch.cat([weight.dequantize() for weight in weights]))


def compacted(weight: Weight) -> Weight:
    """A copy that does not keep alive the larger weight that this one is a slice of."""
    return weight.with_tensors(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))


def read_quantized(tensors: LayerTensors) -> Weight:
    entry = tensors.entry
    assert entry.scheme
    return _READERS[entry.layout](tensors, entry.scheme)


def encode_weight(entry: Entry, weight: Weight) -> dict[str, Tensor]:
    """The tensors that store `weight` as `entry` describes. It must already be on that grid."""
    tensors = _ENCODERS[entry.layout](weight, entry)
    return {f"{entry.stem}.{suffix}": tensor for suffix, tensor in tensors.items()}
