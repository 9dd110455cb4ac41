"""Prefix caching for sliding windows and recurrent state, judged by stock transformers, which caches nothing."""

import random
from contextlib import contextmanager

import pytest
import torch

import snugfit
from snugfit.config.constants import PAGE_SIZE
from snugfit.config.settings import Settings
from snugfit.engine.loading import load_engine
from snugfit.engine.page_pool import PagePool
from snugfit.engine.sequence import Sequence
from snugfit.engine.snapshot_pool import SnapshotPool
from tests.helpers.device_maps import place_on
from tests.helpers.gpus import fake_gpus
from tests.helpers.layer_kinds import make_kind
from tests.helpers.tiny import VOCABULARY, stock

pytestmark = pytest.mark.slow

SLIDING = "shared KV"
RECURRENT = "gated delta net"
KINDS = {
    SLIDING: {"sliding_window": 40},
    RECURRENT: {},
    "chunked": {"attention_chunk_size": 48},
    "attention residuals": {},  # the general path, with windows and convolutions
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    options = {"max_position_embeddings": 4200}
    return {kind: make_kind(tmp_path_factory.mktemp("kind"), kind, **KINDS[kind], **options) for kind in KINDS}


@contextmanager
def engine_of(folder, max_model_len=512, step=64, **settings):
    """Steps are short, so that a short chat overwrites its sliding-window pages."""
    settings = {"dtype": "float32", "max_model_len": max_model_len, "max_num_batched_tokens": step} | settings
    loaded = load_engine(folder, Settings(**settings).resolve())
    with loaded.exit_stack:
        assert loaded.engine.scheduler.snapshots
        yield loaded.engine


def text(rng, length):
    return [rng.randrange(4, VOCABULARY - 4) for _ in range(length)]


def request(prompt, max_tokens=3, **options):
    return Sequence(prompt, max_tokens, num_logprobs=0, **options)


def answered(engine, prompt, max_tokens=3, **options):
    sequence = request(prompt, max_tokens, **options)
    engine.complete([sequence])
    return sequence


@torch.no_grad()
def assert_uncached_answer(reference, sequence):
    """Log-probabilities show a wrong state that the tokens of a tiny model might hide."""
    logits = reference(torch.tensor([sequence.tokens]), use_cache=False).logits[0]
    expected = logits[sequence.num_prompt_tokens - 1 : -1].log_softmax(-1).max(-1)
    assert sequence.answer == expected.indices.tolist()
    assert [found.logprob for found in sequence.logprobs] == pytest.approx(expected.values.tolist(), abs=2e-4)


@pytest.mark.parametrize("kind", [SLIDING, RECURRENT])
def test_the_tenth_turn_of_a_long_chat_reuses_its_prompt(folders, kind):
    rng = random.Random(0)
    with snugfit.load(folders[kind], dtype="float32") as model:
        sequence = answered(model._engine, text(rng, 1300))
        for _ in range(9):
            sequence = answered(model._engine, sequence.tokens + text(rng, 297))
    assert sequence.num_prompt_tokens == 4000
    assert sequence.num_cached_tokens >= 0.9 * 4000
    assert_uncached_answer(stock(folders[kind]), sequence)


@pytest.mark.parametrize("kind", KINDS)
def test_random_chats_with_evictions_preemptions_and_cancels_answer_as_uncached(folders, kind):
    rng = random.Random(0)
    finished = []
    with engine_of(folders[kind], max_num_seqs=3, speculate=3) as engine:
        scheduler = engine.scheduler
        scheduler.pool = PagePool(20)
        scheduler.snapshots = SnapshotPool(5)
        system_prompt = text(rng, 140)
        histories = [system_prompt]
        for _ in range(8):
            sequences = []
            for _ in range(rng.randint(1, 3)):
                history = rng.choice([system_prompt, *histories[-3:]])[:330]
                prompt = history[: len(history) - rng.choice([0, 0, 5, 50])] + text(rng, rng.randint(1, 50))
                sequences += [request(prompt, rng.randint(1, 20)) for _ in range(rng.choice([1, 1, 2]))]
            with engine.submitted(sequences):
                while scheduler.running or scheduler.waiting:
                    engine.step()
                    if scheduler.running and rng.random() < 0.08:
                        rng.choice([scheduler.remove, scheduler._preempt])(rng.choice(scheduler.running))
            finished += [sequence for sequence in sequences if sequence.answer]
            histories += [sequence.tokens for sequence in sequences]
        assert scheduler.preemptions
        assert scheduler.pool.num_available_pages == 20
        assert len(engine.runner.model.snapshots.states) <= 5

    assert sum(sequence.num_cached_tokens > 0 for sequence in finished) > len(finished) / 3
    reference = stock(folders[kind])
    for sequence in finished:
        assert_uncached_answer(reference, sequence)


@pytest.fixture(scope="module")
def recurrent_engine(folders):
    with engine_of(folders[RECURRENT]) as engine:
        yield engine


@pytest.fixture
def engine(recurrent_engine):
    recurrent_engine.scheduler.snapshots = SnapshotPool(8)
    recurrent_engine.scheduler.pool = PagePool(16)
    return recurrent_engine


def test_a_turn_goes_on_from_the_answer_or_from_before_a_rewritten_end(engine):
    rng = random.Random(0)
    first = answered(engine, text(rng, 98), max_tokens=40)
    assert answered(engine, first.tokens + text(rng, 5)).num_cached_tokens == 128
    assert answered(engine, first.tokens[:94] + text(rng, 40)).num_cached_tokens == 64
    assert answered(engine, first.tokens, cache_salt=b"another client").num_cached_tokens == 0


def test_chats_that_take_turns_keep_their_snapshots(engine):
    rng = random.Random(0)
    engine.scheduler.snapshots = SnapshotPool(6)
    chats = [answered(engine, text(rng, 60), max_tokens=6) for _ in range(3)]
    for turn in (1, 2):
        chats = [answered(engine, chat.tokens + text(rng, 26), max_tokens=6) for chat in chats]
        assert [chat.num_cached_tokens for chat in chats] == [(turn + 1) * PAGE_SIZE] * 3


def test_a_shared_system_prompt_gets_a_snapshot_when_it_is_seen_again(engine):
    rng = random.Random(0)
    system_prompt = text(rng, 170)
    chats = [answered(engine, system_prompt + text(rng, 60)) for _ in range(4)]
    assert [chat.num_cached_tokens for chat in chats] == [0, 0, 160, 160]


def test_choices_of_one_prompt_wait_for_its_snapshot(engine):
    prompt = text(random.Random(0), 120)
    choices = [request(prompt) for _ in range(3)]
    engine.complete(choices)
    assert [choice.num_cached_tokens for choice in choices] == [0, 96, 96]


def test_a_copy_that_is_interrupted_is_never_restored(engine, folders, monkeypatch):
    def interrupt(copy):
        raise KeyboardInterrupt

    prompt = text(random.Random(1), 60)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine.runner.model.snapshots, "save", interrupt)
        answered(engine, prompt)
    assert_uncached_answer(stock(folders[RECURRENT]), answered(engine, prompt))


