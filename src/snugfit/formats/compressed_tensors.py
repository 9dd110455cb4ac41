"""compressed-tensors packs integers the way IntegerWeight holds them."""

import torch
from torch import Tensor

from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.tensors import read_tensor
from snugfit.layouts import Entry, Scheme
from snugfit.weights import IntegerWeight


def read(checkpoint: Checkpoint, entry: Entry, scheme: Scheme) -> IntegerWeight:
    words = read_tensor(checkpoint, f"{entry.stem}.weight_packed")
    return IntegerWeight(words, read_tensor(checkpoint, f"{entry.stem}.weight_scale"), scheme.bits, entry.shape[1])


def encode(stem: str, weight: IntegerWeight) -> dict[str, Tensor]:
    return {
        f"{stem}.weight_packed": weight.words,
        f"{stem}.weight_scale": weight.scales,
        f"{stem}.weight_shape": torch.tensor(weight.shape, device="cpu"),
    }
