"""One group's scale, chosen by rounding the whole group under every candidate."""

import torch
from torch import Tensor

from snugfit.quant.grid import Grid

_STRIP = 8  # columns between matrix products; inside a strip, errors pass one column at a time
# Candidates times rows times columns in one pass: cache-sized on a CPU, large enough to hide launches on a GPU.
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**21, 2**27
_LEAST_ROWS = 256


def round_group(
    target: Tensor, carried: Tensor, feedback: Tensor, importance: Tensor, grid: Grid
) -> tuple[Tensor, Tensor]:
    """Levels [columns, rows] and scales [rows].

    Column j is rounded from target[j] + carried[j] + the sum over l < j of feedback[l, j] times column l's error.
    """
    shifted = target + torch.linalg.solve_triangular(feedback.T, carried, upper=False, unitriangular=True)
    candidates = grid.candidate_scales(shifted.amin(0), shifted.amax(0))
    aims = torch.addmm(carried, feedback.T, target)
    elements = _CPU_ELEMENTS if target.is_cpu else _GPU_ELEMENTS
    rows = max(_LEAST_ROWS, elements // (len(candidates) * len(target)))
    parts = [
        _best_candidate(some_aims, some_candidates, feedback.T.contiguous(), importance, grid)
        for some_aims, some_candidates in zip(aims.split(rows, 1), candidates.split(rows, 1), strict=True)
    ]
    return torch.cat([levels for levels, _ in parts], 1), torch.cat([scales for _, scales in parts])


def _best_candidate(
    aims: Tensor, candidates: Tensor, lower: Tensor, importance: Tensor, grid: Grid
) -> tuple[Tensor, Tensor]:
    exact = (aims[:, None] / candidates).flatten(1)  # in steps of the grid: [columns, candidates * rows]
    levels = torch.empty_like(exact)
    low, high = grid.levels
    for start in range(0, len(exact), _STRIP):
        end = min(start + _STRIP, len(exact))
        exact[start:end].addmm_(lower[start:end, :start], levels[:start], alpha=-1)
        for column in range(start, end):
            value = exact[column].addmv_(levels[start:column].T, lower[column, start:column], alpha=-1)
            torch.round(value, out=levels[column]).clamp_(low, high)
    losses = (importance @ exact.sub_(levels).square_()).view_as(candidates) * candidates.square()
    best = losses.min(0).indices
    chosen = levels.view(-1, *candidates.shape).gather(1, best.expand(len(levels), 1, -1))
    return chosen[:, 0], candidates.gather(0, best[None])[0]
