"""For `--effort high`: how the model's KL depends on errors in each layer's outputs, measured once and kept on disk."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from snugfit.architectures.tensors import from_bytes, to_bytes
from snugfit.checkpoint.output import make_empty_dir
from snugfit.compression.calibration.backward import BlockBackward, Observer, backward_pass
from snugfit.compression.calibration.data_parallel import DataParallelGroup
from snugfit.compression.calibration.spill import BatchFiles, Scratch
from snugfit.compression.calibration.tasks import Task
from snugfit.model.layerwise import LayerwiseRunner
from snugfit.quantization.row_feedback import feedback_slices
from snugfit.quantization.statistics import LayerStatistics
from snugfit.utils.progress import ProgressCallback

OUTPUT_HESSIAN_TOKENS = 16384  # for all ranks together
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def hessian_name(layer: str, task: Task) -> str | None:
    """The name of the layer's output Hessian, or None if it is solved without one.

    An expert gets too few tokens for one of its own. Those of a block share the Hessian of their common output.
    """
    if task.scheme is None or (task.scheme.block_rows or 1) > 1:  # rows that share a scale are rounded together
        return None
    if _EXPERT_NUMBER.search(layer) and not layer.endswith(".down_proj"):
        return None
    return _EXPERT_NUMBER.sub("all", layer)


class _GradientProducts:
    """Sums the outer products of a layer's output gradients, for each slice of rows that are rounded together."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.slices = feedback_slices(rows)
        self.statistics = [
            LayerStatistics(part.stop - part.start, target_size=0, device=device) for part in self.slices
        ]

    def observe(self, _: Tensor, gradient: Tensor) -> None:
        # A few tokens have nearly all of the gradient. So each counts by its norm, and not by the square of that.
        norms = gradient.norm(dim=1, keepdim=True).clamp_(min=1e-30)
        gradient = gradient / norms.sqrt_()
        for rows, statistics in zip(self.slices, self.statistics, strict=True):
            statistics.add(gradient[:, rows])


@dataclass(frozen=True)
class OutputHessians:
    """Every rank keeps all of them."""

    folder: Path
    tasks: dict[str, Task]
    ranks: DataParallelGroup

    def measure(self, layerwise: LayerwiseRunner, scratch: Scratch, seed: int, update: ProgressCallback) -> None:
        make_empty_dir(self.folder)
        for backward in backward_pass(layerwise, scratch, seed, update):
            self._measure_block(layerwise, backward)

    def file_sizes(self) -> dict[str, int]:
        """By which a run that resumes tells that none is missing or cut short."""
        return {path.name: path.stat().st_size for path in self.folder.glob("*")}

    def read(self, layer: str, rows: slice) -> Tensor:
        """The Hessian [rows, rows] of one of the layer's `feedback_slices`."""
        name = hessian_name(layer, self.tasks[layer])
        stored = from_bytes(BatchFiles(self.folder, f"{name}-")[rows.start])
        correlation = stored["correlation"].to(self.ranks.device)
        sizes = stored["sizes"].to(self.ranks.device)
        return correlation.float() * sizes * sizes[:, None]

    def _measure_block(self, layerwise: LayerwiseRunner, backward: BlockBackward) -> None:
        prefix = f"{layerwise.meta_model.block_names[backward.block_index]}."
        products: dict[str, _GradientProducts] = {}
        observers: dict[str, Observer] = {}
        for layer, entry in layerwise.meta_model.linears(backward.block_index):
            task = self.tasks.get(prefix + layer)
            name = hessian_name(prefix + layer, task) if task else None
            if name is None:
                continue
            if name not in products:
                products[name] = _GradientProducts(entry.shape[0], self.ranks.device)
            observers[layer] = products[name].observe
        backward.run(observers)

        for name, product in products.items():
            for rows, statistics in zip(product.slices, product.statistics, strict=True):
                hessian = statistics.hessian()
                self.ranks.all_reduce(hessian)
                BatchFiles(self.folder, f"{name}-")[rows.start] = _encoded(hessian)


def _encoded(hessian: Tensor) -> bytes:
    """Correlations are precise enough in float16, which halves the disk."""
    sizes = hessian.diagonal().sqrt()
    correlation = hessian.div_(sizes).div_(sizes[:, None]).nan_to_num_(0.0).half()  # a row may have had no gradient
    return to_bytes({"correlation": correlation, "sizes": sizes})
