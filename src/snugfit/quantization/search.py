"""One group's scale, chosen by rounding the whole group under every candidate."""

from dataclasses import astuple, dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.kernels import _native
from snugfit.kernels.cpu.kernels import native_cpu
from snugfit.quantization.grid import Scales
from snugfit.quantization.levels import Levels

_STRIP = 8  # columns between matrix products; inside a strip, errors pass one column at a time
_ELEMENTS = 2**27  # candidates times rows times columns in one pass: large enough to hide a GPU's launches


@dataclass(frozen=True)
class Search:
    """Column j is rounded from aims[j], less the sum over l < j of lower[j, l] times what column l became."""

    aims: Tensor  # [columns, rows]
    lower: Tensor
    importance: Tensor  # of each column's squared error
    levels: Levels
    keep: Tensor | None = None  # 0 where a weight is pruned, and 1 elsewhere

    def best(self, candidates: Scales) -> tuple[Tensor, Scales]:
        """Levels [columns, rows], and the scales [rows] that gave them."""
        levels, chosen = self.native(candidates) if self.aims.is_cpu else self.in_torch(candidates)
        steps, zeros = candidates
        return levels, Scales(
            steps.gather(0, chosen[None])[0], None if zeros is None else zeros.gather(0, chosen[None])[0]
        )

    def native(self, candidates: Scales) -> tuple[Tensor, Tensor]:
        columns, rows = self.aims.shape

        def padded(by_row: Tensor | None) -> Tensor | None:
            return None if by_row is None else pad(by_row, (0, -rows % _native.SEARCH_ROWS), value=1.0).contiguous()

        width = rows + -rows % _native.SEARCH_ROWS
        levels, chosen = self.aims.new_empty(columns, width), self.aims.new_empty(width)
        shared = self.lower.contiguous(), self.importance.contiguous()
        tensors = [padded(self.aims), padded(self.keep), *shared, *map(padded, candidates), levels, chosen]
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        _native.search(native_cpu()[1], columns, width, len(candidates.steps), addresses, astuple(self.levels))
        return levels[:, :rows], chosen[:rows].long()

    def in_torch(self, candidates: Scales) -> tuple[Tensor, Tensor]:
        step = max(1, _ELEMENTS // (len(candidates.steps) * len(self.aims)))
        parts = [self._rows(slice(row, row + step), candidates) for row in range(0, self.aims.shape[1], step)]
        return torch.cat([levels for levels, _ in parts], 1), torch.cat([chosen for _, chosen in parts])

    def _rows(self, rows: slice, candidates: Scales) -> tuple[Tensor, Tensor]:
        steps = candidates.steps[:, rows]
        zeros = None if candidates.zeros is None else candidates.zeros[:, rows].flatten()
        exact = (self.aims[:, None, rows] / steps).flatten(1)  # in steps of the grid: [columns, candidates * rows]
        levels = torch.empty_like(exact)
        for start in range(0, len(exact), _STRIP):
            end = min(start + _STRIP, len(exact))
            exact[start:end].addmm_(self.lower[start:end, :start], levels[:start], alpha=-1)
            for column in range(start, end):
                value = exact[column].addmv_(levels[start:column].T, self.lower[column, start:column], alpha=-1)
                levels[column] = self.levels.nearest(value, zeros)
                if self.keep is not None:
                    levels[column].view(steps.shape).mul_(self.keep[column, rows])
        losses = (self.importance @ exact.sub_(levels).square_()).view(steps.shape) * steps.square()
        chosen = losses.min(0).indices
        return levels.view(-1, *steps.shape).gather(1, chosen.expand(len(levels), 1, -1))[:, 0], chosen
