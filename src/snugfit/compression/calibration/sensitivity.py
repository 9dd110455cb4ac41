"""Measures how much rounding each layer would hurt the model's predictions, for mixed precision."""

from typing import Any

from torch import Tensor

from snugfit.compression.calibration.backward import backward_pass
from snugfit.compression.calibration.spill import Scratch
from snugfit.model.layerwise import LayerwiseRunner
from snugfit.utils.progress import ProgressCallback

# By layer and group size. At any one bit width, it is proportional to the KL divergence that rounding adds.
Sensitivity = dict[str, dict[int, float]]

SENSITIVITY_TOKENS = 4096  # for each rank
_MAX_SOLVED_COLUMN = 2  # times the median column


class _Fisher:
    """The Fisher information of a layer's weights, approximated as a factor for each row times one for each column."""

    def __init__(self) -> None:
        self.row_sums: Any = 0.0  # [rows], once a token has been observed
        self.column_sums: Any = 0.0  # [columns]

    def observe(self, x: Tensor, gradient: Tensor) -> None:
        x_squared = x.square()  # [tokens, columns]
        gradient_squared = gradient.square()  # [tokens, rows]
        self.row_sums = self.row_sums + x_squared.sum(1) @ gradient_squared
        self.column_sums = self.column_sums + gradient_squared.sum(1) @ x_squared

    def cost(self, weight: Tensor, group_size: int, is_solved: bool) -> float:
        """The sensitivity at this group size, taking a group's rounding error as proportional to its largest weight."""
        if not isinstance(self.row_sums, Tensor) or not self.row_sums.any():  # an expert that got no token
            return 0.0
        squared_peaks = weight.abs().unflatten(1, (-1, group_size)).amax(-1).square()  # [rows, groups]
        row_fractions = self.row_sums / self.row_sums.sum()
        column_sums = self.column_sums
        if is_solved:  # the strongest columns are rounded first, and the others make up for nearly all their error
            column_sums = column_sums.clamp(max=_MAX_SOLVED_COLUMN * column_sums[column_sums > 0].median())
        group_sums = column_sums.view(-1, group_size).sum(1)
        return float(row_fractions @ squared_peaks @ group_sums)


def measure_sensitivity(
    layerwise: LayerwiseRunner,
    sizes: dict[str, set[int]],
    are_solved: bool,
    scratch: Scratch,
    seed: int,
    update: ProgressCallback,
) -> Sensitivity:
    """Measures each layer that `sizes` names, at each of the group sizes that it lists for that layer.

    `are_solved` says whether the solver will round these very weights, with error propagation.
    """
    meta_model = layerwise.meta_model
    sensitivity: Sensitivity = {}
    for backward in backward_pass(layerwise, scratch, seed, update):
        prefix = f"{meta_model.block_names[backward.block_index]}."
        fishers = {name: _Fisher() for name, _ in meta_model.linears(backward.block_index) if sizes.get(prefix + name)}
        backward.run({name: fisher.observe for name, fisher in fishers.items()})
        for name, fisher in fishers.items():
            layer: Any = backward.block.get_submodule(name)
            weight = layer.weight
            sensitivity[prefix + name] = {size: fisher.cost(weight, size, are_solved) for size in sizes[prefix + name]}
    return sensitivity
