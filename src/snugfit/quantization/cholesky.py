"""A Cholesky factorization in place, because the Hessian of a 70B model's widest layer takes 3 GB."""

import torch
from torch import Tensor

from snugfit.kernels.exact import exact_linear

_BLOCK_SIZE = 256  # rows or columns that are handled at a time


def blocks_of(size: int) -> list[slice]:
    return [slice(start, min(start + _BLOCK_SIZE, size)) for start in range(0, size, _BLOCK_SIZE)]


def mirror_upper_triangle(matrix: Tensor) -> None:
    for block in blocks_of(len(matrix)):
        corner = matrix[block, block]
        matrix[block, block] = corner.triu() + corner.triu(1).T
        matrix[block.stop :, block] = matrix[block, block.stop :].clone().T


def cholesky_in_place(matrix: Tensor, diagonal: Tensor) -> bool:
    """Writes U into the upper triangle, where U U^T is `matrix` with this diagonal. Returns whether that worked.

    The values are read from below the diagonal, and stay there.
    """
    for block in reversed(blocks_of(len(matrix))):
        start = block.start
        end = block.stop

        # The panel [end, block] is these columns down to the diagonal, less what U's later columns account for.
        below_diagonal = matrix[block, block].tril(-1)
        diagonal_block = below_diagonal + below_diagonal.T + diagonal[block].diag()
        above_block = matrix[block, :start].T  # by symmetry, from the lower triangle
        panel = torch.cat([above_block, diagonal_block])
        later_columns = matrix[:end, end:]
        panel.addmm_(later_columns, later_columns[block].T, alpha=-1)

        # torch gives L L^T. Reversing the rows and columns before and after turns that into U U^T.
        lower, failed = torch.linalg.cholesky_ex(panel[block].flip(0, 1))
        if failed:
            return False
        upper = lower.flip(0, 1)
        matrix[:start, block] = torch.linalg.solve_triangular(upper.T, panel[:start], upper=False, left=False)
        matrix[block, block] = upper + below_diagonal
    return True


def cholesky_solve(factor: Tensor, right_side: Tensor) -> Tensor:
    """Returns `right_side` [rows, size] times the inverse of U U^T, where U is the upper triangle of `factor`."""
    solution = right_side.T.clone(memory_format=torch.contiguous_format)
    blocks = blocks_of(len(factor))
    # By blocks, nearly all the work is in matrix products, which are faster than torch's triangular solves.
    for block in reversed(blocks):
        solution[block] -= exact_linear(factor[block, block.stop :], solution[block.stop :].T)
        solution[block] = torch.linalg.solve_triangular(factor[block, block], solution[block], upper=True)
    for block in blocks:
        solution[block] -= exact_linear(factor[: block.start, block].T, solution[: block.start].T)
        solution[block] = torch.linalg.solve_triangular(factor[block, block].T, solution[block], upper=False)
    return solution.T
