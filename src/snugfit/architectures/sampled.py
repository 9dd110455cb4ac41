"""A MetaModel with one expert of each kind. Tens of thousands would take longer to build than all else in a plan."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch

from snugfit.architectures.building import build_model
from snugfit.architectures.experts import separate_experts
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint

_EXPERT_TENSOR = re.compile(r"(.*\bexperts\.)(\d+)(\..*)")


def representative_experts(checkpoint: Checkpoint) -> dict[int, int]:
    """For the index of each expert that has tensors of its own, the first index that is stored alike in all blocks."""
    headers = defaultdict(set)
    for name, tensor in checkpoint.tensors.items():
        if match := _EXPERT_TENSOR.fullmatch(name):
            headers[int(match[2])].add((match[1], match[3], tensor.dtype, tensor.shape))
    firsts: dict[object, int] = {}
    return {index: firsts.setdefault(frozenset(headers[index]), index) for index in sorted(headers)}


def sampled_meta_model(checkpoint: Checkpoint, representatives: Mapping[int, int]) -> MetaModel:
    """It serves for counting, and cannot be loaded."""
    built = build_model(checkpoint, torch.float32, trust_remote_code=False)
    separate_experts(built, only={0, *representatives.values()})
    return MetaModel(checkpoint, built=built)
