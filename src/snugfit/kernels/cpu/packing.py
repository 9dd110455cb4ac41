"""Converts each kind of quantized weight to the panels that the native kernels read."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from snugfit.config.constants import ACTIVATION_GROUP_SIZE, FP8_GROUP_SIZE, PANEL_ROWS, chunk_elements
from snugfit.kernels import _native
from snugfit.kernels.cpu.panels import BYTE_ZERO, Extra, PanelWeight, run_bytes
from snugfit.kernels.cpu.superblocks import pack_superblocks
from snugfit.utils.units import ceil_div
from snugfit.weights import CodebookWeight, Float8Weight, IntegerWeight, SuperblockWeight, Weight

_HALF_RUN = ACTIVATION_GROUP_SIZE // 2  # the smallest group, which only the kernel for codebooks takes
_INT8_MAX = 127
_FLOAT16_MAX_EXPONENT = 15
_FLOAT32_MIN_EXPONENT = -126


def pack_panels(weight: Weight, cpu: _native.Cpu) -> Weight:
    """Returns the weight in panels, or unchanged if it is not quantized or its groups do not suit the kernels."""
    if isinstance(weight, Float8Weight):
        return _pack_float8(weight, cpu)
    if isinstance(weight, SuperblockWeight):
        return pack_superblocks(weight, cpu)
    if isinstance(weight, IntegerWeight):
        is_per_channel = weight.scales.shape[1] == 1
        if weight.group_of is not None or weight.group_size % ACTIVATION_GROUP_SIZE == 0 or is_per_channel:
            return _pack_integers(weight, cpu)
        if weight.bits == 4 and weight.zeros is None and weight.group_size % _HALF_RUN == 0:
            int4_levels = torch.arange(-8.0, 8, device="cpu")
            weight = CodebookWeight(weight.words, weight.scales, int4_levels, weight.columns)
    if isinstance(weight, CodebookWeight):
        group_size = weight.columns // weight.scales.shape[1]
        if group_size % _HALF_RUN == 0:
            return _pack_codebook(weight, group_size, cpu)
    return weight


def _pack_integers(weight: IntegerWeight, cpu: _native.Cpu) -> PanelWeight:
    scales, multipliers = _split_scales(weight.scales)
    qparams = [scales]
    extra = Extra.NONE
    if weight.zeros is not None:
        middle_code = 2 ** (weight.bits - 1)
        qparams.append(middle_code - weight.zeros.float())
        extra = Extra.ZEROS
    order = None
    if weight.group_of is not None:
        order = _column_order(weight.group_of, groups=scales.shape[1])
    return _fill_panels(
        cpu, weight.words, torch.stack(qparams, -1), multipliers, weight.bits, weight.columns, extra, order=order
    )


def _pack_codebook(weight: CodebookWeight, group_size: int, cpu: _native.Cpu) -> PanelWeight:
    table, table_scale = _int8_table(weight.codebook)
    scales, multipliers = _split_scales(weight.scales)
    multipliers = multipliers * table_scale / weight.divisor
    extra = Extra.NONE
    if group_size % ACTIVATION_GROUP_SIZE:
        # Each run becomes a group, with a scale for each of its halves.
        scales = scales.repeat_interleave(group_size // _HALF_RUN, 1)
        scales = pad(scales, (0, scales.shape[1] % 2)).unflatten(1, (-1, 2))
        extra = Extra.HALVES
    return _fill_panels(
        cpu, weight.words, scales, multipliers, bits=4, columns=weight.columns, extra=extra, table=table
    )


def _int8_table(codebook: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds a codebook to int8 under the scale that suits it best, and returns both. FP4 is then exact."""
    candidate_scales = codebook.abs().max() / torch.arange(1, _INT8_MAX + 1, device="cpu")[:, None]
    levels = (codebook / candidate_scales).round()
    errors = (levels * candidate_scales - codebook).norm(dim=1)
    best = errors.argmin()  # of exact tables the first, since small values multiply faster
    table = (levels[best] + BYTE_ZERO).to(torch.uint8)
    return table, candidate_scales[best]


def _pack_float8(weight: Float8Weight, cpu: _native.Cpu) -> PanelWeight:
    """CPUs have no FP8 products. Rounding to int8 in small groups adds a twentieth to the squared error of FP8."""
    first, *others = map(_round_to_int8, weight.row_chunks(chunk_elements(on_gpu=False)))
    return _pack_integers(first.joined(others), cpu)


def _round_to_int8(weight: Weight) -> IntegerWeight:
    columns = weight.shape[1]
    padding = -columns % FP8_GROUP_SIZE
    groups = pad(weight.dequantize(), (0, padding)).unflatten(1, (-1, FP8_GROUP_SIZE))
    scales = (groups.abs().amax(-1) / _INT8_MAX).clamp_(min=2.0**-100).bfloat16()
    levels = groups.div_(scales[..., None]).round_().clamp_(-_INT8_MAX, _INT8_MAX)
    codes = levels.add_(BYTE_ZERO).to(torch.uint8).flatten(1)
    return IntegerWeight(codes.view(torch.int32), scales, bits=8, columns=columns)


def _split_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns scales in float16's range, and each row's multiplier: a power of two, so that bfloat16 stays exact."""
    scales = scales.float()
    exponents = scales.abs().amax(1).frexp().exponent - _FLOAT16_MAX_EXPONENT
    multipliers = torch.exp2(exponents.clamp(min=_FLOAT32_MIN_EXPONENT).float())
    return scales / multipliers[:, None], multipliers


def _column_order(group_of: Tensor, groups: int) -> Tensor:
    """Lists the columns group by group. Each group is padded to the longest, with the index after the last column."""
    group_sizes = group_of.bincount(minlength=groups)
    width = ceil_div(int(group_sizes.max()), ACTIVATION_GROUP_SIZE) * ACTIVATION_GROUP_SIZE
    order = group_of.new_full((groups, width), len(group_of), dtype=torch.int32)
    is_column = torch.arange(width, device="cpu") < group_sizes[:, None]
    order[is_column] = group_of.argsort(stable=True).int()
    return order.flatten()


def _fill_panels(
    cpu: _native.Cpu,
    words: Tensor,
    qparams: Tensor,
    multipliers: Tensor,
    bits: int,
    columns: int,
    extra: Extra,
    table: Tensor | None = None,
    order: Tensor | None = None,
) -> PanelWeight:
    """`qparams` holds the scales as [rows, groups], or the scales and the extras as [rows, groups, 2]."""
    rows, groups = qparams.shape[:2]
    words = words.contiguous()
    qparams = qparams.half().contiguous()
    ordered_columns = columns if order is None else len(order)
    runs_per_group = ceil_div(ordered_columns, ACTIVATION_GROUP_SIZE * groups)
    group_bytes = PANEL_ROWS * qparams[0, 0].nbytes + runs_per_group * run_bytes(bits)
    panels = words.new_empty(ceil_div(rows, PANEL_ROWS), groups, group_bytes, dtype=torch.uint8)
    weight = PanelWeight(panels, multipliers, bits, columns, extra, table, order)
    weight.matrix(bias=None).fill(cpu, codes=words.data_ptr(), row_bytes=words[0].nbytes, qparams=qparams.data_ptr())
    return weight
