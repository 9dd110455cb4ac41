"""Speculative decoding gives the very tokens that plain decoding gives, in fewer steps."""

import json

import pytest

import snugfit
from snugfit.engine.page_pool import PagePool
from snugfit.engine.speculative import ngram_lookup
from tests.helpers.tiny import FAMILIES, make_model

PROMPTS = ["abc " * 30, "x", "some words, " * 45]


def counted(model, **options):
    steps, step = [], model._engine.step
    model._engine.step = lambda: steps.append(1) or step()
    return [answer.token_ids for answer in model.generate(PROMPTS, max_tokens=70, ignore_eos=True, **options)], len(
        steps
    )


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_k": 3, "seed": 1, "repetition_penalty": 1.1}])
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_guesses_change_no_token(llama, compressed, sampling, dtype):
    expected, steps = counted(snugfit.load(llama, dtype=dtype, load_in_8bit=True), **sampling)
    for options in ({"speculate": 5}, {"draft_model": compressed}):
        tokens, fewer = counted(snugfit.load(llama, dtype=dtype, load_in_8bit=True, **options), **sampling)
        assert tokens == expected and fewer < steps + (bool(sampling) and "speculate" in options)


def test_a_model_that_drafts_for_itself_is_always_right_even_with_rings_and_a_full_cache(tmp_path):
    make_model(tmp_path, "gemma2", **FAMILIES["gemma2"])
    expected, _ = counted(snugfit.load(tmp_path, dtype="float32"))
    model = snugfit.load(tmp_path, dtype="float32", draft_model=tmp_path, speculate=4, max_num_seqs=16)
    tokens, steps = counted(model)
    assert tokens == expected and steps <= 2 + 70 // 5
    model._engine.scheduler.pool = PagePool(23)
    assert counted(model)[0] == expected


def test_the_plan_counts_the_draft(llama, compressed):
    alone, both, own = (
        snugfit.plan(*p, **o).devices[0]
        for p, o in [([llama], {}), ([llama], {"draft_model": compressed}), ([compressed], {})]
    )
    assert both["cache_bytes"] == 2 * alone["cache_bytes"]
    assert both["weights_bytes"] - alone["weights_bytes"] >= own["weights_bytes"]


def test_a_draft_with_another_vocabulary_is_refused(llama, tmp_path):
    with pytest.raises(snugfit.InputError, match="same tokenizer"):
        snugfit.load(llama, draft_model=make_model(tmp_path, vocab_size=512))


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [([1, 2, 3, 4, 9, 3, 4, 8, 1, 2, 3, 4], [9, 3, 4]), ([5, 6, 5, 6], [5, 6, 5]), ([1, 2, 3], []), ([1], [])],
)
def test_the_longest_match_gives_the_guess(tokens, guess):
    assert ngram_lookup(tokens, 3) == guess


def test_bench_reports_each_speed_within_its_range(cli, compressed):
    flags = ["--prompt-tokens", 40, "--decode-tokens", 5, "--max-num-seqs", 3]
    speed = json.loads(cli("bench", compressed, *flags, "--json").out)
    assert all(0 < low <= speed[key] <= high for key, (low, high) in speed["ranges"].items())
    assert set(speed["ranges"]) == {"prompt_tps", "decode_tps", "batch_tps"} and speed["bandwidth_share"] > 0
    assert "the context holds 1,024" in cli("bench", compressed, "--prompt-tokens", 2000).err
