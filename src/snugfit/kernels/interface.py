"""What a set of kernels provides, and the paged cache that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from snugfit.config.constants import PAGE_SIZE
from snugfit.weights import Weight


@dataclass(frozen=True)
class AttentionParams:
    heads: int
    scale: float
    window: int | None = None
    softcap: float | None = None


@dataclass(frozen=True)
class KVCache:
    keys: Tensor  # [heads, pages, dim, PAGE]: transposed, so that one vector holds many tokens' scores
    values: Tensor  # [heads, pages, PAGE, dim rounded up to PAGE]
    scales: tuple[float, float] = (1.0, 1.0)  # of keys and values in FP8

    @classmethod
    def empty(cls, heads: int, pages: int, dim: int, dtype: torch.dtype, device: torch.device) -> "KVCache":
        return cls(
            torch.empty(heads, pages, dim, PAGE_SIZE, dtype=dtype, device=device),
            torch.empty(heads, pages, PAGE_SIZE, dim + -dim % PAGE_SIZE, dtype=dtype, device=device),
        )

    @classmethod
    def for_mla(cls, pages: int, dim: int, rank: int, dtype: torch.dtype, device: torch.device) -> "KVCache":
        """One head, whose values are the start of its keys."""
        keys = torch.empty(1, pages, dim, PAGE_SIZE, dtype=dtype, device=device)
        return cls(keys, keys[:, :, :rank].mT)


@dataclass(frozen=True)
class Span:
    """The positions of one sequence that a step computes, and the pages that hold that sequence."""

    start: int
    end: int
    pages: list[int]


class BatchMetadata:
    """The tokens of one forward pass, sequence after sequence, with no padding."""

    def __init__(self, spans: list[Span], device: torch.device, min_pages: int = 0) -> None:
        self.spans, self.max_seq_len = spans, max(span.end for span in spans)
        self.max_query_len = max(span.end - span.start for span in spans)
        starts, positions, slots = [0], [], []
        for span in spans:
            for position in range(span.start, span.end):
                positions.append(position)
                slots.append(span.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE)
            starts.append(len(positions))
        width = max(len(span.pages) for span in spans)
        table = [span.pages + [0] * (width - len(span.pages)) for span in spans]
        self.query_starts, self.positions, self.slot_mapping, self.page_table = (
            torch.tensor(values, device=device) for values in (starts, positions, slots, table)
        )
        if min_pages > width:
            self.page_table = pad(self.page_table, (0, min_pages - width))

    @property
    def tensors(self) -> list[Tensor]:
        return [self.query_starts, self.positions, self.slot_mapping, self.page_table]


Stages = Sequence[Sequence[nn.Module]]  # linear layers in order of use. Those of a stage read the same input.
RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]  # given the tokens, and the router's choices and weights
Block = Callable[[Tensor, Tensor, Tensor, AttentionParams, KVCache, BatchMetadata], Tensor]  # given tokens, cos and sin


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


class MoE(NamedTuple):
    module: nn.Module  # the router and the experts
    experts: RunExperts | None  # as these kernels run them
    router: Tensor
    top_k: int
    renormalizes: bool


class PlainBlock(NamedTuple):
    """Attention and a SiLU-gated MLP, which each read through an RMS norm and add to the residual stream."""

    attention_norm: Norm
    query_norm: Norm | None
    key_norm: Norm | None
    mlp_norm: Norm
    attention: Stages
    mlp: Stages | MoE
    residual: float  # multiplies what is added


class Kernels(ABC):
    name: str
    cache_dtype: torch.dtype
    can_fuse = False  # blocks and experts

    @property
    def can_replay(self) -> bool:
        """Whether a step's work depends on its tensors alone, as a CUDA graph needs."""
        return False

    @abstractmethod
    def pack(self, weight: Weight) -> Weight:
        """In the form that these kernels compute from."""

    @abstractmethod
    def linear(self, weight: Weight, bias: Tensor | None) -> nn.Module:
        """It keeps the packed weight as `stored`, and copies nothing that was packed already."""

    @abstractmethod
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionParams, cache: KVCache, step: BatchMetadata
    ) -> Tensor:
        """Stores the keys and values, then attends. Inputs and result are [tokens, heads, dim]."""

    def experts(self, experts: Sequence[Stages], one_by_one: RunExperts) -> RunExperts | None:
        """A faster way to run SiLU-gated experts, if there is one. Those of other ranks have no stages."""
        return None

    def block(self, plain: PlainBlock) -> Block | None:
        """The block fused, if these kernels can do that. It may change the tokens in place."""
        return None
