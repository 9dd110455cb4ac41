"""Runs a mixer on all sequences of a batch at once.

In transformers, Mamba-2, gated delta nets and short convolutions mix tokens only within three functions. Here a mixer's
own forward runs with no cache, and with those functions replaced by ones that keep each sequence's state.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

_L2_EPSILON = 1e-6


class Scans(Protocol):
    """The operations of one mixer that keep state. csrc/kernels.h gives their formulas and shapes."""

    def convolve(self, index: int, x: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> Tensor: ...
    def recur(self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor: ...


def batched_forward(mixer: nn.Module, scans: Scans) -> Callable[..., Any]:
    """Neither the mixer nor its Python module is changed."""
    functions = {
        "causal_conv1d_forward": partial(_causal_conv1d, scans),
        "torch_chunk_gated_delta_rule": partial(_gated_delta_rule, scans),
        "mamba2_scan_forward": partial(_mamba2_scan, scans),
    }
    forward = inspect.unwrap(type(mixer).forward)
    namespace = forward.__globals__ | functions
    copy = FunctionType(forward.__code__, namespace, argdefs=forward.__defaults__, closure=forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return partial(copy, mixer)


def _causal_conv1d(
    scans: Scans,
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: None,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """`hidden_states` and the result are [1, channels, tokens]."""
    if activation not in (None, "silu", "swish") or dilation != 1:
        raise NotImplementedError("the convolution is dilated, or has another activation than SiLU")
    weight = conv1d.weight.squeeze(1).T
    return scans.convolve(state_idx, hidden_states[0].T, weight, conv1d.bias, activation is not None).T[None]


def _gated_delta_rule(
    scans: Scans,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """All begin with [1, tokens, heads]. `g` is the logarithm of the decay."""
    query = query.float()
    key = key.float()
    query_scale = query.shape[-1] ** -0.5
    if use_qk_l2norm_in_kernel:
        query = l2_normalized(query)
        key = l2_normalized(key)
    return scans.recur(query[0] * query_scale, key[0], value[0], g[0].float().exp(), beta[0])[None], None


def _mamba2_scan(
    scans: Scans, module: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **_: Any
) -> Tensor:
    """All begin with [1, tokens]. B acts as a key, and C as a query."""
    x = x[0].unflatten(1, (module.num_heads, module.head_dim))
    key = b[0].unflatten(1, (module.n_groups, module.ssm_state_size))
    query = c[0].unflatten(1, (module.n_groups, module.ssm_state_size))
    dt = softplus(dt[0].float() + module.dt_bias).clamp(*module.time_step_limit)
    decay = torch.exp(-dt * module.A_log.float().exp())
    out = scans.recur(query, key, x * dt[..., None], decay, beta=None)
    return out.addcmul(x, module.D[:, None]).flatten(1)[None]


def l2_normalized(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _L2_EPSILON).rsqrt()
