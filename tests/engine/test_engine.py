import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import snugfit
from snugfit.config.constants import PAGE_SIZE, pages_for
from snugfit.config.engine_config import SchedulerConfig
from snugfit.engine.page_pool import PagePool
from snugfit.engine.scheduler import Scheduler
from snugfit.engine.sequence import Sequence
from snugfit.engine.text import Detokenizer
from snugfit.kernels.cpu.block import PackedBlock
from tests.helpers.tiny import edit_json, edit_tensors, random_ids, relative_error, stock_logits

PROMPTS = ["a", "some words " * 9, "x" * 600, "héllo", "1 2 3 " * 5]
LONG = {"max_tokens": 40, "ignore_eos": True}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def model(compressed):
    return snugfit.load(compressed)


def assert_no_page_is_lost(scheduler, sequences):
    pool = scheduler.pool
    used_pages = {page for sequence in sequences for page in sequence.pages}  # a cached prefix is shared
    assert sorted([*pool.free_pages, *pool.evictable_pages, *used_pages]) == list(range(pool.num_pages))

    sliding_pool = scheduler.sliding_pool
    used_sliding_pages = [page for sequence in sequences for page in sequence.sliding_pages]
    assert sorted(sliding_pool.free_pages + used_sliding_pages) == list(range(sliding_pool.num_pages))


def write_and_read_kv_cache(kv_cache, sequence, scheduled):
    """In place of keys and values, a slot holds the tokens that they would be computed from."""
    slots = [(scheduled.pages[position // PAGE_SIZE], position % PAGE_SIZE) for position in range(scheduled.end)]
    for position in range(scheduled.start, scheduled.end):
        kv_cache[slots[position]] = sequence.tokens[: position + 1]
    for position, slot in enumerate(slots):
        assert kv_cache[slot] == sequence.tokens[: position + 1]


@pytest.mark.slow
@given(
    requests=st.lists(st.tuples(st.integers(1, 100), st.integers(1, 60), st.integers(0, 2)), min_size=1, max_size=8),
    spare_pages=st.integers(0, 6),
    max_num_seqs=st.integers(1, 5),
    token_budget=st.integers(1, 70),
    sliding_pages=st.integers(0, 3),
)
def test_every_sequence_ends_reads_only_its_tokens_and_loses_no_page(
    requests, spare_pages, max_num_seqs, token_budget, sliding_pages
):
    num_pages = max(pages_for(prompt_len + answer_len) for prompt_len, answer_len, _ in requests) + spare_pages
    scheduler = Scheduler(
        SchedulerConfig(max_num_seqs=max_num_seqs, max_batched_tokens=token_budget),
        pool=PagePool(num_pages),
        sliding_pool=PagePool(2 * sliding_pages, max_pages_per_seq=sliding_pages),
        enable_prefix_caching=not sliding_pages,
    )
    sequences = []
    for prompt_len, answer_len, suffix_token in requests:
        tokens = [7] * 40 + [suffix_token] * 60  # all prompts begin alike
        sequence = Sequence(tokens[:prompt_len], max_tokens=answer_len)
        sequences.append(sequence)
        scheduler.add(sequence)

    kv_cache = {}
    while batch := scheduler.schedule():
        assert len(batch) <= max_num_seqs
        assert sum(len(scheduled.tokens) for scheduled in batch.values()) <= token_budget
        assert_no_page_is_lost(scheduler, sequences)
        for sequence, scheduled in batch.items():
            assert sequence.num_computed_tokens == scheduled.start < scheduled.end
            assert len(sequence.sliding_pages) >= min(sliding_pages, pages_for(scheduled.end))
            write_and_read_kv_cache(kv_cache, sequence, scheduled)
            scheduler.mark_computed(sequence, scheduled.end)
            if scheduled.end == len(sequence.tokens):
                sequence.append(sequences.index(sequence))
            if sequence.finish_reason:
                scheduler.remove(sequence)

    assert [len(sequence.answer) for sequence in sequences] == [answer_len for _, answer_len, _ in requests]
    assert scheduler.pool.num_available_pages == num_pages


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_a_batch_in_a_kv_cache_too_small_for_it_answers_as_each_does_alone(compressed, dtype):
    model = snugfit.load(compressed, dtype=dtype, device="cpu")
    alone = [model.generate(prompt, **LONG).token_ids for prompt in PROMPTS]
    assert [answer.token_ids for answer in model.generate(PROMPTS, **LONG)] == alone
    model._engine.scheduler.pool = PagePool(24)
    assert [answer.token_ids for answer in model.generate(PROMPTS, **LONG)] == alone


def test_logits_of_a_chunked_prefill(compressed):
    ids = random_ids(700)
    model = snugfit.load(compressed, dtype="float32")
    assert relative_error(model.logits(ids), stock_logits(compressed, ids)) < 1e-4


def test_streams_interleave_and_threads_share_a_model(model):
    expected = [model.generate(prompt, **LONG) for prompt in PROMPTS]
    first = model.stream(PROMPTS[0], **LONG)
    second = model.stream(PROMPTS[1], **LONG)
    opening = next(first)
    assert "".join(second) == expected[1]
    assert opening + "".join(first) == expected[0]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **LONG), PROMPTS)) == expected


