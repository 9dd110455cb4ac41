"""Speculative decoding gives the very tokens that plain decoding gives, in fewer steps."""

import json
import random
from unittest import mock

import pytest

import snugfit
from snugfit.engine.page_pool import PagePool
from snugfit.engine.prompt_lookup import PromptLookup
from snugfit.engine.sequence import Sequence
from tests.helpers.layer_kinds import make_kind
from tests.helpers.tiny import FAMILIES, make_model, random_ids

PROMPTS = ["abc " * 30, "x", "some words, " * 45]


def generate_and_count_steps(model, **options):
    engine = model._engine
    with mock.patch.object(engine, "step", wraps=engine.step) as step:
        answers = model.generate(PROMPTS, max_tokens=70, ignore_eos=True, **options)
    return [answer.token_ids for answer in answers], step.call_count


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_k": 3, "seed": 1, "repetition_penalty": 1.1}])
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_draft_tokens_change_no_token(llama, compressed, sampling, dtype):
    plain = snugfit.load(llama, dtype=dtype, load_in_8bit=True, speculate=0)
    expected, plain_steps = generate_and_count_steps(plain, **sampling)
    for options in ({"speculate": 5}, {"draft_model": compressed}):
        model = snugfit.load(llama, dtype=dtype, load_in_8bit=True, **options)
        tokens, steps = generate_and_count_steps(model, **sampling)
        assert tokens == expected
        if sampling and "speculate" in options:  # sampled text need not repeat an n-gram
            assert steps <= plain_steps
        else:
            assert steps < plain_steps


@pytest.mark.slow
def test_a_model_that_drafts_for_itself_is_always_right_even_with_sliding_windows_and_a_full_kv_cache(tmp_path):
    make_model(tmp_path, "gemma2", **FAMILIES["gemma2"])
    expected, _ = generate_and_count_steps(snugfit.load(tmp_path, dtype="float32"))
    model = snugfit.load(tmp_path, dtype="float32", draft_model=tmp_path, speculate=4, max_num_seqs=16)
    tokens, steps = generate_and_count_steps(model)
    assert tokens == expected
    assert steps <= 2 + 70 // 5

    model._engine.scheduler.pool = PagePool(23)
    tokens, _ = generate_and_count_steps(model)
    assert tokens == expected


def test_the_plan_counts_the_draft(llama, compressed):
    target = snugfit.plan(llama).devices[0]
    both = snugfit.plan(llama, draft_model=compressed).devices[0]
    draft = snugfit.plan(compressed).devices[0]
    assert both["cache_bytes"] == 2 * target["cache_bytes"]
    assert both["weights_bytes"] - target["weights_bytes"] >= draft["weights_bytes"]


def test_a_draft_with_another_vocabulary_is_refused(llama, tmp_path):
    with pytest.raises(snugfit.InputError, match="same tokenizer"):
        snugfit.load(llama, draft_model=make_model(tmp_path, vocab_size=512))


@pytest.mark.parametrize(
    ("tokens", "draft_tokens"),
    [([1, 2, 3, 4, 9, 3, 4, 8, 1, 2, 3, 4], [9, 3, 4]), ([5, 6, 5, 6], [5, 6, 5]), ([1, 2, 3], []), ([1], [])],
)
def test_the_longest_match_gives_the_draft_tokens(tokens, draft_tokens):
    assert PromptLookup().propose(tokens, 3) == draft_tokens


def drafted_and_accepted(prompt, answer):
    """Decodes `answer` as the engine would, and counts the draft tokens and those that were right."""
    lookup = PromptLookup()
    tokens = list(prompt)
    whole = prompt + answer
    drafted = 0
    accepted = 0
    while len(tokens) < len(whole):
        draft_tokens = lookup.propose(tokens, 15, min_probability=0.2)
        right = len(draft_tokens)
        while draft_tokens[:right] != whole[len(tokens) : len(tokens) + right]:
            right -= 1
        drafted += len(draft_tokens)
        accepted += right
        tokens = whole[: len(tokens) + right + 1]
    return drafted, accepted


def test_lookup_drafts_a_copy_and_soon_stops_where_matches_do_not_go_on():
    rng = random.Random(0)
    text = rng.choices(range(1000), k=600)
    drafted, accepted = drafted_and_accepted(text, [*text[:300], 1000, *text[310:]])
    assert accepted > max(500, 0.9 * drafted)
    # With so few kinds of token nearly every step has a match, and one in 16 goes on.
    drafted, _ = drafted_and_accepted(rng.choices(range(16), k=600), rng.choices(range(16), k=600))
    assert drafted < 120


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_k": 2, "seed": 1}])
def test_a_quantized_model_on_a_cpu_drafts_by_default_and_gives_the_same_tokens(compressed, sampling):
    expected, plain_steps = generate_and_count_steps(snugfit.load(compressed, speculate=0), **sampling)
    tokens, steps = generate_and_count_steps(snugfit.load(compressed), **sampling)
    assert tokens == expected
    assert plain_steps >= 70
    assert steps <= plain_steps
    if not sampling:
        assert steps < plain_steps


@pytest.mark.slow
def test_bench_reports_each_speed_within_its_range(cli, compressed):
    flags = ["--prompt-tokens", 40, "--decode-tokens", 5, "--max-num-seqs", 3]
    speed = json.loads(cli("bench", compressed, *flags, "--json").out)
    assert all(0 < low <= speed[key] <= high for key, (low, high) in speed["ranges"].items())
    assert set(speed["ranges"]) == {"prompt_tps", "decode_tps", "batch_tps"}
    assert speed["bandwidth_share"] > 0
    assert "the context holds 1,024" in cli("bench", compressed, "--prompt-tokens", 2000).err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Mamba-2", "gated delta net", "convolution"])
def test_rejected_draft_tokens_leave_no_trace_in_a_state_or_its_snapshots(tmp_path, kind, monkeypatch):
    """Each draft is right for its first 0 to 5 tokens. The second prompt goes on from a snapshot in the answer."""
    make_kind(tmp_path, kind)
    prompt = random_ids(20)[0].tolist()

    def chat(model):
        first = Sequence(list(prompt), 60)
        model._engine.complete([first])
        second = Sequence([*first.tokens, 5, 6], 12)
        model._engine.complete([second])
        assert second.num_cached_tokens == 64
        return second.tokens

    expected = chat(snugfit.load(tmp_path, load_in_8bit=True, device="cpu", speculate=0))

    def propose(lookup, tokens, count, min_probability):
        right = expected[len(tokens) :][: len(tokens) % 7]
        return [*right, *[7] * count][:count]

    monkeypatch.setattr(PromptLookup, "propose", propose)
    model = snugfit.load(tmp_path, load_in_8bit=True, device="cpu", speculate=5)
    with mock.patch.object(model._engine, "step", wraps=model._engine.step) as step:
        assert chat(model) == expected
    assert step.call_count < 60
