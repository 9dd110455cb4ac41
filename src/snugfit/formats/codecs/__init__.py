"""Between a checkpoint's bytes and a Weight. Each layout has one reader here, and each that we write one encoder."""

from collections.abc import Callable

import torch
from torch import Tensor

from snugfit.checkpoint.reader import Checkpoint
from snugfit.config.scheme import Scheme
from snugfit.formats.codecs import awq, bitsandbytes, compressed_tensors, fp8, gptq, sparse
from snugfit.formats.codecs.tensors import Parts, read_dense
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts import compressed_tensors as ct
from snugfit.formats.layouts.awq import LAYOUT as AWQ
from snugfit.formats.layouts.bitsandbytes import EIGHT_BIT, FOUR_BIT
from snugfit.formats.layouts.fp8 import LAYOUT as FP8
from snugfit.formats.layouts.gptq import V1, V1_BY_WORD, V2
from snugfit.weights import DenseWeight, Weight

_READERS: dict[str, Callable[[Parts, Scheme], Weight]] = {
    **dict.fromkeys([V1, V1_BY_WORD, V2], gptq.read),
    AWQ: awq.read,
    FOUR_BIT: bitsandbytes.read_4bit,
    EIGHT_BIT: bitsandbytes.read_8bit,
    FP8: fp8.read,
    **dict.fromkeys([ct.PACKED, ct.LOOSE], compressed_tensors.read_packed),
    ct.PLAIN: compressed_tensors.read_plain,
    ct.FP4: compressed_tensors.read_fp4,
    ct.BITMASK: sparse.read_bitmask,
    ct.MARLIN_24: sparse.read_marlin_24,
}
_ENCODERS: dict[str, Callable[..., dict[str, Tensor]]] = {
    **dict.fromkeys([V1, V2], gptq.encode),
    AWQ: awq.encode,
    FP8: fp8.encode,
    ct.PACKED: compressed_tensors.encode_packed,
    ct.PLAIN: compressed_tensors.encode_plain,
    ct.FP4: compressed_tensors.encode_fp4,
}


def read_weight(checkpoint: Checkpoint, entry: Entry) -> Weight:
    if entry.parts:
        return DenseWeight(torch.cat([read_weight(checkpoint, part).dequantize() for part in entry.parts]))
    if entry.scheme is None:
        return DenseWeight(read_dense(checkpoint, entry))
    return read_parts(Parts(checkpoint, entry))


def read_parts(parts: Parts) -> Weight:
    assert parts.entry.scheme
    return _READERS[parts.entry.layout](parts, parts.entry.scheme)


def encode_weight(entry: Entry, weight: Weight) -> dict[str, Tensor]:
    """The tensors that store `weight` as `entry` describes. It must already be on that grid."""
    return {f"{entry.stem}.{part}": tensor for part, tensor in _ENCODERS[entry.layout](weight, entry).items()}
