"""2:4 sparsity: two of every four adjacent weights are zero."""

from itertools import combinations

import torch
from torch import Tensor

QUAD = 4
_BAND = 128


def is_pruned(values: Tensor) -> bool:
    """A matrix of zeros is not: it is broken."""
    return values.shape[1] % QUAD == 0 and int((values.unflatten(1, (-1, QUAD)) != 0).sum(-1).max()) == 2


def prune_smallest(values: Tensor) -> Tensor:
    quads = values.unflatten(1, (-1, QUAD))
    return quads.scatter(-1, quads.abs().topk(2, largest=False).indices, 0).flatten(1)


def prune_in_order(target: Tensor, feedback: Tensor, importance: Tensor) -> Tensor:
    """`target` is [columns, rows], and is used up. What is pruned is made up for by the columns that follow."""
    masks = target.new_tensor([[place in kept for place in range(QUAD)] for kept in combinations(range(QUAD), 2)])
    pruned, errors = torch.empty_like(target), target  # a column turns into its errors once it is pruned
    for start in range(0, len(target), _BAND):
        carried = feedback[:start, start : start + _BAND].T @ errors[:start]
        for first in range(start, min(start + _BAND, len(target)), QUAD):
            quad = slice(first, first + QUAD)
            inflow = torch.addmm(carried[first - start :][:QUAD], feedback[start:first, quad].T, errors[start:first])
            pruned[quad] = _best_mask(target[quad], inflow, feedback[quad, quad], importance[quad], masks)
            errors[quad] -= pruned[quad]
    return pruned


def _best_mask(target: Tensor, inflow: Tensor, feedback: Tensor, importance: Tensor, masks: Tensor) -> Tensor:
    wanted = (target + inflow).repeat(len(masks), 1, 1)  # [masks, 4, rows]
    for place in range(QUAD - 1):
        errors = target[place] - wanted[:, place] * masks[:, place, None]
        wanted[:, place + 1 :] += feedback[place, place + 1 :, None] * errors[:, None]
    losses = (wanted.square() * ((1 - masks) * importance)[..., None]).sum(1)
    return (wanted * masks[..., None]).gather(0, losses.min(0).indices.expand(1, QUAD, -1))[0]
