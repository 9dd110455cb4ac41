"""From each kind of weight to panels."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.config.constants import ACTIVATION_GROUP_SIZE, FP8_GROUP_SIZE, PANEL_ROWS, chunk_elements
from snugfit.kernels import _native
from snugfit.kernels.cpu.panels import Extra, PanelWeight
from snugfit.utils.units import ceil_div
from snugfit.weights import CodebookWeight, Float8Weight, IntegerWeight, Weight


def in_panels(weight: Weight, cpu: _native.Cpu) -> Weight:
    """Or as it is, if it is not quantized or its groups do not suit the kernels."""
    if isinstance(weight, Float8Weight):
        return _of_float8(weight, cpu)
    if isinstance(weight, IntegerWeight):
        if weight.group_of is not None or weight.group_size % ACTIVATION_GROUP_SIZE == 0 or weight.scales.shape[1] == 1:
            return _of_integers(weight, cpu)
        if weight.bits == 4 and weight.zeros is None and weight.group_size % (ACTIVATION_GROUP_SIZE // 2) == 0:
            return in_panels(
                CodebookWeight(weight.words, weight.scales, torch.arange(-8.0, 8, device="cpu"), weight.columns), cpu
            )
    if (
        isinstance(weight, CodebookWeight)
        and weight.columns // weight.scales.shape[1] % (ACTIVATION_GROUP_SIZE // 2) == 0
    ):
        return _of_codebook(weight, cpu)
    return weight


def _of_integers(weight: IntegerWeight, cpu: _native.Cpu) -> PanelWeight:
    scales, multipliers = _in_float16_range(weight.scales)
    numbers = [scales] if weight.zeros is None else [scales, 2 ** (weight.bits - 1) - weight.zeros.float()]
    order = None if weight.group_of is None else _order(weight.group_of, scales.shape[1])
    extra = Extra.NONE if weight.zeros is None else Extra.ZEROS
    empty = PanelWeight(scales, multipliers, weight.bits, weight.columns, extra, order=order)
    return _filled(empty, weight.words, torch.stack(numbers, -1), cpu)


def _of_codebook(weight: CodebookWeight, cpu: _native.Cpu) -> PanelWeight:
    """The codebook is rounded to int8 under the step that suits it best. FP4 is then exact."""
    steps = weight.codebook.abs().max() / torch.arange(64, 128, device="cpu")[:, None]
    levels = (weight.codebook / steps).round()
    best = (levels * steps - weight.codebook).norm(dim=1).argmin()
    scales, multipliers = _in_float16_range(weight.scales)
    size = weight.columns // scales.shape[1]
    if size % ACTIVATION_GROUP_SIZE:
        scales = scales.repeat_interleave(size // (ACTIVATION_GROUP_SIZE // 2), 1)
        scales = pad(scales, (0, scales.shape[1] % 2)).unflatten(1, (-1, 2))
    extra, table = Extra.HALVES if size % ACTIVATION_GROUP_SIZE else Extra.NONE, (levels[best] + 128).to(torch.uint8)
    empty = PanelWeight(scales, multipliers * steps[best] / weight.divisor, 4, weight.columns, extra, table)
    return _filled(empty, weight.words, scales, cpu)


def _of_float8(weight: Float8Weight, cpu: _native.Cpu) -> PanelWeight:
    """CPUs have no FP8 products. int8 in small groups adds a twentieth to FP8's own squared error."""

    def rounded(chunk: Weight) -> IntegerWeight:
        groups = pad(chunk.dequantize(), (0, -chunk.shape[1] % FP8_GROUP_SIZE)).unflatten(1, (-1, FP8_GROUP_SIZE))
        scales = (groups.abs().amax(-1) / 127).clamp_(min=2.0**-100).bfloat16()
        codes = groups.div_(scales[..., None]).round_().clamp_(-127, 127).add_(128).to(torch.uint8).flatten(1)
        return IntegerWeight(codes.view(torch.int32), scales, 8, chunk.shape[1])

    first, *others = map(rounded, weight.row_chunks(chunk_elements(False)))
    return _of_integers(first.joined(others), cpu)


def _in_float16_range(scales: Tensor) -> tuple[Tensor, Tensor]:
    """With a power of two for each row, so that bfloat16's scales stay exact."""
    scales = scales.float()
    multipliers = torch.exp2((scales.abs().amax(1).frexp().exponent - 15).clamp(min=-126).float())
    return scales / multipliers[:, None], multipliers


def _order(group_of: Tensor, groups: int) -> Tensor:
    """The columns of each group side by side, each group padded to the longest."""
    sizes = group_of.bincount(minlength=groups)
    width = ceil_div(int(sizes.max()), ACTIVATION_GROUP_SIZE) * ACTIVATION_GROUP_SIZE
    order = group_of.new_full((groups, width), len(group_of), dtype=torch.int32)
    order[torch.arange(width, device="cpu") < sizes[:, None]] = group_of.argsort(stable=True).int()
    return order.flatten()


def _filled(weight: PanelWeight, words: Tensor, numbers: Tensor, cpu: _native.Cpu) -> PanelWeight:
    """`numbers` is [rows, groups], or [rows, groups, 2] with the extras."""
    (rows, groups), words, numbers = numbers.shape[:2], words.contiguous(), numbers.half().contiguous()
    runs = ceil_div(weight.columns if weight.order is None else len(weight.order), ACTIVATION_GROUP_SIZE * groups)
    size = PANEL_ROWS * (numbers[0, 0].nbytes + runs * ACTIVATION_GROUP_SIZE * weight.bits // 8)
    weight = replace(weight, panels=words.new_empty(ceil_div(rows, PANEL_ROWS), groups, size, dtype=torch.uint8))
    weight.matrix(weight.multipliers).fill(cpu, words.data_ptr(), words[0].nbytes, numbers.data_ptr())
    return weight
