"""The convolution and recurrence, native and in Triton's interpreter, and the models that run on them."""

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu
from transformers.models.qwen3_5.modeling_qwen3_5 import causal_conv1d_forward, torch_recurrent_gated_delta_rule

import snugfit
from snugfit.architectures.dry_pass.mixer_kernels import has_mixer_kernels
from snugfit.architectures.dry_pass.trace import Call
from snugfit.kernels.cpu.kernels import CpuKernels, instruction_sets
from snugfit.kernels.triton.mixers import TritonMixers
from tests.helpers.layer_kinds import LAYER_KINDS
from tests.helpers.tiny import make_model, relative_error

every_isa = pytest.mark.parametrize("isa", [*instruction_sets(), "triton"])
STEPS = [(slice(0, 5), slice(0, 1)), (slice(5, 6), slice(1, 3)), (slice(6, 9), slice(3, 9))]  # of two sequences


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mixers_of(isa):
    return TritonMixers() if isa == "triton" else CpuKernels(isa).mixers


def in_steps(kernel, inputs, state_shape):
    """`inputs` begin with [2 sequences, tokens], and so does the result."""
    states = [torch.zeros(state_shape), torch.zeros(state_shape)]
    outputs = []
    for first, second in STEPS:
        lengths = [first.stop - first.start, second.stop - second.start]
        packed = [torch.cat([x[0, first], x[1, second]]) for x in inputs]
        outputs.append(kernel(lengths, states, *packed).split(lengths))
    return torch.stack([torch.cat(pieces) for pieces in zip(*outputs, strict=True)])


@every_isa
@pytest.mark.parametrize(("width", "has_silu"), [(1, False), (3, False), (4, True)])
def test_the_convolution_is_that_of_torch(isa, width, has_silu):
    x = torch.randn(2, 9, 301)
    weight = torch.randn(301, 1, width)
    bias = torch.randn(301) if has_silu else None

    def kernel(lengths, states, packed):
        return mixers_of(isa).convolve(lengths, states, packed, weight[:, 0].T, bias, has_silu)

    expected = conv1d(pad(x.mT, (width - 1, 0)), weight, bias, groups=301).mT
    torch.testing.assert_close(in_steps(kernel, [x], (width - 1, 301)), silu(expected) if has_silu else expected)


@every_isa
def test_the_gated_delta_rule_is_that_of_transformers(isa):
    query, key = torch.randn(2, 2, 9, 2, 24) / 5
    value = torch.randn(2, 9, 4, 83)
    decay, beta = torch.rand(2, 2, 9, 4)

    kernel = mixers_of(isa).recur
    expected, _ = torch_recurrent_gated_delta_rule(query, key, value, g=decay.log(), beta=beta)
    torch.testing.assert_close(in_steps(kernel, [query / 24**0.5, key, value, decay, beta], (4, 24, 83)), expected)


def test_a_state_that_native_code_would_misread_is_refused():
    for state in (torch.zeros(2, 7), torch.zeros(8, 2).T, torch.zeros(2, 8).half()):
        with pytest.raises(ValueError, match=r"expected float32|contiguous"):
            CpuKernels().mixers.convolve([1], [state], torch.ones(1, 8), torch.ones(3, 8), None, False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Mamba-2", "gated delta net", "convolution", "hybrid"])
def test_a_batch_on_the_native_mixers_gives_what_each_sequence_gives_alone(tmp_path, kind):
    model_type, config = LAYER_KINDS[kind]
    folder = make_model(tmp_path, model_type, **config)
    model = snugfit.load(folder, max_num_batched_tokens=16)
    assert "general" not in model.plan.paths
    assert not any("one sequence at a time" in sentence for sentence in model.plan.slow_paths)
    ids = torch.randint(3, 200, (1, 50))
    assert relative_error(model.logits(ids), snugfit.load(folder, dtype="float32").logits(ids)) < 0.03

    prompts = ["one two three " * 3, "x", "some other words"]
    options = {"max_tokens": 6, "ignore_eos": True}
    together = [answer.token_ids for answer in model.generate(prompts, **options)]
    assert together == [model.generate([prompt], **options)[0].token_ids for prompt in prompts]


class Mixer(torch.nn.Module):
    def __init__(self, after_convolution):
        super().__init__()
        self.conv = torch.nn.Conv1d(8, 8, 3, groups=8)
        self.after_convolution = after_convolution

    def forward(self, hidden):
        return self.after_convolution(causal_conv1d_forward(self.conv, hidden.mT, None, 0).mT)


def test_a_mixer_that_also_mixes_tokens_by_other_code_has_no_kernels():
    hidden = torch.randn(1, 5, 8)
    call = Call("mixer", (hidden,), {})
    assert has_mixer_kernels(Mixer(torch.tanh), call, hidden)
    assert not has_mixer_kernels(Mixer(lambda x: x + 1e-9 * x.cumsum(1)), call, hidden)


@pytest.mark.slow
def test_kernels_that_give_another_result_are_reported_and_not_used(tmp_path, monkeypatch):
    model_type, config = LAYER_KINDS["convolution"]
    folder = make_model(tmp_path, model_type, **config)
    monkeypatch.setattr("snugfit.kernels.cpu.mixers.NativeMixers.convolve", lambda self, lengths, states, x, *_: x)
    model = snugfit.load(folder)
    assert "conv takes one sequence at a time: its kernel gave another result." in model.plan.slow_paths
    ids = torch.randint(3, 200, (1, 20))
    assert relative_error(model.logits(ids), snugfit.load(folder, dtype="float32").logits(ids)) < 0.03


@pytest.mark.slow
def test_two_ranks_on_the_kernels_give_what_one_gives(tmp_path):
    model_type, config = LAYER_KINDS["gated delta net"]
    folder = make_model(tmp_path, model_type, **config)
    ids = torch.randint(3, 200, (1, 20))
    with snugfit.load(folder, tensor_parallel_size=2) as model:
        assert not any("one sequence at a time" in sentence for sentence in model.plan.slow_paths)
        assert relative_error(model.logits(ids), snugfit.load(folder).logits(ids)) < 0.03
