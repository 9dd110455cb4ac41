"""Overlapped steps and CUDA graphs on pretended GPUs. The judge is the synchronous loop, in eager mode."""

import random
from unittest.mock import Mock

import pytest
import torch

import snugfit
from snugfit.engine.grammar import Structure
from snugfit.engine.page_pool import PagePool
from snugfit.engine.sampling_params import SamplingParams
from snugfit.engine.sequence import Sequence
from snugfit.kernels import reference
from tests.helpers.gpus import ReplayableKernels, on_gpu
from tests.helpers.tiny import FAMILIES, edit_tensors, make_model

SAMPLED = SamplingParams(0.9, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.3, logit_bias=((5, 1.0),))
SAMPLINGS = [SAMPLED, SamplingParams(), SamplingParams(1.0), SamplingParams(1.0, top_k=7, min_p=0.01)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overlap")
    make_model(folder, "llama", max_position_embeddings=2048)
    return folder


@pytest.mark.parametrize("num_seqs", [1, pytest.param(64, marks=pytest.mark.slow)])
def test_a_steady_step_has_one_upload_one_download_and_no_wait_for_itself(monkeypatch, folder, num_seqs):
    with on_gpu(monkeypatch, folder, max_num_seqs=num_seqs, max_model_len=32 * num_seqs) as (gpus, model):
        engine = model._engine
        sequences = [Sequence([1, 9 + index], 20, SAMPLED, num_logprobs=2, min_tokens=20) for index in range(num_seqs)]
        with engine.submitted(sequences):
            while not all(len(sequence.answer) >= 2 for sequence in sequences):
                engine.step()
            for _ in range(3):
                start = len(gpus.log)
                assert engine.step() == sequences
                assert gpus.log[start:] == ["upload", "replay", "wait for an earlier step", "download"]


def random_requests(model, seed):
    rng = random.Random(seed)
    grammar = model._prompts.grammars.compile(Structure("regex", "[a-f]{3,9}!"))
    sequences = []
    for index in range(9):
        prompt = [1] + [7] * rng.choice([0, 40]) + rng.choices(range(4, 200), k=rng.randint(1, 30))
        sequence = Sequence(
            prompt,
            max_tokens=rng.choice([0, 1, 2, 25, 40]),
            sampling=rng.choice(SAMPLINGS),
            stop_tokens=frozenset([2, *rng.sample(range(150, 250), 6)]),
            rng=random.Random(index),
            min_tokens=rng.choice([0, 8]),
            grammar=grammar.copy() if index % 4 == 1 else None,
            num_logprobs=rng.choice([None, 0, 3]),
        )
        sequences.append(sequence)
    return sequences


def run_with_cancels(engine, sequences):
    """Every fourth is cancelled once it has five tokens. The cache is too small for the rest."""
    engine.scheduler.pool = PagePool(4)
    engine.scheduler.max_batched_tokens = 24
    with engine.submitted(sequences):
        while engine.scheduler.running or engine.scheduler.waiting:
            for sequence in engine.step():
                if sequences.index(sequence) % 4 == 0 and len(sequence.answer) >= 5:
                    engine.scheduler.remove(sequence)
    assert engine.scheduler.pool.num_available_pages == 4
    return [sequence.answer[: 5 if index % 4 == 0 else None] for index, sequence in enumerate(sequences)]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"speculate": 2, "max_num_seqs": 6}], ids=["overlapped", "drafts"])
