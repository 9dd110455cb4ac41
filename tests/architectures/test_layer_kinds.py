"""One model of each kind of layer, through the engine and through calibration, judged by stock transformers."""

import random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import snugfit
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.engine.sequence import Sequence
from snugfit.model.layerwise import Handovers, LayerwiseRunner
from snugfit.model.loader import LazyLoader
from tests.helpers.device_maps import place_on
from tests.helpers.gpus import fake_gpus
from tests.helpers.layer_kinds import LAYER_KINDS, make_kind
from tests.helpers.routing import token_errors
from tests.helpers.tiny import QUICK, random_ids, relative_error, stock

pytestmark = pytest.mark.slow

IDS = random_ids(50)


@pytest.fixture(scope="module", params=LAYER_KINDS)
def model(request, tmp_path_factory):
    folder = make_kind(tmp_path_factory.mktemp("kind"), request.param)
    reference = stock(folder).requires_grad_(False)
    return SimpleNamespace(kind=request.param, folder=folder, reference=reference, logits=reference(IDS).logits)


def assert_greedy(reference, sequence):
    logits = reference(torch.tensor([sequence.tokens])).logits[0]
    assert logits[sequence.num_prompt_tokens - 1 : -1].argmax(-1).tolist() == sequence.answer


def test_prefill_in_chunks_of_any_size_gives_stock_logits(model):
    with snugfit.load(model.folder, dtype="float32", device="cpu") as loaded:
        for chunk_size in (512, 7):
            loaded._engine.scheduler.max_batched_tokens = chunk_size
            assert token_errors(loaded.logits(IDS), model.logits).max() < 1e-4


def test_sequences_that_share_steps_and_are_preempted_give_stock_tokens(model):
    rng = random.Random(0)
    sequences = [Sequence(random_ids(rng.randint(1, 30), seed)[0].tolist(), 20) for seed in range(4)]
    with snugfit.load(model.folder, dtype="float32", device="cpu", max_model_len=64, max_num_seqs=2) as loaded:
        engine = loaded._engine
        engine.scheduler.max_num_seqs = 4  # more than the pages hold at full length
        engine.scheduler.max_batched_tokens = 16
        engine.complete(sequences)
        assert engine.scheduler.preemptions
        assert len(engine.runner.context.caches) < len(sequences)
    for sequence in sequences:
        assert_greedy(model.reference, sequence)


def test_a_step_that_is_interrupted_can_be_run_again(model, monkeypatch):
    def interrupt(hidden):
        raise KeyboardInterrupt

    logits = []
    sequence = Sequence(IDS[0, :20].tolist(), 1)
    sequence.on_prompt_logits = lambda start, rows: logits.append(rows)
    with snugfit.load(model.folder, dtype="float32", device="cpu") as loaded:
        engine = loaded._engine
        engine.scheduler.max_batched_tokens = 10
        engine.scheduler.add(sequence)
        engine.step()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(engine.runner.model, "head", interrupt)
            engine.step()
        while not sequence.finish_reason:
            engine.step()
    assert token_errors(torch.cat(logits)[None], model.logits[:, :20]).max() < 1e-4


def test_a_prefix_is_reused_and_state_turns_only_speculation_off(model):
    has_state = model.kind not in ("sinks", "chunked", "shared KV")
    prompt = IDS[0, :25].tolist() * 2
    sequences = [Sequence(prompt, 10), Sequence(prompt, 10)]
    with snugfit.load(model.folder, dtype="float32", device="cpu", max_model_len=64, speculate=3) as loaded:
        for sequence in sequences:
            loaded._engine.complete([sequence])
            assert_greedy(model.reference, sequence)
        notes = " ".join(loaded.plan.slow_paths)
    assert sequences[1].num_cached_tokens == 32
    assert "Prefix caching" not in notes
    assert ("Speculative decoding is off" in notes) == has_state


def test_blocks_on_a_disk_and_two_gpus_give_stock_logits(model, tmp_path, monkeypatch):
    place_on(monkeypatch, ["disk", "cuda:0", "cuda:1", "cuda:1"], {"embed_tokens": "cpu", "lm_head": "cuda:0"})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with fake_gpus(monkeypatch), snugfit.load(model.folder, dtype="float32", disk=True) as loaded:
        loaded._engine.scheduler.max_batched_tokens = 20
        logits = loaded.logits(IDS)
    assert token_errors(logits, model.logits).max() < 1e-4


@torch.no_grad()
def test_a_layerwise_run_gives_stock_logits(model):
    windows = [IDS[0].tolist(), IDS[0, :21].tolist()]
    loader = LazyLoader.of(MetaModel(Checkpoint(model.folder)), torch.device("cpu"))
    layerwise = LayerwiseRunner(loader, windows)
    hidden = torch.empty(layerwise.tokens, layerwise.hidden_size)
    layerwise.embed(hidden)
    store = {}
    for step, index in enumerate(layerwise.spec.steps):
        for batch in layerwise.batches:
            rows = batch.rows
            hidden[rows] = layerwise.run(loader.block(index), step, batch, hidden[rows], None, Handovers(store, store))
    hidden = torch.cat([layerwise.head_inputs(batch, hidden[batch.rows], store) for batch in layerwise.batches])
    expected = torch.cat([model.logits, model.logits[:, :21]], 1)
    assert token_errors(layerwise.logits(hidden)[None], expected).max() < 1e-4


def test_it_is_calibrated_on_its_own_text_and_runs_on_the_fast_path(model, out):
    report = snugfit.compress(model.folder, out, scheme="W8A16", group_size=32, **QUICK)
    assert report.passed, report.problems
    assert report.calibration_tokens
    if model.kind != "Mamba-1":  # it reads one layer's weight, and never calls the layer
        assert "rounded to nearest" not in str(report.fallbacks)
    with snugfit.load(out, device="cpu") as loaded:
        assert token_errors(loaded.logits(IDS), model.logits).median() < 0.1


@pytest.mark.parametrize(("kind", "options"), [("indexed", {"scheme": "W4A16"}), ("shared KV", {"bits": 6})])
def test_it_is_compressed_to_few_bits(tmp_path, out, kind, options):
    folder = make_kind(tmp_path / "source", kind)
    report = snugfit.compress(folder, out, group_size=32, **options, **QUICK)
    assert report.calibration_tokens
    with snugfit.load(out, device="cpu") as loaded:
        assert token_errors(loaded.logits(IDS), stock(folder)(IDS).logits).median() < 0.5


def test_smoothing_keeps_what_an_indexer_reads(tmp_path, out):
    """The calibration text is shorter than `index_topk`, so there the indexer changes nothing."""
    folder = make_kind(tmp_path / "source", "indexed", index_topk=32)
    options = QUICK | {"seq_len": 24}
    snugfit.compress(folder, out, scheme="W8A16", group_size=32, smoothing=0.5, **options)
    name = "model.layers.0.input_layernorm.weight"
    assert load_file(out / "model.safetensors")[name].equal(load_file(folder / "model.safetensors")[name])


@pytest.mark.parametrize(
    ("kind", "parallel"),
    [
        ("shared KV", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("gated delta net", {"tensor_parallel_size": 2}),
        ("attention residuals", {"pipeline_parallel_size": 2}),
    ],
)
@torch.no_grad()
def test_ranks_give_stock_logits(tmp_path, kind, parallel, in_threads):
    folder = make_kind(tmp_path, kind)
    with snugfit.load(folder, dtype="float32", device="cpu", **parallel) as loaded:
        loaded._engine.scheduler.max_batched_tokens = 20
        assert relative_error(loaded.logits(IDS), stock(folder)(IDS).logits) < 1e-4
