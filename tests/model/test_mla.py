"""DeepSeek's attention on the compressed KV, judged by stock transformers."""

import pytest
import torch

import snugfit
from snugfit.engine.sequence import Sequence
from snugfit.model.attention import PagedAttention
from tests.helpers.tiny import MOE_FAMILIES, make_model, random_ids, relative_error, stock

IDS = random_ids(40)


@pytest.fixture(scope="module", params=["deepseek_v2", "deepseek_v3"])
def deepseek(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp(request.param), request.param, **MOE_FAMILIES[request.param])


@torch.no_grad()
def test_prefill_and_decoding_match_transformers(deepseek):
    reference = stock(deepseek)
    sequences = [Sequence(IDS[0, :length].tolist(), 8) for length in (5, 30)]
    with snugfit.load(deepseek, dtype="float32", device="cpu") as model:
        assert relative_error(model.logits(IDS), reference(IDS).logits) < 1e-4
        model._engine.complete(sequences)
    for sequence in sequences:
        predicted = reference(torch.tensor([sequence.tokens])).logits[0].argmax(-1)
        assert predicted[-9:-1].tolist() == sequence.tokens[-8:]


@torch.no_grad()
def test_the_attention_function_is_given_what_transformers_caches(deepseek, monkeypatch):
    calls = []
    forward = PagedAttention.__call__

    def record(self, query, key, value, *args, **kwargs):
        calls.append((key, value))
        return forward(self, query, key, value, *args, **kwargs)

    with snugfit.load(deepseek, dtype="float32", device="cpu") as model:
        monkeypatch.setattr(PagedAttention, "__call__", record)
        model.logits(IDS)
    cached = stock(deepseek)(IDS, use_cache=True).past_key_values.layers[0]
    compressed_kv = cached.keys
    key_rope = cached.values
    key, value = calls[0]
    torch.testing.assert_close(value, compressed_kv)
    torch.testing.assert_close(key, torch.cat([compressed_kv, key_rope], -1))
