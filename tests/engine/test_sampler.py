import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from snugfit.engine.sampler import NON_FINITE, Sampler
from snugfit.engine.sampling_params import SamplingParams
from snugfit.engine.sequence import Sequence
from snugfit.kernels.transfers import Upload

CPU = torch.device("cpu")


def sample(logits, sequences):
    sampler = Sampler(len(sequences), logits.shape[1], CPU)
    upload = Upload(CPU)
    batch = sampler.prepare(dict(enumerate(sequences)), upload)
    upload.send()
    return sampler.sample(logits, batch, {}).wait()[0]


def draws(logits, sampling, count, prompt=(), answer=()):
    rng = random.Random(0)
    sequences = [Sequence(list(prompt), 9, sampling, rng=rng) for _ in range(count)]
    for sequence in sequences:
        sequence.tokens += answer
    return sample(logits.expand(count, -1), sequences)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (SamplingParams(1.0), [0.1, 0.6, 0.3]),
        (SamplingParams(0.5), [1 / 46, 36 / 46, 9 / 46]),
        (SamplingParams(1.0, top_k=2), [0, 2 / 3, 1 / 3]),
        (SamplingParams(1.0, top_p=0.7), [0, 2 / 3, 1 / 3]),
        (SamplingParams(1.0, top_p=0.5), [0, 1, 0]),
        (SamplingParams(1.0, min_p=0.2), [0, 2 / 3, 1 / 3]),
        (SamplingParams(0.0), [0, 1, 0]),
        (SamplingParams(0.0, logit_bias=((0, 2.0),)), [1, 0, 0]),
        (SamplingParams(0.0, presence_penalty=0.5), [0, 1, 0]),
        (SamplingParams(0.0, frequency_penalty=0.5), [0, 0, 1]),
        (SamplingParams(0.0, repetition_penalty=3.0), [0, 0, 1]),
    ],
)
def test_samples_follow_the_distribution(sampling, expected):
    counts = Counter(draws(torch.tensor([0.1, 0.6, 0.3]).log(), sampling, 3000, answer=[1, 1]))
    assert [counts[token] / 3000 for token in range(3)] == pytest.approx(expected, abs=0.025)


def test_a_wide_nucleus_is_not_truncated():
    assert 900 < max(draws(-torch.arange(2000) * 1e-6, SamplingParams(1.0, top_p=0.5), 200)) <= 1000


def test_the_filters_together_leave_transformers_distribution():
    logits = torch.randn(40, generator=torch.Generator().manual_seed(0)) * 2
    prompt = logits.topk(3).indices.tolist()
    steps = [RepetitionPenaltyLogitsProcessor(1.3), TemperatureLogitsWarper(0.9), MinPLogitsWarper(0.05)]
    expected = logits[None]
    for step in [*steps, TopKLogitsWarper(8), TopPLogitsWarper(0.8)]:
        expected = step(torch.tensor([prompt]), expected)
    sampling = SamplingParams(0.9, top_p=0.8, top_k=8, repetition_penalty=1.3, min_p=0.05)
    found = torch.tensor(draws(logits, sampling, 3000, prompt)).bincount(minlength=40) / 3000
    assert torch.equal(found > 0, expected[0].isfinite())
    assert (found - expected[0].softmax(0)).abs().max() < 0.025


PARAMS = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0, 0.7, 2]),
    top_p=st.sampled_from([1, 0.9, 0.2]),
    top_k=st.sampled_from([0, 1, 5, 10**6]),
    repetition_penalty=st.sampled_from([1, 2]),
    min_p=st.sampled_from([0, 0.1]),
    frequency_penalty=st.sampled_from([0, 1]),
    logit_bias=st.sampled_from([(), ((3, 4.0),)]),
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(PARAMS, min_size=2, max_size=8))
def test_a_rows_token_does_not_depend_on_the_other_rows(each_sampling):
    def sequences():
        return [Sequence([row], 9, sampling, rng=random.Random(row)) for row, sampling in enumerate(each_sampling)]

    logits = torch.randn(len(each_sampling), 600, generator=torch.Generator().manual_seed(0)) * 3
    alone = [sample(row[None], [sequence])[0] for row, sequence in zip(logits, sequences(), strict=True)]
    logits[0, 7] = torch.nan
    assert sample(logits, sequences()) == [NON_FINITE, *alone[1:]]
