"""GPTQ's words are IntegerWeight's, transposed."""

from torch import Tensor

from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.tensors import Parts
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.gptq import V1, V1_BY_WORD
from snugfit.weights import IntegerWeight
from snugfit.weights.packing import pack, unpack

_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def read(parts: Parts, scheme: Scheme) -> IntegerWeight:
    words = parts["qzeros"]
    if parts.entry.layout == V1_BY_WORD:  # a zero point of 0 borrowed from its neighbour, and the carry repays it
        words = words + _ONE_IN_EACH_FIELD[scheme.bits]
    zeros = unpack(words, scheme.bits, parts.rows)
    if parts.entry.layout == V1:
        zeros = (zeros + 1) & (2**scheme.bits - 1)
    groups = parts.group_indices("g_idx", scheme)
    return IntegerWeight.simplest(parts["qweight"].T.contiguous(), parts["scales"].T, scheme.bits, zeros.T, groups)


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
