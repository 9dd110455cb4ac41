"""The modules of a block that computes just what the fused kernels do. Every name is relative to the block."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SelfAttentionSpec:
    qkv: tuple[str, ...]
    out: str
    query_norm: str | None
    key_norm: str | None
    sinks: str | None  # a parameter
    has_gate: bool  # whether each query comes with a sigmoid gate for its head's output


@dataclass(frozen=True)
class PlainMLASpec:
    inputs: tuple[str, str]  # for the queries, and for the compressed KV
    query_norm: str | None  # these two are there if the queries are compressed
    query_up: str | None
    kv_norm: str
    kv_up: str
    out: str
    is_interleaved: bool  # whether RoPE's pairs come side by side


@dataclass(frozen=True)
class DeltaNetSpec:
    inputs: tuple[str, ...]  # for queries, keys and values; the output's gate; the betas; and the time steps
    out: str
    conv: str
    log_decay_rates: str  # these two are parameters
    time_step_bias: str
    norm: str
    key_heads: int


@dataclass(frozen=True)
class MLPSpec:
    gate_up: tuple[str, ...]
    down: str
    is_gelu: bool = False


@dataclass(frozen=True)
class PlainMoESpec:
    """csrc/router.h explains the router's fields."""

    router: str
    renormalizes: bool
    is_sigmoid: bool
    choice_bias: str | None  # a parameter or a buffer
    multiplier: float
    groups: int
    top_groups: int
    shared: MLPSpec | None
    shared_gate: str | None


@dataclass(frozen=True)
class PlainBlockSpec:
    mixer: SelfAttentionSpec | PlainMLASpec | DeltaNetSpec
    mlp: MLPSpec | PlainMoESpec
    mixer_norm: str
    mlp_norm: str
    mixer_output_norm: str | None  # these two are sandwich norms
    mlp_output_norm: str | None
    norm_offset: float  # is added to the weights of every norm but a delta net's own, as in Gemma
    residual_multiplier: float
    rotary_dim: int

    @property
    def has_simple_attention(self) -> bool:
        """Whether the projected heads go straight to attention, and its output straight to the last layer."""
        return isinstance(self.mixer, SelfAttentionSpec) and not self.mixer.has_gate

    @property
    def is_llama_like(self) -> bool:
        """Whether a GPU's fused kernel takes it too."""
        if not isinstance(self.mixer, SelfAttentionSpec):
            return False
        if self.mixer.has_gate or self.mixer.sinks:
            return False
        if self.mixer_output_norm or self.norm_offset:
            return False
        if isinstance(self.mlp, MLPSpec):
            return not self.mlp.is_gelu
        return self.mlp.shared is None

    @property
    def dense_mlp(self) -> MLPSpec | None:
        """The MLP or the shared expert."""
        return self.mlp if isinstance(self.mlp, MLPSpec) else self.mlp.shared

    @property
    def gate_layers(self) -> tuple[str, ...]:
        """Checkpoints often leave these few rows in float. The fused kernel then takes them in 8 bits."""
        return self.mixer.inputs[2:] if isinstance(self.mixer, DeltaNetSpec) else ()

    @property
    def float_layers(self) -> tuple[str, ...]:
        """Those that the fused kernel takes in float, however they are stored."""
        return (self.mixer.kv_up,) if isinstance(self.mixer, PlainMLASpec) else ()
