"""The attention that models are built with. It hands each call to the `sequences=` keyword of the forward pass."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "snugfit"


def _attention(module: nn.Module, *arguments: Any, sequences: Any, **keywords: Any) -> tuple[Tensor, None]:
    return sequences.forward(module, *arguments, **keywords), None


AttentionInterface.register(IMPLEMENTATION, _attention)
