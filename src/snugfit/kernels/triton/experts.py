"""Runs all experts of a MoE layer in a few launches, with no wait for the host.

A choice is one of a token's top-k experts, numbered token * top_k + k. Experts are numbered from this rank's first.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.triton.matmul import gemv_kernel, launch_config, store_product, tile_product
from snugfit.kernels.triton.operands import Layout, Operand

_WORDS_PER_LOAD = 4  # the kernels load 16 bytes of codes at a time


@triton.jit
def moe_gemv_kernel(
    x,
    out,
    expert_ids,
    expert_count,
    offsets,
    global_scales,
    codes,
    scales,
    zeros,
    lookup,
    super_scales,
    super_mins,
    LAYOUT: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Each choice reads its expert's weight by itself."""
    choice = tl.program_id(1)
    expert = tl.load(expert_ids + choice)
    if (expert >= 0) & (expert < expert_count):
        expert_offsets = offsets + 6 * expert
        gemv_kernel(
            x=x + choice // CHOICES_PER_ROW * LAYOUT.columns,
            out=out + choice * LAYOUT.rows,
            codes=codes + tl.multiple_of(tl.load(expert_offsets), 4),
            scales=scales + tl.load(expert_offsets + 1),
            zeros=None if zeros is None else zeros + tl.load(expert_offsets + 2),
            lookup=None if lookup is None else lookup + tl.load(expert_offsets + 3),
            super_scales=None if super_scales is None else super_scales + tl.load(expert_offsets + 4),
            super_mins=None if super_mins is None else super_mins + tl.load(expert_offsets + 5),
            global_scale=tl.load(global_scales + expert),
            LAYOUT=LAYOUT,
            BLOCK_N=BLOCK_N,
            BLOCK_K=BLOCK_K,
        )


@triton.jit
def moe_gemm_kernel(
    x,
    out,
    sorted_choices,
    expert_starts,
    offsets,
    global_scales,
    codes,
    scales,
    zeros,
    lookup,
    super_scales,
    super_mins,
    LAYOUT: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Each expert takes its choices BLOCK_M at a time."""
    expert = tl.program_id(1)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.load(expert_starts + expert)
    end = tl.load(expert_starts + expert + 1)
    expert_offsets = offsets + 6 * expert
    while start < end:
        m = start + tl.arange(0, BLOCK_M)
        choices = tl.load(sorted_choices + m, m < end, 0)
        sums = tile_product(
            x_rows=x + choices // CHOICES_PER_ROW * LAYOUT.columns,
            codes=codes + tl.multiple_of(tl.load(expert_offsets), 4),
            scales=scales + tl.load(expert_offsets + 1),
            zeros=None if zeros is None else zeros + tl.load(expert_offsets + 2),
            lookup=None if lookup is None else lookup + tl.load(expert_offsets + 3),
            super_scales=None if super_scales is None else super_scales + tl.load(expert_offsets + 4),
            super_mins=None if super_mins is None else super_mins + tl.load(expert_offsets + 5),
            n=n,
            first_column=0,
            LAYOUT=LAYOUT,
            COLUMNS=LAYOUT.columns,
            BLOCK_K=BLOCK_K,
        )
        store_product(out, choices, m < end, n, sums * tl.load(global_scales + expert), LAYOUT)
        start += BLOCK_M


def tokens_per_expert(topk_ids: Tensor, experts: int, allow_gemv: bool) -> int:
    """The token count to size tiles for. It is 1 where so few experts are chosen twice that sorting would not pay.

    `allow_gemv` says that the kernel for one token takes these weights.
    """
    is_sparse = topk_ids.shape[0] == 1 or 2 * topk_ids.numel() <= experts
    if is_sparse and allow_gemv:
        return 1
    return max(2, topk_ids.numel() // experts)


class Routing:
    """The router's choices, which are also sorted by expert unless each will run by itself."""

    def __init__(self, topk_ids: Tensor, experts: int, allow_gemv: bool) -> None:
        self.expert_ids = topk_ids.flatten()
        self.tokens_per_expert = tokens_per_expert(topk_ids, experts, allow_gemv)
        self.sorted_choices: Tensor | None = None
        self.expert_starts: Tensor | None = None
        if self.tokens_per_expert > 1:
            # Other ranks' experts go last.
            sorted_ids, self.sorted_choices = self.expert_ids.masked_fill(self.expert_ids < 0, experts).sort()
            self.expert_starts = torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=topk_ids.device))


@dataclass(frozen=True)
class Stack:
    """The same layer of every expert. Nothing is copied: the kernels find each weight by its offset from the first."""

    operands: list[Operand]
    offsets: Tensor  # [experts, 6]: of each of an operand's tensors, in elements
    global_scales: Tensor

    @property
    def layout(self) -> Layout:
        return self.operands[0].layout

    @property
    def needs_sorting(self) -> bool:
        """Whether the kernel for one token cannot take these weights."""
        return not self.layout.group_size

    @classmethod
    def of(cls, operands: list[Operand]) -> "Stack | None":
        """Returns None if the weights differ in layout or dtype, or if their codes are not aligned."""
        first = operands[0]
        offsets = []
        for operand in operands:
            if operand.layout != first.layout or _dtypes(operand) != _dtypes(first):
                return None
            if _offset(first.codes, operand.codes) % _WORDS_PER_LOAD:
                return None
            offsets.append([_offset(base, tensor) for base, tensor in zip(first.tensors, operand.tensors, strict=True)])
        device = first.codes.device
        global_scales = torch.tensor([operand.global_scale for operand in operands], dtype=torch.float32, device=device)
        return cls(operands, torch.tensor(offsets, device=device), global_scales)

    def multiply(self, x: Tensor, routing: Routing) -> Tensor:
        """Returns a row for each choice. `x` has a row for each token, or for each choice."""
        first = self.operands[0]
        experts = len(self.operands)
        choices = len(routing.expert_ids)
        x = x.contiguous()
        out = x.new_zeros(choices, first.layout.rows)
        config = launch_config(first.layout, routing.tokens_per_expert)
        n_tiles = triton.cdiv(first.layout.rows, config["BLOCK_N"])
        arguments = {
            "offsets": self.offsets,
            "global_scales": self.global_scales,
            "codes": first.codes,
            "scales": first.scales,
            "zeros": first.zeros,
            "lookup": first.lookup,
            "super_scales": first.super_scales,
            "super_mins": first.super_mins,
            "LAYOUT": first.layout,
            "CHOICES_PER_ROW": choices // len(x),
            **config,
        }
        with torch.cuda.device_of(x):
            if routing.sorted_choices is None:
                moe_gemv_kernel[(n_tiles, choices)](x, out, routing.expert_ids, experts, **arguments)
            else:
                moe_gemm_kernel[(n_tiles, experts)](x, out, routing.sorted_choices, routing.expert_starts, **arguments)
        return out


def _dtypes(operand: Operand) -> list[torch.dtype | None]:
    return [None if tensor is None else tensor.dtype for tensor in operand.tensors]


def _offset(base: Tensor | None, tensor: Tensor | None) -> int:
    if base is None or tensor is None:
        return 0
    return (tensor.data_ptr() - base.data_ptr()) // base.itemsize
