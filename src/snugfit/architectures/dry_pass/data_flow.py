"""How a model's forward passes data from block to block."""

from collections.abc import MutableMapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from snugfit.architectures.dry_pass.trace import Call
from snugfit.architectures.stubs import BlockList, Stub, first_output, replacing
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
    if any(after.input is not first_output(before.output) for before, after in pairwise(calls)):
        return False
    for call, other in zip(calls, calls_on_other_tokens, strict=True):
        pairs = zip(tensors_in(_other_arguments(call)), tensors_in(_other_arguments(other)), strict=True)
        if not all(torch.equal(first, second) for first, second in pairs):
            return False
    return True


def outputs_read_later(model: Any, blocks_name: str, calls: dict[int, Call], ids: Tensor) -> set[int]:
    """The steps whose output the model's own code keeps for a later one than the next, or for the logits.

    A block's output is replaced by NaN, to see where that arrives.
    """
    *earlier, _ = calls
    has_code_between = any(after.input is not first_output(before.output) for before, after in pairwise(calls.values()))
    if not has_code_between and not _nan_arrives_later(model, blocks_name, calls, ids, set(earlier)):
        return set()
    return {step for step in earlier if _nan_arrives_later(model, blocks_name, calls, ids, {step})}


def _nan_arrives_later(model: Any, blocks_name: str, calls: dict[int, Call], ids: Tensor, spoilt: set[int]) -> bool:
    reached: list[Tensor] = []
    previous = {after: before for before, after in pairwise(calls)}
    steps = iter(calls)

    def replay(*args: Any, **kwargs: Any) -> Any:
        step = next(steps)
        call = Call("", args, kwargs)
        reached.extend(tensors_in(_other_arguments(call)))
        if previous.get(step) not in spoilt:
            reached.append(call.input)
        output = calls[step].output
        hidden = first_output(output) * (torch.nan if step in spoilt else 1)
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

    stubs = [Stub(replay, block) for block in model.get_submodule(blocks_name)]
    with replacing(model, {blocks_name: BlockList(stubs)}):
        reached.extend(tensors_in(model(input_ids=ids, use_cache=False)))
    return any(tensor.isnan().any() for tensor in dict.fromkeys(reached))


def _other_arguments(call: Call) -> list[Any]:
    return [value for key, value in call.arguments.items() if key not in (0, "hidden_states")]