def test_a_stream_closed_early_frees_its_pages(model):
    scheduler = model._engine.scheduler
    free = scheduler.pool.num_available_pages
    stream = model.stream(HI, **LONG)
    next(stream)
    assert scheduler.pool.num_available_pages < free
    stream.close()
    assert scheduler.pool.num_available_pages == free
    assert scheduler.running == []


def test_streamed_text_never_splits_a_character():
    text = "naïve 日本語 🙂!"
    detokenizer = Detokenizer(lambda ids: bytes(ids).decode(errors="replace"), [])
    assert list(filter(None, map(detokenizer.add, text.encode()))) == list(text)


def test_a_prefix_that_starts_inside_a_character_does_not_spoil_the_answer():
    def decode(ids):  # as SentencePiece's byte tokens: one bad byte spoils their whole run
        try:
            return bytes(ids).decode()
        except UnicodeError:
            return "\ufffd" * len(ids)

    detokenizer = Detokenizer(decode, prompt=list("🙂\n".encode()))
    assert "".join(map(detokenizer.add, "\n🙂 Hi".encode())) == "\n🙂 Hi"


def test_the_stop_tokens_and_sampling_of_generation_config_apply(compressed, tmp_path, model):
    tokens = model.chat(HI, **LONG).token_ids
    copy = shutil.copytree(compressed, tmp_path / "copy")
    edit_json(copy / "generation_config.json", eos_token_id=[2, tokens[3]], do_sample=True, temperature=5.0)
    changed = snugfit.load(copy)
    answer = changed.chat(HI, temperature=0)
    assert answer.token_ids == tokens[: tokens.index(tokens[3]) + 1]
    assert answer.finish_reason == "stop"
    sampled = changed.chat(HI, seed=1, **LONG)
    assert changed.chat(HI, seed=1, **LONG) == sampled
    assert changed.chat(HI, seed=2, **LONG) != sampled


def test_the_context_ends_an_answer_and_refuses_a_longer_prompt(compressed):
    model = snugfit.load(compressed, max_model_len=40)
    answer = model.generate("abc", ignore_eos=True)
    assert (answer.prompt_tokens, answer.completion_tokens, answer.finish_reason) == (4, 36, "length")
    with pytest.raises(snugfit.InputError, match="The prompt has 51 tokens, and the context holds 40"):
        model.generate("a" * 50)


def test_a_fused_block_that_disagrees_is_not_used(compressed, model, monkeypatch, caplog):
    expected = model.logits(random_ids(20))
    monkeypatch.setattr(PackedBlock, "__call__", lambda self, hidden, *_: hidden)
    assert relative_error(snugfit.load(compressed, device="cpu").logits(random_ids(20)), expected) < 0.02
    assert "model.layers.1 runs unfused" in caplog.text


def test_a_nan_on_the_fast_path_is_named_and_never_sampled(compressed, tmp_path):
    copy = shutil.copytree(compressed, tmp_path / "copy")
    edit_tensors(copy, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight_scale"][3].fill_(torch.nan))
    with pytest.raises(snugfit.NumericalError, match=r"model\.layers\.1\.mlp\.up_proj gave NaN"):
        snugfit.load(copy).chat(HI)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.logits(torch.tensor([[264]])),
        lambda model: model.logits(torch.tensor([1, 2])),
        lambda model: model.logits(torch.tensor([[1]]), pixel_values=torch.zeros(1)),
        lambda model: model.chat("Hi"),
        lambda model: model.generate(HI),
        lambda model: model.generate("a", max_tokens=0),
        lambda model: model.generate("a", temperature=-1),
        lambda model: model.generate("a", top_p=0),
    ],
)
def test_bad_arguments_are_refused(model, call):
    with pytest.raises(snugfit.InputError):
        call(model)
