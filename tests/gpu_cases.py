"""The GPU kernels beside the reference path, for the interpreter and for a real GPU alike."""

from dataclasses import replace

import torch

from matrices import of_kind
from snugfit.kernels import reference
from snugfit.kernels.gpu import attention
from snugfit.kernels.gpu.matmul import multiply
from snugfit.kernels.gpu.tiles import operand_of
from snugfit.kernels.interface import AttentionSettings, LayerCache, Span, Step
from tiny import relative_error

ATTENTIONS = ["grouped", "sliding and capped", "fp8", "latent"]


def linear_error(kind, rows, columns, tokens, dtype, device):
    torch.manual_seed(0)
    weight = of_kind(kind, rows, columns).to(device)
    x = torch.randn(tokens, weight.shape[1], device=device).to(dtype)
    return relative_error(multiply(x, operand_of(weight)).float(), x.float() @ weight.dequantize().T)


def attention_error(case, dtype, device):
    """The worst of a prompt, a further chunk of it, and one more token."""
    torch.manual_seed(0)
    kv_heads, dim, value_dim = (1, 48, 32) if case == "latent" else (2, 40, 40)
    settings = AttentionSettings(6, 0.3, *((37, 2.0) if "sliding" in case else ()))
    if case == "latent":
        cache = LayerCache.latent(8, dim, value_dim, dtype, device)
    else:
        cache = LayerCache.empty(kv_heads, 8, dim, torch.float8_e4m3fn if case == "fp8" else dtype, device)
    cache = replace(cache, scales=(0.5, 0.25)) if case == "fp8" else cache
    cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)
    errors = []
    for spans in ([(0, 70), (0, 3)], [(70, 99), (3, 5)], [(99, 100), (5, 6)]):
        step = Step([Span(*span, pages) for span, pages in zip(spans, ([5, 0, 7, 2], [3]), strict=True)], device)
        query, key, value = (
            torch.randn(len(step.slots), n, dim, device=device).to(dtype) for n in (6, kv_heads, kv_heads)
        )
        value = key[..., :value_dim] if case == "latent" else value
        expected = reference.paged_attention(query.float(), key, value, settings, cache, step)
        errors.append(relative_error(attention.attend(query, value_dim, settings, cache, step).float(), expected))
    return torch.tensor(errors).max().item()
