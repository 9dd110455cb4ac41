"""Each architecture from source to answer, judged by stock transformers and the compressed-tensors library."""

from types import SimpleNamespace

import pytest
import torch

import snugfit
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.engine.sequence import Sequence
from snugfit.evaluation.verification.text import built_in_windows
from snugfit.kernels.cpu.kernels import instruction_sets
from tests.helpers.tiny import FAMILIES, QUICK, edit_json, make_model, random_ids, relative_error, stock, stock_logits

IDS = random_ids(70)


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = make_model(folder / "source", request.param, shard_size="300KB", **FAMILIES[request.param])
    report = snugfit.compress(source, folder / "out", group_size=32, **QUICK)
    return SimpleNamespace(family=request.param, source=source, out=folder / "out", report=report)


@pytest.mark.slow
def test_the_reference_path_gives_stock_logits(case):
    assert case.report.passed
    for folder in (case.source, case.out):
        assert relative_error(snugfit.load(folder, dtype="float32").logits(IDS), stock_logits(folder, IDS)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("isa", instruction_sets())
def test_the_fast_path_is_near_the_reference_and_fused(case, isa, monkeypatch):
    monkeypatch.setenv("SNUGFIT_ISA", isa)
    model = snugfit.load(case.out, device="cpu")
    assert relative_error(model.logits(IDS), snugfit.load(case.out, dtype="float32").logits(IDS)) < 0.03
    assert all(block.fused for block in model._engine.runner.model.blocks)


@pytest.mark.slow
def test_greedy_tokens_through_the_cache_are_those_of_stock_generate(case):
    sequence = Sequence(IDS[0, :20].tolist(), 20)
    snugfit.load(case.out, dtype="float32")._engine.complete([sequence])
    assert sequence.tokens == stock(case.out).generate(IDS[:, :20], max_new_tokens=20, eos_token_id=None)[0].tolist()


@pytest.mark.slow
@torch.no_grad()
def test_the_report_gives_the_figures_that_stock_transformers_measures(case):
    windows = [torch.tensor([window]) for window in built_in_windows(MetaModel(Checkpoint(case.source)))]

    def log_probs(folder):
        model = stock(folder)
        return torch.cat([model(ids).logits[0] for ids in windows]).log_softmax(-1)

    p = log_probs(case.source)
    q = log_probs(case.out)
    kl = (p.exp() * (p - q)).sum(-1).mean().item()
    top1 = (p.argmax(-1) == q.argmax(-1)).float().mean().item()
    assert case.report.kl == pytest.approx(kl, rel=1e-3)
    assert case.report.top1 == pytest.approx(top1, abs=2e-3)
    parts = q.split([ids.shape[1] for ids in windows])
    losses = torch.cat([-part[:-1].gather(1, ids[0, 1:, None]) for part, ids in zip(parts, windows, strict=True)])
    assert case.report.perplexity == pytest.approx(losses.mean().exp().item(), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"scheme": "w8a16"}, {"group_size": -1}, {"group_size": 16}, {"algorithm": "RTN"}])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_scheme_and_source_dtype_is_read_by_stock_transformers(tmp_path, out, options, dtype):
    source = make_model(tmp_path / "source", dtype=dtype)
    assert snugfit.compress(source, out, **QUICK | options).passed
    expected = stock_logits(out, IDS)
    assert relative_error(snugfit.load(out, dtype="float32").logits(IDS), expected) < 1e-4
    assert relative_error(snugfit.load(out).logits(IDS), expected) < 0.03
    assert relative_error(expected, stock_logits(source, IDS)) < (0.03 if "scheme" in options else 0.35)


def test_long_rope_switches_for_each_sequence_by_its_length(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [8.0] * 16}
    folder = make_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    reference = stock(folder)
    model = snugfit.load(folder, dtype="float32")
    sequences = [Sequence(IDS[0, :length].tolist(), 10) for length in (5, 60, 28, 3, 40)]
    model._engine.complete(sequences)
    for sequence in sequences:
        for end in range(sequence.num_prompt_tokens, len(sequence.tokens)):
            assert reference(torch.tensor([sequence.tokens[:end]])).logits[0, -1].argmax() == sequence.tokens[end]


def test_a_mistral_config_with_layer_types_slides_only_those_layers(tmp_path):
    folder = make_model(tmp_path, "mistral", sliding_window=8, head_dim=32)
    edit_json(folder / "config.json", layer_types=["full_attention", "sliding_attention"])
    assert relative_error(snugfit.load(folder, dtype="float32").logits(IDS), stock_logits(folder, IDS)) < 1e-4
