"""Superblock weights in panels. A panel's group is a superblock, whose small scales take only the bits they need."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from snugfit.config.constants import ACTIVATION_GROUP_SIZE, PANEL_ROWS
from snugfit.kernels import _native
from snugfit.kernels.cpu.panels import BYTE_ZERO, Extra, PanelWeight, run_bytes
from snugfit.utils.units import ceil_div
from snugfit.weights import SuperblockWeight
from snugfit.weights.packing import pack, unpack

# The bits, group size and whether there are mins, of each form that csrc/loops/superblocks.h multiplies.
_INTEGER_FORMS = {(2, 16, True), (3, 16, False), (4, 32, True), (5, 32, True), (6, 16, False)}
_CODEBOOK_FORMS = {(4, 32, False)}


@dataclass(frozen=True, eq=False)
class SuperblockPanels(PanelWeight):
    """The subscales are the scales of a superblock's groups and then their mins, each less the lowest of all."""

    group_size: int = field(kw_only=True)
    subscale_bits: int = field(kw_only=True)
    lowest_subscale: int = field(kw_only=True)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.unpacked().dequantize(dtype)

    def unpacked(self) -> SuperblockWeight:
        qparams = self._by_row(self.panels[..., : self._qparam_bytes].view(torch.float16))
        subscales = self._stored_subscales().to(torch.int16).add_(self.lowest_subscale).to(torch.int8)
        mins = None
        super_mins = None
        if self.extra == Extra.MINS:
            subscales, mins = subscales.chunk(2, -1)
            mins = mins.flatten(1)
            super_mins = qparams[..., 1].contiguous()
        codebook = None if self.table is None else self.table.float() - BYTE_ZERO
        words = pack(self._row_codes(), self.bits)
        super_scales = qparams[..., 0].contiguous()
        return SuperblockWeight(
            words, subscales.flatten(1), super_scales, self.bits, self.columns, mins, super_mins, codebook
        )

    @property
    def _subscales(self) -> _native.Subscales:
        per_run = ACTIVATION_GROUP_SIZE // self.group_size
        return _native.Subscales(per_run, self.subscale_bits, self.lowest_subscale, self._subscale_words)

    @property
    def _subscale_words(self) -> int:
        return ceil_div(self._subscale_count * self.subscale_bits, 32)

    @property
    def _subscale_count(self) -> int:
        """Of one row in one superblock."""
        groups = self.columns // self.panels.shape[1] // self.group_size
        return 2 * groups if self.extra == Extra.MINS else groups

    def _stored_subscales(self) -> Tensor:
        """uint8 [rows, superblocks, subscales]."""
        if not self.subscale_bits:
            return self.panels.new_zeros(self.shape[0], self.panels.shape[1], self._subscale_count)
        words = self._by_row(self.panels[..., self._qparam_bytes : self._header_bytes].view(torch.int32))
        return unpack(words, self.subscale_bits, self._subscale_count)


def pack_superblocks(weight: SuperblockWeight, cpu: _native.Cpu) -> SuperblockPanels | SuperblockWeight:
    """Returns the weight unchanged if the kernels do not have its form."""
    if not _has_kernel(weight):
        return weight
    rows, superblocks = weight.super_scales.shape
    scales = [tensor for tensor in (weight.scales, weight.mins) if tensor is not None]
    subscales = torch.cat([tensor.unflatten(1, (superblocks, -1)) for tensor in scales], -1)
    lowest, highest = map(int, subscales.aminmax())
    subscale_bits = (highest - lowest).bit_length()
    if subscale_bits:
        subscale_words = pack(subscales.sub_(lowest).view(torch.uint8), subscale_bits)  # a difference may wrap around
    else:  # all are alike, as in Q4_1
        subscale_words = weight.words.new_empty(rows, superblocks, 0)
    supers = [tensor for tensor in (weight.super_scales, weight.super_mins) if tensor is not None]
    qparams = torch.stack(supers, -1).half()

    header_bytes = PANEL_ROWS * (qparams[0, 0].nbytes + subscale_words[0, 0].nbytes)
    group_bytes = header_bytes + weight.superblock_size // ACTIVATION_GROUP_SIZE * run_bytes(weight.bits)
    packed = SuperblockPanels(
        panels=weight.words.new_empty(ceil_div(rows, PANEL_ROWS), superblocks, group_bytes, dtype=torch.uint8),
        multipliers=weight.words.new_ones(rows, dtype=torch.float32),
        bits=weight.bits,
        columns=weight.columns,
        extra=Extra.NONE if weight.mins is None else Extra.MINS,
        table=None if weight.codebook is None else (weight.codebook + BYTE_ZERO).to(torch.uint8),
        group_size=weight.group_size,
        subscale_bits=subscale_bits,
        lowest_subscale=lowest,
    )
    words = weight.words.contiguous()
    packed.matrix(bias=None).fill(cpu, words.data_ptr(), words[0].nbytes, qparams.data_ptr(), subscale_words.data_ptr())
    return packed


def _has_kernel(weight: SuperblockWeight) -> bool:
    if weight.superblock_size % ACTIVATION_GROUP_SIZE:
        return False
    form = (weight.bits, weight.group_size, weight.mins is not None)
    if weight.codebook is None:
        return form in _INTEGER_FORMS
    is_int8 = torch.equal(weight.codebook, weight.codebook.round().clamp(-BYTE_ZERO, BYTE_ZERO - 1))
    return is_int8 and form in _CODEBOOK_FORMS
