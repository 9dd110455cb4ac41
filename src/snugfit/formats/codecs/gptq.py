"""GPTQ packs its codes as IntegerWeight does, but stores them transposed."""

from torch import Tensor

from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.tensors import LayerTensors
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.gptq import V1, V1_BY_WORD
from snugfit.weights import IntegerWeight
from snugfit.weights.packing import pack, unpack

_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def read(tensors: LayerTensors, scheme: Scheme) -> IntegerWeight:
    zero_words = tensors["qzeros"]
    if tensors.entry.layout == V1_BY_WORD:
        # The writer subtracted from whole words, so a zero point of 0 borrowed from its neighbour. The carry repays it.
        zero_words = zero_words + _ONE_IN_EACH_FIELD[scheme.bits]
    zeros = unpack(zero_words, scheme.bits, tensors.rows)
    if tensors.entry.layout == V1:
        zeros = (zeros + 1) & (2**scheme.bits - 1)
    group_of = tensors.group_indices("g_idx", scheme)
    return IntegerWeight.simplest(
        words=tensors["qweight"].T.contiguous(),
        scales=tensors["scales"].T,
        bits=scheme.bits,
        zeros=zeros.T,
        group_of=group_of,
    )


def encode(weight: IntegerWeight, entry: Entry) -> dict[str, Tensor]:
    zeros = weight.zero_points()
    if entry.layout == V1:
        zeros = (zeros - 1) & (2**weight.bits - 1)
    return {
        "qweight": weight.words.T,
        "qzeros": pack(zeros.T, weight.bits),
        "scales": weight.scales.T,
        "g_idx": weight.group_indices(),
    }
