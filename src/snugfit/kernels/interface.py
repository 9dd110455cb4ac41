"""What a set of kernels provides, and the paged KV cache that all of them use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from snugfit.config.constants import PAGE_SIZE
from snugfit.kernels.sublayers import PlainBlock
from snugfit.kernels.transfers import Upload
from snugfit.utils.units import ceil_div
from snugfit.weights import Weight


@dataclass(frozen=True, eq=False)
class AttentionParams:
    """One layer's attention. It may hold a tensor, so it is compared and hashed by identity."""

    heads: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    chunk: int | None = None  # in chunked attention, a query sees only the keys in its own chunk of positions
    sinks: Tensor | None = None  # float32 [heads]: a logit that joins each softmax, and has no value


@dataclass(frozen=True)
class KVCache:
    """One layer's pages."""

    keys: Tensor  # [heads, pages, dim, PAGE_SIZE]: transposed, so that one vector holds many tokens' scores
    values: Tensor  # [heads, pages, PAGE_SIZE, dim rounded up to a multiple of PAGE_SIZE]
    scales: tuple[float, float] = (1.0, 1.0)  # of the keys and of the values, in an FP8 cache

    @classmethod
    def empty(cls, heads: int, pages: int, dim: int, dtype: torch.dtype, device: torch.device) -> "KVCache":
        padded_dim = ceil_div(dim, PAGE_SIZE) * PAGE_SIZE
        keys = torch.empty(heads, pages, dim, PAGE_SIZE, dtype=dtype, device=device)
        values = torch.empty(heads, pages, PAGE_SIZE, padded_dim, dtype=dtype, device=device)
        return cls(keys, values)

    @classmethod
    def for_mla(cls, pages: int, dim: int, rank: int, dtype: torch.dtype, device: torch.device) -> "KVCache":
        """A cache of one head, whose values are a view of the first `rank` elements of its keys."""
        keys = torch.empty(1, pages, dim, PAGE_SIZE, dtype=dtype, device=device)
        return cls(keys, keys[:, :, :rank].mT)

    @property
    def is_mla(self) -> bool:
        return self.values.stride(2) == 1


@dataclass(slots=True)
class Span:
    """The positions of one sequence that a forward pass computes, and the pages that hold that sequence."""

    start: int
    end: int
    pages: list[int]


class BatchMetadata:
    """The tokens of one forward pass, sequence after sequence, with no padding."""

    def __init__(self, spans: list[Span], device: torch.device, upload: Upload | None = None) -> None:
        """With an `upload`, the tensors are there once that has been sent."""
        self.spans = spans
        starts = np.array([span.start for span in spans])
        lengths = np.array([span.end for span in spans]) - starts
        self.max_seq_len = int((starts + lengths).max())
        self.max_query_len = int(lengths.max())

        page_table = np.zeros((len(spans), max(len(span.pages) for span in spans)), dtype=np.int64)
        for row, span in enumerate(spans):
            page_table[row, : len(span.pages)] = span.pages
        query_starts = np.concatenate([[0], lengths.cumsum()])
        sequence_of_token = np.arange(len(spans)).repeat(lengths)
        positions = np.arange(query_starts[-1]) + (starts - query_starts[:-1])[sequence_of_token]
        slots = page_table[sequence_of_token, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

        sender = upload or Upload(device)
        self._query_starts = sender.add(query_starts)
        self._positions = sender.add(positions)
        self._slot_mapping = sender.add(slots)
        self._page_table = sender.add(page_table)
        if not upload:
            sender.send()

    @property
    def query_starts(self) -> Tensor:
        return self._query_starts.tensor

    @property
    def positions(self) -> Tensor:
        return self._positions.tensor

    @property
    def slot_mapping(self) -> Tensor:
        return self._slot_mapping.tensor

    @property
    def page_table(self) -> Tensor:
        return self._page_table.tensor

    def widen(self, num_pages: int) -> None:
        self._page_table.tensor = pad(self.page_table, (0, num_pages - self.page_table.shape[1]))

    def copy_from(self, other: "BatchMetadata") -> None:
        """For as many sequences of one token each. The other's page table may be narrower."""
        self.positions.copy_(other.positions)
        self.slot_mapping.copy_(other.slot_mapping)
        self.page_table[:, : other.page_table.shape[1]].copy_(other.page_table)


# Linear layers in the order of use. The layers of one stage read the same input.
Stages = Sequence[Sequence[nn.Module]]
# Takes the hidden states, the router's top-k expert ids and their weights.
RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]
# Takes the hidden states, RoPE's cos and sin, and what attention needs.
Block = Callable[[Tensor, Tensor, Tensor, AttentionParams, KVCache, BatchMetadata], Tensor]


class DeltaNetBlock(Protocol):
    def __call__(
        self, hidden: Tensor, lengths: list[int], conv_states: list[Tensor], states: list[Tensor], keeps_inputs: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Updates the states in place. With `keeps_inputs` it also returns the convolution's input and `recur`'s."""


class InputFormat(NamedTuple):
    """The 8 bits that a checkpoint tells engines to round a layer's input to."""

    is_float: bool
    group_size: int | None  # None for one scale a token


class MixerKernels(Protocol):
    """Each sequence has a float32 state, which is updated in place. csrc/kernels.h gives the formulas."""

    def convolve(
        self, lengths: list[int], states: list[Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool
    ) -> Tensor:
        """`x` and the result are [tokens, channels], `weight` [width, channels], and a state [width - 1, channels]."""

    def recur(
        self,
        lengths: list[int],
        states: list[Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decay: Tensor,
        beta: Tensor | None,
    ) -> Tensor:
        """`value` and the result are [tokens, heads, value_dim], and a state is [heads, key_dim, value_dim]."""


class Kernels(ABC):
    name: str
    cache_dtype: torch.dtype
    can_fuse = False  # whether `experts` and `block` may return something
    mixers: MixerKernels | None = None

    @property
    def can_replay(self) -> bool:
        """Whether a forward pass depends on its tensors alone, as a CUDA graph needs."""
        return False

    @abstractmethod
    def pack(self, weight: Weight) -> Weight:
        """Returns the weight in the layout that these kernels compute from."""

    @abstractmethod
    def linear(self, weight: Weight, bias: Tensor | None) -> nn.Module:
        """Returns a layer that keeps the packed weight as `stored`. A weight that is packed already is not copied."""

    @abstractmethod
    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        cache: KVCache,
        metadata: BatchMetadata,
    ) -> Tensor:
        """Stores the keys and values, then attends. The inputs and the result are [tokens, heads, dim]."""

    def allow_8bit_inputs(self, layer: nn.Module, inputs: InputFormat) -> None:  # noqa: B027
        """Lets one of `linear`'s layers round its input, if that makes it faster."""

    def finish(self, block: nn.Module) -> None:  # noqa: B027
        """Called once a block is loaded and fused. It may check, tune or repack layers, and replace their `stored`."""

    def experts(self, experts: Sequence[Stages], one_by_one: RunExperts) -> RunExperts | None:
        """Returns a faster way to run SiLU-gated experts, if there is one. Other ranks' experts have no stages."""
        return None

    def block(self, plain: PlainBlock) -> Block | None:
        """Returns the fused block, if these kernels have one. It may change the hidden states in place."""
        return None

    def delta_net_block(self, plain: PlainBlock) -> DeltaNetBlock | None:
        """The same for a block whose first sublayer is a gated delta net."""
        return None
