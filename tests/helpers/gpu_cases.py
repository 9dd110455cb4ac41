"""The GPU kernels beside the reference path, for the interpreter and for a real GPU alike."""

from dataclasses import replace

import torch

from snugfit.kernels import reference
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache, Span
from snugfit.kernels.triton import attention
from snugfit.kernels.triton.experts import Routing, Stack
from snugfit.kernels.triton.matmul import multiply
from snugfit.kernels.triton.operands import arranged, operand_of
from tests.helpers.matrices import of_kind
from tests.helpers.tiny import relative_error

ATTENTIONS = ["grouped", "sliding and capped", "fp8", "latent"]
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def linear_error(kind, rows, columns, tokens, dtype, device):
    torch.manual_seed(0)
    weight = of_kind(kind, rows, columns).to(device)
    x = torch.randn(tokens, weight.shape[1], device=device).to(dtype)
    return relative_error(multiply(x, operand_of(arranged(weight))).float(), x.float() @ weight.dequantize().T)


def experts_error(kind, columns, dtype, device):
    """The worse of one token and of many. Experts -1 and 3 are another rank's."""
    torch.manual_seed(0)
    weights = [of_kind(kind, 24, columns).to(device) for _ in range(3)]
    stack, errors = Stack.of([operand_of(arranged(weight)) for weight in weights]), []
    dense = torch.stack([*(weight.dequantize() for weight in weights), weights[0].dequantize() * 0])
    for chosen in torch.tensor([[2, 3, 0, -1]]), torch.randint(-1, 4, (21, 2)).clamp(max=torch.tensor([0, 3])):
        x, chosen = torch.randn(len(chosen), dense.shape[2], device=device).to(dtype), chosen.to(device)
        expected = torch.einsum("tk,tcnk->tcn", x.float(), dense[chosen]).flatten(0, 1)
        errors.append(relative_error(stack.multiply(x, Routing(chosen, 3, may_go_singly=True)).float(), expected))
    return torch.tensor(errors).max().item()


def attention_error(case, dtype, device):
    """The worst of a prompt, a further chunk of it, and one more token."""
    torch.manual_seed(0)
    kv_heads, dim, value_dim = (1, 48, 32) if case == "latent" else (2, 40, 40)
    settings = AttentionParams(6, 0.3, *((37, 2.0) if "sliding" in case else ()))
    if case == "latent":
        cache = KVCache.for_mla(8, dim, value_dim, dtype, device)
    else:
        cache = KVCache.empty(kv_heads, 8, dim, torch.float8_e4m3fn if case == "fp8" else dtype, device)
    cache = replace(cache, scales=(0.5, 0.25)) if case == "fp8" else cache
    cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)
    errors = []
    for spans in ([(0, 70), (0, 3)], [(70, 99), (3, 5)], [(99, 100), (5, 6)]):
        step = BatchMetadata(
            [Span(*span, pages) for span, pages in zip(spans, ([5, 0, 7, 2], [3]), strict=True)], device
        )
        query, key, value = (
            torch.randn(len(step.slot_mapping), n, dim, device=device).to(dtype) for n in (6, kv_heads, kv_heads)
        )
        value = key[..., :value_dim] if case == "latent" else value
        expected = reference.paged_attention(query.float(), key, value, settings, cache, step)
        errors.append(relative_error(attention.attend(query, value_dim, settings, cache, step).float(), expected))
    return torch.tensor(errors).max().item()
