"""AWQ packs eight outputs to a word, the even ones first."""

from torch import Tensor

from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.tensors import Parts
from snugfit.formats.layouts import Entry
from snugfit.weights import IntegerWeight
from snugfit.weights.packing import pack, unpack


def read(parts: Parts, scheme: Scheme) -> IntegerWeight:
    codes, zeros = (_unpack(parts[name], parts.rows) for name in ("qweight", "qzeros"))
    return IntegerWeight.simplest(pack(codes, 4), parts["scales"].T, 4, zeros, parts.group_indices("g_idx", scheme))


def encode(weight: IntegerWeight, entry: Entry) -> dict[str, Tensor]:
    return {"qweight": _pack(weight.codes()), "qzeros": _pack(weight.zero_points()), "scales": weight.scales.T}


def _unpack(words: Tensor, rows: int) -> Tensor:
    return unpack(words, 4, rows).unflatten(1, (-1, 2, 4)).mT.flatten(1).T


def _pack(codes: Tensor) -> Tensor:
    return pack(codes.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4)
