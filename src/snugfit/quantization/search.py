"""Chooses a group's scale by running GPTQ on the whole group under every candidate, and keeping the lowest loss."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.kernels import _native
from snugfit.kernels.cpu.kernels import native_cpu
from snugfit.quantization.grid import QuantParams
from snugfit.quantization.levels import Levels

_STRIP_SIZE = 8  # columns between matrix products; inside a strip, errors are propagated one column at a time
_MAX_ELEMENTS = 2**27  # candidates * rows * columns in one pass, which is enough to hide a GPU's kernel launches


@dataclass(frozen=True)
class Search:
    """One block of columns to round. Each row chooses its own scale.

    Column j is rounded from propagated[j] - sum over l < j of cholesky[j, l] * quantized[l].
    """

    propagated: Tensor  # [columns, rows]
    cholesky: Tensor  # [columns, columns]: this block of the unit Cholesky factor, transposed
    importance: Tensor  # [columns]: the weight of each column's squared error in the loss
    levels: Levels
    mask: Tensor | None = None  # [columns, rows]: 0 where a weight is pruned, and 1 elsewhere

    def best(self, candidates: QuantParams) -> tuple[Tensor, QuantParams]:
        """From `candidates` [candidates, rows], returns the levels [columns, rows] and their parameters [rows]."""
        if self.propagated.is_cpu:
            levels, best_index = self.native(candidates)
        else:
            levels, best_index = self.in_torch(candidates)
        scales = candidates.scales.gather(0, best_index[None])[0]
        if candidates.zero_points is None:
            return levels, QuantParams(scales)
        return levels, QuantParams(scales, candidates.zero_points.gather(0, best_index[None])[0])

    def in_torch(self, candidates: QuantParams) -> tuple[Tensor, Tensor]:
        """Returns the levels [columns, rows], and the index of each row's best candidate."""
        columns, rows = self.propagated.shape
        rows_per_pass = max(1, _MAX_ELEMENTS // (len(candidates.scales) * columns))
        levels = []
        best_indices = []
        for start in range(0, rows, rows_per_pass):
            pass_levels, best_index = self._search_rows(slice(start, start + rows_per_pass), candidates)
            levels.append(pass_levels)
            best_indices.append(best_index)
        return torch.cat(levels, 1), torch.cat(best_indices)

    def _search_rows(self, rows: slice, candidates: QuantParams) -> tuple[Tensor, Tensor]:
        scales = candidates.scales[:, rows]  # [candidates, rows]
        zero_points = None if candidates.zero_points is None else candidates.zero_points[:, rows].flatten()

        # All candidates are tried at once, each in units of its own scale: [columns, candidates * rows].
        unrounded = (self.propagated[:, None, rows] / scales).flatten(1)
        levels = torch.empty_like(unrounded)
        columns = len(unrounded)
        for start in range(0, columns, _STRIP_SIZE):
            end = min(start + _STRIP_SIZE, columns)
            unrounded[start:end].addmm_(self.cholesky[start:end, :start], levels[:start], alpha=-1)
            for column in range(start, end):
                unrounded[column].addmv_(levels[start:column].T, self.cholesky[column, start:column], alpha=-1)
                levels[column] = self.levels.nearest(unrounded[column], zero_points)
                if self.mask is not None:
                    levels[column].view(scales.shape).mul_(self.mask[column, rows])

        squared_errors = unrounded.sub_(levels).square_()
        losses = (self.importance @ squared_errors).view(scales.shape) * scales.square()  # [candidates, rows]
        best_index = losses.min(0).indices
        levels = levels.view(columns, *scales.shape)
        return levels.gather(1, best_index.expand(columns, 1, -1))[:, 0], best_index

    def native(self, candidates: QuantParams) -> tuple[Tensor, Tensor]:
        """Does what `in_torch` does in the CPU kernel, which takes rows in multiples of SEARCH_ROWS."""
        columns, rows = self.propagated.shape
        padding = -rows % _native.SEARCH_ROWS
        padded_rows = rows + padding

        def padded(tensor: Tensor | None) -> Tensor | None:
            if tensor is None:
                return None
            return (pad(tensor, (0, padding), value=1.0) if padding else tensor).contiguous()

        levels = self.propagated.new_empty(columns, padded_rows)
        best_index = self.propagated.new_empty(padded_rows)
        # The kernel takes addresses, so this list is what keeps the copies alive.
        operands = [
            padded(self.propagated),
            padded(self.mask),
            self.cholesky.contiguous(),
            self.importance.contiguous(),
            padded(candidates.scales),
            padded(candidates.zero_points),
            levels,
            best_index,
        ]
        addresses = [0 if operand is None else operand.data_ptr() for operand in operands]
        _, cpu = native_cpu()
        grid = (self.levels.low, self.levels.high, self.levels.spacing, self.levels.min_normal)
        codebook = self.levels.codebook_on(levels.device)
        codebook_address = 0 if codebook is None else codebook.data_ptr()
        _native.search(cpu, columns, padded_rows, len(candidates.scales), addresses, grid, codebook_address)
        return levels[:, :rows], best_index[:rows].long()
