"""A sample of a checkpoint that is quick to describe, however many experts it has."""

import copy
from collections import Counter, defaultdict

from snugfit.checkpoint.header import StoredTensor
from snugfit.checkpoint.reader import Checkpoint


def expert_of(name: str) -> str:
    block, mark, rest = name.partition(".experts.")
    return f"{block}{mark}{rest.partition('.')[0]}" if mark else ""


def without_twin_experts(checkpoint: Checkpoint) -> tuple[Checkpoint, Counter[str]]:
    """Of a block's experts that are stored alike, one stands for all. There may be tens of thousands."""
    experts: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in checkpoint.tensors.items():
        experts[expert_of(name)][name] = tensor
    sample, twins, first_alike = copy.copy(checkpoint), Counter[str](), dict[object, str]()
    sample.tensors = experts.pop("", {})
    for expert, tensors in experts.items():
        form = frozenset((name.removeprefix(expert), tensor.dtype, tensor.shape) for name, tensor in tensors.items())
        if (first := first_alike.setdefault((expert.rpartition(".")[0], form), expert)) == expert:
            sample.tensors |= tensors
        else:
            twins[first] += 1
    return sample, twins