def test_tokens_are_the_synchronous_loops_through_stops_cancels_grammars_and_preemption(monkeypatch, folder, options):
    seeds = range(3)
    with snugfit.load(folder, dtype="float32", device="cpu", max_model_len=256, max_num_seqs=4) as model:
        expected = [random_requests(model, seed) for seed in seeds]
        expected_answers = [run_with_cancels(model._engine, sequences) for sequences in expected]
    with on_gpu(monkeypatch, folder, **options) as (gpus, model):
        engine = model._engine
        assert engine.stepper.overlaps == (not options)
        found = [random_requests(model, seed) for seed in seeds]
        gpus.log.clear()
        assert [run_with_cancels(engine, sequences) for sequences in found] == expected_answers
        assert engine.scheduler.preemptions and "replay" in gpus.log

    pairs = [pair for both in zip(found, expected, strict=True) for pair in zip(*both, strict=True)]
    assert {sequence.finish_reason for sequence, _ in pairs} == {"stop", "length", None}
    for sequence, twin in pairs:
        scores = [[entry.logprob for entry in each.logprobs[:5]] for each in (sequence, twin)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "phi3", "qwen2"])
def test_a_family_replays_its_whole_forward(monkeypatch, tmp_path, family):
    make_model(tmp_path, family, **FAMILIES[family])
    prompts = ["a", "some words " * 4, "1 2 3"]
    options = {"max_tokens": 40, "ignore_eos": True, "temperature": 1.0, "seed": 0}
    with snugfit.load(tmp_path, dtype="float32", device="cpu", max_model_len=256) as model:
        expected = [answer.token_ids for answer in model.generate(prompts, **options)]
    with on_gpu(monkeypatch, tmp_path) as (gpus, model):
        assert sorted(model._engine.runner.graphs.captured) == [1, 2, 4]
        gpus.log.clear()
        assert [answer.token_ids for answer in model.generate(prompts, **options)] == expected
        assert gpus.log.count("replay") >= 38


def test_a_graph_that_keeps_a_value_of_its_capture_is_not_used(monkeypatch, folder):
    monkeypatch.setattr(ReplayableKernels, "attend", reference.ReferenceKernels.attend)  # it reads lengths on the host
    with on_gpu(monkeypatch, folder) as (_, model):
        assert model._engine.runner.graphs is None
        assert "Decoding runs without CUDA graphs: a replay gave another result." in model.plan.slow_paths


def test_a_fault_that_shows_a_step_late_ends_only_its_sequence(monkeypatch, tmp_path):
    make_model(tmp_path, "llama", **FAMILIES["llama"] | {"tie_word_embeddings": False})
    edit_tensors(tmp_path, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(torch.nan))
    with on_gpu(monkeypatch, tmp_path) as (_, model):
        broken = Sequence([1], 9, SamplingParams(logit_bias=((9, 100.0),)))
        sound = Sequence([1], 9, SamplingParams(logit_bias=((8, 100.0),)))
        with pytest.raises(snugfit.SnugfitError, match="embed_tokens gave NaN"):
            model._engine.complete([sound, broken])
    assert (broken.answer, sound.answer) == ([9], [8] * 9)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_pages_of_a_step_that_gave_nan_are_never_reused(monkeypatch, tmp_path, is_cancelled):
    make_model(tmp_path, "llama", **FAMILIES["llama"] | {"tie_word_embeddings": False})
    edit_tensors(tmp_path, lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(torch.nan))
    broken = Sequence([7] * 70 + [9], 3)
    sound = Sequence([7] * 70 + [8], 3)
    with on_gpu(monkeypatch, tmp_path) as (_, model), model._engine.submitted([broken]):
        model._engine.step()
        if is_cancelled:
            model._engine.scheduler.remove(broken)
        model._engine.complete([sound])
    assert (sound.num_cached_tokens, sound.finish_reason) == (0, "length")


def test_an_interrupted_step_leaves_a_seeded_answer_as_it_was(monkeypatch, folder):
    whole, interrupted = (Sequence([1, 9], 12, SamplingParams(1.0), rng=random.Random(0)) for _ in range(2))
    with on_gpu(monkeypatch, folder) as (_, model):
        engine = model._engine
        engine.complete([whole])
        with engine.submitted([interrupted]):
            for _ in range(4):
                engine.step()
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(engine.runner, "forward", Mock(side_effect=KeyboardInterrupt))
                engine.step()
            while not interrupted.finish_reason:
                engine.step()
    assert interrupted.answer == whole.answer
