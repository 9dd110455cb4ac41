"""2:4 sparsity: in each quad of four adjacent weights, two are zero."""

from itertools import combinations

import torch
from torch import Tensor

QUAD = 4
_BLOCK_SIZE = 128  # columns between large matrix products


def is_pruned(values: Tensor) -> bool:
    """Whether `values` is 2:4 sparse. A matrix of zeros does not count, because it is broken."""
    if values.shape[1] % QUAD:
        return False
    nonzeros_per_quad = (values.unflatten(1, (-1, QUAD)) != 0).sum(-1)
    return int(nonzeros_per_quad.max()) == 2


def prune_by_magnitude(values: Tensor) -> Tensor:
    quads = values.unflatten(1, (-1, QUAD))
    smallest = quads.abs().topk(2, largest=False).indices
    return quads.scatter(-1, smallest, 0).flatten(1)


def prune_with_error_propagation(target: Tensor, unit_cholesky: Tensor, importance: Tensor) -> Tensor:
    """Prunes `target` [columns, rows] quad by quad, and overwrites it. Later columns make up for what is pruned."""
    masks = target.new_tensor([[index in kept for index in range(QUAD)] for kept in combinations(range(QUAD), 2)])
    pruned = torch.empty_like(target)
    errors = target  # to save memory, a column is replaced by its error once it is pruned
    for start in range(0, len(target), _BLOCK_SIZE):
        end = min(start + _BLOCK_SIZE, len(target))
        from_earlier_blocks = unit_cholesky[:start, start:end].T @ errors[:start]  # [block, rows]
        for column in range(start, end, QUAD):
            quad = slice(column, column + QUAD)
            offset = column - start
            earlier_errors = torch.addmm(
                from_earlier_blocks[offset : offset + QUAD], unit_cholesky[start:column, quad].T, errors[start:column]
            )
            pruned[quad] = _prune_quad(target[quad], earlier_errors, unit_cholesky[quad, quad], importance[quad], masks)
            errors[quad] -= pruned[quad]
    return pruned


def _prune_quad(
    target: Tensor, earlier_errors: Tensor, unit_cholesky: Tensor, importance: Tensor, masks: Tensor
) -> Tensor:
    """Tries all six `masks` [6, 4] on `target` [4, rows]. Returns each row's weights under its best mask."""
    updated = (target + earlier_errors).repeat(len(masks), 1, 1)  # [masks, 4, rows]
    for column in range(QUAD - 1):
        errors = target[column] - updated[:, column] * masks[:, column, None]  # [masks, rows]
        updated[:, column + 1 :] += unit_cholesky[column, column + 1 :, None] * errors[:, None]
    pruned_importance = (1 - masks) * importance
    losses = (updated.square() * pruned_importance[..., None]).sum(1)  # [masks, rows]
    best_mask = losses.min(0).indices
    return (updated * masks[..., None]).gather(0, best_mask.expand(1, QUAD, -1))[0]
