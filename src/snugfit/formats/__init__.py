"""Between a checkpoint's bytes and a Weight."""

from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats import compressed_tensors
from snugfit.formats.tensors import read_tensor
from snugfit.layouts import Entry
from snugfit.weights import DenseWeight, Weight


def read_weight(checkpoint: Checkpoint, entry: Entry) -> Weight:
    if entry.scheme is None:
        return DenseWeight(read_tensor(checkpoint, entry.name))
    return compressed_tensors.read(checkpoint, entry, entry.scheme)
