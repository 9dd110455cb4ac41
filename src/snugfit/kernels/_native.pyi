"""The bindings in csrc/module.cpp. A tensor is passed as its address, and 0 stands for no tensor."""

from collections.abc import Callable

RUN_SIZE: int
PANEL_ROWS: int
PAGE_SIZE: int
STRIPE_BYTES: int
SEARCH_ROWS: int
INT16_TILE_ROWS: int
INT16_TILE_DEPTH: int
INT16_TILE_BYTES: int
THREADED: bool

class Kernels:
    name: str

class Cpu:
    def __init__(self, kernels: Kernels, threads: int, nodes: int, node_of_each_cpu: list[int]) -> None: ...

class Norm:
    def __init__(self, weight: list[float], epsilon: float) -> None: ...

class Subscales:
    def __init__(self, per_run: int, bits: int, lowest: int, words: int) -> None: ...

class Matrix:
    def __init__(
        self,
        bits: int,
        rows: int,
        columns: int,
        groups: int,
        runs_per_group: int,
        extra: int,
        panels: int,
        table: int,
        order: int,
        multipliers: int,
        bias: int,
        subscales: Subscales,
    ) -> None: ...
    def fill(self, cpu: Cpu, codes: int, row_bytes: int, qparams: int, subscale_words: int = 0) -> None: ...

class Int16Matrix:
    def __init__(self, rows: int, depth: int, tiles: int) -> None: ...
    def pack(self, cpu: Cpu, x: int, row_stride: int, depth_stride: int) -> None: ...

class Expert:
    def __init__(self, gate_up: list[Matrix], down: list[Matrix], is_gelu: bool = False) -> None: ...

class MoE:
    def __init__(self, experts: list[Expert]) -> None: ...
    def forward(
        self, cpu: Cpu, x: int, tokens: int, top_k: int, topk_ids: int, topk_weights: int, out: int
    ) -> None: ...

class BatchMetadata:
    def __init__(
        self,
        tokens: int,
        sequences: int,
        page_table_width: int,
        query_starts: int,
        positions: int,
        slot_mapping: int,
        page_table: int,
    ) -> None: ...

class Attention:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        dim: int,
        window: int,
        scale: float,
        softcap: float,
        pages: int,
        keys: int,
        values: int,
        chunk: int,
        sinks: int,
        mla_rank: int,
        is_fp8: bool,
        key_scale: float,
        value_scale: float,
    ) -> None: ...

class Residual:
    def __init__(
        self, input_norm: Norm, output_norm: Norm, multiplier: float, all_reduce: Callable[[int, int], None] | None
    ) -> None: ...

class _AttentionSublayer:
    def forward(
        self,
        cpu: Cpu,
        attention: Attention,
        metadata: BatchMetadata,
        cos: int,
        sin: int,
        rotary_dim: int,
        hidden: int,
        /,
    ) -> None: ...

class SelfAttention(_AttentionSublayer):
    def __init__(
        self, residual: Residual, qkv: list[Matrix], out: list[Matrix], query_norm: Norm, key_norm: Norm, has_gate: bool
    ) -> None: ...

class MLA(_AttentionSublayer):
    def __init__(
        self,
        residual: Residual,
        inputs: list[Matrix],
        query_up: list[Matrix],
        out: list[Matrix],
        query_norm: Norm,
        kv_norm: Norm,
        to_keys: int,
        to_values: int,
        nope_dim: int,
        value_dim: int,
        is_interleaved: bool,
    ) -> None: ...

class DeltaNet:
    def __init__(
        self,
        residual: Residual,
        inputs: list[Matrix],
        out: list[Matrix],
        key_heads: int,
        key_dim: int,
        conv_width: int,
        conv_weight: int,
        decay_rates: list[float],
        time_step_bias: list[float],
        norm: Norm,
    ) -> None: ...
    def forward(
        self, cpu: Cpu, lengths: list[int], conv_states: list[int], states: list[int], kept: list[int], hidden: int, /
    ) -> None:
        """`kept` is empty, or has the four members of DeltaNetInputs."""

class Router:
    def __init__(
        self,
        experts: int,
        top_k: int,
        weight: int,
        shared_gate: int,
        choice_bias: int,
        is_sigmoid: bool,
        renormalizes: bool,
        multiplier: float,
        groups: int,
        top_groups: int,
    ) -> None: ...

class _FeedForward:
    def forward(self, cpu: Cpu, tokens: int, hidden: int, /) -> None: ...

class DenseMLP(_FeedForward):
    def __init__(self, residual: Residual, mlp: Expert) -> None: ...

class SparseMLP(_FeedForward):
    def __init__(self, residual: Residual, router: Router, moe: MoE) -> None: ...

def supported_kernels() -> list[Kernels]: ...
def product(
    cpu: Cpu, a: Int16Matrix, b: Int16Matrix, out: int, row_stride: int, accumulates: bool, upper: bool
) -> None: ...
def project(cpu: Cpu, matrices: list[Matrix], x: int, tokens: int, out: int) -> None: ...
def attend(cpu: Cpu, attention: Attention, metadata: BatchMetadata, qkv: int, out: int) -> None: ...
def search(
    cpu: Cpu, columns: int, rows: int, candidates: int, tensors: list[int], grid: tuple[float, ...], codebook: int = 0
) -> None:
    """`tensors` are targets, keep, lower, importance, scales, zeros, levels and best, as in csrc/kernels.h.

    `grid` is low, high, spacing and min_normal.
    """

def convolve(
    cpu: Cpu,
    lengths: list[int],
    states: list[int],
    channels: int,
    width: int,
    has_silu: bool,
    weight: int,
    bias: int,
    x: int,
    x_stride: int,
    out: int,
) -> None: ...
def recur(
    cpu: Cpu, lengths: list[int], states: list[int], sizes: tuple[int, int, int, int], tensors: list[int]
) -> None: ...
