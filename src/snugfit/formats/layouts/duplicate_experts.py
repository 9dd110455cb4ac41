"""A sample of a checkpoint that is quick to describe, however many experts it has."""

import copy
from collections import Counter, defaultdict

from snugfit.checkpoint.header import StoredTensor
from snugfit.checkpoint.reader import Checkpoint


def expert_of(name: str) -> str:
    """The name of the expert that a tensor belongs to, or "" if it belongs to none."""
    block, separator, rest = name.partition(".experts.")
    if not separator:
        return ""
    index = rest.partition(".")[0]
    return f"{block}.experts.{index}"


def without_duplicate_experts(checkpoint: Checkpoint) -> tuple[Checkpoint, Counter[str]]:
    """Keeps only the first of a block's experts that are stored alike, since there may be tens of thousands.

    Also returns, for each expert that is kept, how many like it were left out.
    """
    experts: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in checkpoint.tensors.items():
        experts[expert_of(name)][name] = tensor
    sample = copy.copy(checkpoint)
    sample.tensors = experts.pop("", {})

    representatives: dict[object, str] = {}
    left_out: Counter[str] = Counter()
    for expert, tensors in experts.items():
        block = expert.rpartition(".")[0]
        headers = frozenset((name.removeprefix(expert), tensor.dtype, tensor.shape) for name, tensor in tensors.items())
        representative = representatives.setdefault((block, headers), expert)
        if representative == expert:
            sample.tensors |= tensors
        else:
            left_out[representative] += 1
    return sample, left_out
