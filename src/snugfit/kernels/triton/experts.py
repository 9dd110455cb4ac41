"""All experts of a block in a few launches, with no wait for the host."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.kernels.triton.matmul import one_token, product, store_product, tiling
from snugfit.kernels.triton.operands import Operand


@triton.jit
def each_choice(
    x, out, chosen, experts, offsets, factors, words, scales, zeros, lookup,
    FORM: tl.constexpr, SHARING: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    choice = tl.program_id(1)
    expert = tl.load(chosen + choice)
    if (expert >= 0) & (expert < experts):
        own = offsets + 4 * expert
        one_token(x + choice // SHARING * FORM.columns, out + choice * FORM.rows,
                  words + tl.multiple_of(tl.load(own), 4), scales + tl.load(own + 1),
                  None if zeros is None else zeros + tl.load(own + 2),
                  None if lookup is None else lookup + tl.load(own + 3),
                  tl.load(factors + expert), FORM, BN, BK)  # fmt: skip


@triton.jit
def each_expert(
    x, out, order, starts, offsets, factors, words, scales, zeros, lookup,
    FORM: tl.constexpr, SHARING: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    expert, n = tl.program_id(1), tl.program_id(0) * BN + tl.arange(0, BN)
    first, end, own = tl.load(starts + expert), tl.load(starts + expert + 1), offsets + 4 * expert
    while first < end:
        m = first + tl.arange(0, BM)
        choices = tl.load(order + m, m < end, 0)
        sums = product(x + choices // SHARING * FORM.columns,
                       words + tl.multiple_of(tl.load(own), 4), scales + tl.load(own + 1),
                       None if zeros is None else zeros + tl.load(own + 2),
                       None if lookup is None else lookup + tl.load(own + 3),
                       n, 0, FORM, FORM.columns, BK)  # fmt: skip
        store_product(out, choices, m < end, n, sums * tl.load(factors + expert), FORM)
        first += BM


class Routing:
    """Choices are numbered token * top k + rank. Experts are numbered from the first that is held."""

    def __init__(self, chosen: Tensor, experts: int, may_go_singly: bool) -> None:
        self.chosen, self.by_expert = chosen.flatten(), None
        self.tokens = self.tokens_an_expert(chosen, experts, may_go_singly)
        if self.tokens > 1:
            ranked, order = self.chosen.sort()
            self.by_expert = order, torch.searchsorted(ranked, torch.arange(experts + 1, device=chosen.device))

    @staticmethod
    def tokens_an_expert(chosen: Tensor, experts: int, may_go_singly: bool) -> int:
        """1 where so few experts are chosen twice that each choice may read its own."""
        is_sparse = chosen.shape[0] == 1 or 2 * chosen.numel() <= experts
        return 1 if is_sparse and may_go_singly else max(2, chosen.numel() // experts)


@dataclass(frozen=True)
class Stack:
    """One layer of each expert. They stay where they lie, and are reached by their distance from the first."""

    operands: list[Operand]
    offsets: Tensor  # [experts, 4], in elements
    factors: Tensor

    @classmethod
    def of(cls, operands: list[Operand]) -> "Stack | None":
        first = operands[0]
        if len({(own.form, *(None if t is None else t.dtype for t in own[:4])) for own in operands}) > 1:
            return None
        offsets = [list(map(_distance, first[:4], own[:4])) for own in operands]
        if any(own[0] % 4 for own in offsets):  # the kernels load 16 bytes at a time
            return None
        device = first.codes.device
        factors = torch.tensor([own.factor for own in operands], dtype=torch.float32, device=device)
        return cls(operands, torch.tensor(offsets, device=device), factors)

    def multiply(self, x: Tensor, routing: Routing) -> Tensor:
        """A row for each choice. `x` has one for each token, or for each choice."""
        first, choices = self.operands[0], len(routing.chosen)
        x, out, sizes = x.contiguous(), x.new_zeros(choices, first.form.rows), tiling(first.form, routing.tokens)
        across = triton.cdiv(first.form.rows, sizes["BN"])
        weights = self.offsets, self.factors, *first[:4], first.form, choices // len(x)
        with torch.cuda.device_of(x):
            if routing.by_expert:
                each_expert[across, len(self.operands)](x, out, *routing.by_expert, *weights, **sizes)
            else:
                each_choice[across, choices](x, out, routing.chosen, len(self.operands), *weights, **sizes)
        return out


def _distance(base: Tensor | None, tensor: Tensor | None) -> int:
    return 0 if base is None or tensor is None else (tensor.data_ptr() - base.data_ptr()) // base.itemsize
