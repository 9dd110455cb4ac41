"""Which attention, matmul and dtype a GPU gets."""

import inspect
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

import snugfit
from snugfit.checkpoint.record import write_record
from snugfit.kernels import reference, varlen
from snugfit.kernels.bfloat16 import dtype_without_bfloat16
from snugfit.kernels.dispatch import kernels_for
from snugfit.kernels.interface import AttentionParams, BatchMetadata, KVCache, Span
from snugfit.kernels.triton.kernels import TritonKernels
from snugfit.utils.slow_path_log import SlowPathLog
from tests.helpers.tiny import QUICK, make_model, relative_error

CPU = torch.device("cpu")


def flash_on_cpu(*arguments, **options):
    """Computes what `varlen_attn` documents, from arguments that its signature takes."""
    given = inspect.signature(varlen_attn).bind(*arguments, **options).arguments
    assert given["window_size"] == (-1, 0)
    assert given["cu_seq_q"].dtype == given["cu_seq_k"].dtype == torch.int32
    outputs = []
    for queries, keys in zip(pairwise(given["cu_seq_q"].tolist()), pairwise(given["cu_seq_k"].tolist()), strict=True):
        query = given["query"][slice(*queries)].transpose(0, 1)
        key = given["key"][slice(*keys)].transpose(0, 1)
        value = given["value"][slice(*keys)].transpose(0, 1)
        assert query.shape[1] <= given["max_q"]
        assert key.shape[1] <= given["max_k"]
        mask = causal_lower_right(query.shape[1], key.shape[1])
        out = scaled_dot_product_attention(
            query[None], key[None], value[None], mask, scale=given["scale"], enable_gqa=True
        )
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("flash", [flash_on_cpu, varlen_attn], ids=["runs", "does not run"])
def test_prefill_takes_flash_attention_or_says_why_not(monkeypatch, flash):
    monkeypatch.setattr(varlen, "runs_on", lambda _: True)
    monkeypatch.setattr(varlen, "varlen_attn", flash)
    monkeypatch.setattr("snugfit.kernels.triton.attention.attend", reference.attend_to_cache)
    torch.manual_seed(0)
    kernels = TritonKernels(torch.float16)
    params = AttentionParams(6, 0.3)
    cache = KVCache.empty(2, 8, 40, torch.float16, CPU)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    for spans in [[Span(0, 3, [3]), Span(0, 70, [5, 0, 7])], [Span(70, 99, [5, 0, 7, 2]), Span(3, 4, [3])]]:
        metadata = BatchMetadata(spans, CPU)
        query, key, value = torch.randn(len(metadata.positions), 10, 40).half().split([6, 2, 2], 1)
        actual = kernels.attend(query, key, value, params, cache, metadata)
        assert (
            relative_error(actual.float(), reference.attend_to_cache(query.float(), 40, params, cache, metadata)) < 3e-3
        )
    assert any(case[0] == "flash attention" for case in kernels.checks.passed)
    assert len(kernels.slow_paths.sentences) == (flash is varlen_attn)
    assert kernels.can_replay
    assert not varlen.takes(query, 40, replace(params, window=9), cache, metadata)


@pytest.mark.parametrize(
    ("cuda", "capability", "dtype", "name"),
    [
        ("13.0", (9, 0), torch.bfloat16, "humming"),
        (None, (9, 4), torch.bfloat16, "triton"),
        ("13.0", (7, 5), torch.float16, "humming"),
        ("13.0", (7, 5), torch.bfloat16, "reference"),
    ],
)
def test_the_kernels_suit_the_card(monkeypatch, cuda, capability, dtype, name):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    slow_paths = SlowPathLog()
    assert kernels_for(torch.device("cuda:0"), dtype, False, slow_paths).name == name
    assert bool(slow_paths.sentences) == (name == "reference")


@pytest.mark.parametrize("report", [None, [], {"fp16_headroom": 1.5}, {"fp16_headroom": None}, {"fp16_headroom": "9"}])
def test_float16_is_not_chosen_without_headroom(tmp_path, report):
    write_record(tmp_path, {}, report=report)
    slow_paths = SlowPathLog()
    assert dtype_without_bfloat16(tmp_path, slow_paths) == torch.bfloat16
    assert "stays in bfloat16" in slow_paths.sentences[0]


@pytest.mark.slow
def test_a_card_without_bfloat16_gets_float16_by_what_compress_recorded(tmp_path, monkeypatch):
    snugfit.compress(make_model(tmp_path / "source", num_hidden_layers=1), tmp_path / "out", **QUICK)
    monkeypatch.setattr("snugfit.model.placed.lacks_bfloat16", lambda _: True)
    with snugfit.load(tmp_path / "out") as model:
        assert model._engine.runner.model.gpu_dtype == torch.float16
        assert any("runs in float16" in sentence for sentence in model.plan.slow_paths)