def second_turn(engine):
    rng = random.Random(0)
    first = answered(engine, text(rng, 220))
    answered(engine, text(rng, 200))  # it overwrites the sliding-window pages
    second = answered(engine, first.tokens + text(rng, 10))
    assert second.num_cached_tokens == 192
    return second


@pytest.mark.parametrize(
    ("kind", "parallel"), [(SLIDING, {"tensor_parallel_size": 2}), (RECURRENT, {"pipeline_parallel_size": 2})]
)
def test_each_rank_keeps_its_shard_of_a_snapshot(folders, kind, parallel, in_threads):
    with engine_of(folders[kind], **parallel) as engine:
        assert_uncached_answer(stock(folders[kind]), second_turn(engine))


@pytest.mark.parametrize("kind", [SLIDING, RECURRENT])
def test_a_snapshot_lies_on_the_device_of_each_block(folders, kind, tmp_path, monkeypatch):
    place_on(monkeypatch, ["cuda:0", "disk", "cuda:1", "cuda:1"], {"embed_tokens": "cpu", "lm_head": "cuda:0"})
    with fake_gpus(monkeypatch), engine_of(folders[kind], disk=True, disk_cache_dir=tmp_path) as engine:
        sequence = second_turn(engine)
    assert_uncached_answer(stock(folders[kind]), sequence)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_the_fast_path_reads_only_what_was_restored(folders, kv_cache_dtype):
    with engine_of(folders[SLIDING], dtype="auto", kv_cache_dtype=kv_cache_dtype) as engine:
        rng = random.Random(0)
        prompt = answered(engine, text(rng, 220)).tokens
        with torch.inference_mode():
            for cache in engine.runner.model.snapshots.sliding_caches:
                cache.keys[:, : engine.runner.sliding_pages_per_seq] = torch.nan
                cache.values[:, : engine.runner.sliding_pages_per_seq] = torch.nan
        cached = answered(engine, prompt)
        uncached = answered(engine, prompt, cache_salt=b"other")
    assert (cached.num_cached_tokens, uncached.num_cached_tokens) == (192, 0)
    assert (cached.answer, cached.logprobs) == (uncached.answer, uncached.logprobs)
