"""The attention function that models are built with. It hands each call to the `sequences=` of the forward pass."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "snugfit"


def _attention(module: nn.Module, *args: Any, sequences: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return sequences.forward(module, *args, **kwargs), None


AttentionInterface.register(IMPLEMENTATION, _attention)
