"""How a model's forward passes data from block to block."""

from collections.abc import MutableMapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from snugfit.architectures.dry_pass.trace import Call
from snugfit.architectures.stubs import first_output
from snugfit.architectures.tensors import tensors_in


def is_sequential(indices: list[int]) -> bool:
    return all(first < second for first, second in pairwise(indices))


def hands_on(calls: list[Call]) -> bool:
    """Whether a block gets more of another than its hidden states: a further output, or a container that both hold."""
    further_outputs: set[int] = set()
    for call in calls:
        arguments = _other_arguments(call)
        if any(
            isinstance(value, MutableMapping | list) and any(True for _ in tensors_in(value)) for value in arguments
        ):
            return True
        if any(id(tensor) in further_outputs for tensor in tensors_in(arguments)):
            return True
        if not isinstance(call.output, Tensor):
            further_outputs.update(id(tensor) for tensor in tensors_in(call.output[1:]))
    return False


def is_chained(calls: list[Call], calls_on_other_tokens: list[Call]) -> bool:
    if hands_on(calls) or any(after.input is not first_output(before.output) for before, after in pairwise(calls)):
        return False
    for call, other in zip(calls, calls_on_other_tokens, strict=True):
        pairs = zip(tensors_in(_other_arguments(call)), tensors_in(_other_arguments(other)), strict=True)
        if not all(torch.equal(first, second) for first, second in pairs):
            return False
    return True


def _other_arguments(call: Call) -> list[Any]:
    return [value for key, value in call.arguments.items() if key not in (0, "hidden_states")]
