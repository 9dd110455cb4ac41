"""AWQ packs eight outputs to a word, the even ones first."""

from torch import Tensor

from snugfit.config.scheme import Scheme
from snugfit.formats.codecs.tensors import LayerTensors
from snugfit.formats.layouts import Entry
from snugfit.weights import IntegerWeight
from snugfit.weights.packing import pack, unpack


def read(tensors: LayerTensors, scheme: Scheme) -> IntegerWeight:
    codes = _unpack(tensors["qweight"], tensors.rows)
    zeros = _unpack(tensors["qzeros"], tensors.rows)
    return IntegerWeight.simplest(
        words=pack(codes, 4),
        scales=tensors["scales"].T,
        bits=4,
        zeros=zeros,
        group_of=tensors.group_indices("g_idx", scheme),
    )


def encode(weight: IntegerWeight, entry: Entry) -> dict[str, Tensor]:
    return {"qweight": _pack(weight.codes()), "qzeros": _pack(weight.zero_points()), "scales": weight.scales.T}


def _unpack(words: Tensor, rows: int) -> Tensor:
    """Turns words [columns, rows / 8] into codes [rows, columns]."""
    return unpack(words, 4, rows).unflatten(1, (-1, 2, 4)).mT.flatten(1).T


def _pack(codes: Tensor) -> Tensor:
    """Turns codes [rows, columns] into words [columns, rows / 8]."""
    return pack(codes.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4)
