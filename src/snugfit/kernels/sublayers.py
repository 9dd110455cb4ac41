"""The weights of a plain block, as a fused kernel takes them. csrc/sublayers/ gives each formula."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

Layers = Sequence[nn.Module]  # linear layers that read one input


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


class Residual(NamedTuple):
    """What lies around a sublayer: it reads through an RMS norm, and adds to the residual stream."""

    input_norm: Norm
    output_norm: Norm | None = None
    multiplier: float = 1.0
    all_reduce: Callable[[Tensor], Tensor] | None = None  # where this rank computes only a part of the output


class SelfAttention(NamedTuple):
    qkv: Layers
    out: nn.Module
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    has_gate: bool = False


class MLA(NamedTuple):
    inputs: Layers
    query_up: Layers  # none where the queries are not compressed
    out: nn.Module
    query_norm: Norm | None
    kv_norm: Norm
    to_keys: Tensor  # [heads, kv_lora_rank, nope_dim]
    to_values: Tensor  # [heads, value_dim, kv_lora_rank]
    is_interleaved: bool


class DeltaNet(NamedTuple):
    inputs: Layers
    out: nn.Module
    key_heads: int
    conv_weight: Tensor  # [width, channels]
    decay_rates: Tensor
    time_step_bias: Tensor
    norm: Norm

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of one sequence's convolution and recurrence."""
        width, channels = self.conv_weight.shape
        heads = len(self.decay_rates)
        value_dim = len(self.norm.weight)
        key_dim = (channels - heads * value_dim) // (2 * self.key_heads)
        return (width - 1, channels), (heads, key_dim, value_dim)


class MLP(NamedTuple):
    gate_up: Layers
    down: nn.Module
    is_gelu: bool = False  # the form with tanh, in place of SiLU


class Router(NamedTuple):
    weight: Tensor
    top_k: int
    renormalizes: bool
    is_sigmoid: bool
    choice_bias: Tensor | None
    multiplier: float
    groups: int
    top_groups: int


class MoE(NamedTuple):
    module: nn.Module  # the router and the experts
    experts: object  # what `Kernels.experts` returned for them
    router: Router
    shared: MLP | None
    shared_gate: Tensor | None


class PlainBlock(NamedTuple):
    mixer_residual: Residual
    mixer: SelfAttention | MLA | DeltaNet
    mlp_residual: Residual
    mlp: MLP | MoE
    is_llama_like: bool = True  # if not, only the CPU's kernels take it
