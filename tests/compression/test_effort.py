"""`--effort high`, and the correction of the residual stream that every effort has."""

from contextlib import nullcontext

import pytest
import torch

import snugfit
from snugfit.compression.calibration import backward, block
from snugfit.compression.calibration.output_hessians import OutputHessians
from snugfit.compression.cost import Memory, MemoryCost
from tests.compression.test_resume import stop_at, weights
from tests.helpers.layer_kinds import LAYER_KINDS, make_kind
from tests.helpers.tiny import FAMILIES, MOE_FAMILIES, QUICK, make_model, random_ids, stock, stock_logits, tensors_of

KEY_LAYERS = {"sinks": "k_proj", "shared KV": "k_proj", "attention residuals": "k_proj.linear"}


def kl_by_transformers(source, out):
    ids = torch.cat([random_ids(48, seed) for seed in range(16)])
    expected = stock_logits(source, ids).log_softmax(-1)
    actual = stock_logits(out, ids).log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1).mean()


def test_high_effort_loses_less_in_files_of_the_same_layout(llama, tmp_path, data):
    default = snugfit.compress(llama, tmp_path / "default", data=data, **QUICK)
    high = snugfit.compress(llama, tmp_path / "high", data=data, effort="HIGH", **QUICK)
    assert high.passed and high.bytes == default.bytes and high.calibration_tokens == 2 * default.calibration_tokens
    assert tensors_of(tmp_path / "high").keys() == tensors_of(tmp_path / "default").keys()
    assert kl_by_transformers(llama, tmp_path / "high") < 0.9 * kl_by_transformers(llama, tmp_path / "default")
    assert "--effort HIGH" in (tmp_path / "high/README.md").read_text()


@pytest.mark.parametrize("kind", KEY_LAYERS)
def test_output_hessians_are_those_of_the_gradients_in_transformers(tmp_path, out, data, monkeypatch, kind):
    source = make_kind(tmp_path / "source", kind)
    model = stock(source)
    layer = f"layers.0.self_attn.{KEY_LAYERS[kind]}"
    measured = {}
    measure = OutputHessians.measure

    def keeping(self, layerwise, *arguments):
        measure(self, layerwise, *arguments)
        measured["windows"] = [window for batch in layerwise.batches for window in batch.windows]
        measured["hessian"] = self.read(next(name for name in self.tasks if name.endswith(layer)), slice(0, None))

    monkeypatch.setattr(OutputHessians, "measure", keeping)
    monkeypatch.setattr(backward, "matmul_precision", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "multinomial", lambda probabilities, *_, **__: torch.full((len(probabilities), 1), 9))
    snugfit.compress(source, out, data=data, effort="high", group_size=32, **QUICK)

    outputs = []
    module = next(module for name, module in model.named_modules() if name.endswith(layer))
    module.register_forward_hook(lambda _, __, output: outputs.append(output))
    logits = model(torch.tensor(measured["windows"])).logits
    (gradients,) = torch.autograd.grad(-logits.log_softmax(-1)[..., 9].sum(), outputs)
    gradients = gradients.flatten(0, 1)
    expected = gradients.T @ (gradients / gradients.norm(dim=1, keepdim=True).clamp(min=1e-30))
    assert (measured["hessian"] - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "W8A8"},
        {"scheme": "FP8"},
        {"scheme": "FP8_BLOCK"},
        {"scheme": "NVFP4", "data": None},
        {"sparsity": "2:4", "scheme": "W4A16_ASYM"},
        {"bits": 4.5},
    ],
    ids=str,
)
def test_high_effort_goes_with_other_schemes(llama, out, data, options, caplog):
    report = snugfit.compress(llama, out, effort="high", **{"data": data} | options, **QUICK)
    assert report.passed and not report.fallbacks
    assert ("adds only samples" in caplog.text) == (options.get("scheme") == "FP8_BLOCK")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in LAYER_KINDS if kind not in KEY_LAYERS])
def test_gradients_pass_through_every_kind_of_layer(tmp_path, out, data, kind):
    source = make_kind(tmp_path / "source", kind)
    options = QUICK | {"samples": 4}
    assert snugfit.compress(source, out, effort="high", scheme="W8A16", group_size=32, data=data, **options).passed


def test_high_effort_is_refused_without_calibration_and_under_other_names(llama, out, cli, fails_before_output):
    assert "cannot go with --algorithm rtn" in cli("compress", llama, out, "--effort", "high", "--algorithm", "rtn").err
    assert "Choose default or high" in cli("compress", llama, out, "--effort", "max").err


def test_a_model_too_large_to_write_samples_is_calibrated_on_the_data_alone(llama, out, data, monkeypatch, caplog):
    peak = MemoryCost.peak
    monkeypatch.setattr(MemoryCost, "peak", lambda self, generator: Memory(2**60, 0) if generator else peak(self, None))
    options = {"data": data, "effort": "high"}
    assert snugfit.compress(llama, out, dry_run=True, **options, **QUICK).calibration_tokens == 8 * 48
    stop_at(monkeypatch, "block-2", llama, out, **options)
    assert "adds none of its own samples" in caplog.text
    monkeypatch.setattr(MemoryCost, "peak", peak)
    report = snugfit.compress(llama, out, **options, **QUICK)
    assert (report.passed, report.calibration_tokens, report.resumed_layers) == (True, 8 * 48, 1)


def test_the_backward_pass_gets_both_kinds_of_generated_window():
    windows = [[index % 2] * 16 for index in range(256)]
    chosen = backward.backward_windows(windows, tokens=1024)
    assert len(chosen) == 64 and 20 < sum(window[0] for window in chosen) < 44


@pytest.mark.slow
def test_output_hessians_are_measured_again_only_if_they_are_lost(llama, out, data, tmp_path, monkeypatch):
    options = {"data": data, "effort": "high"}
    stop_at(monkeypatch, "block-1", llama, out, **options)
    with pytest.raises(snugfit.InputError, match="differs from this one in: the method"):
        snugfit.compress(llama, out, data=data, **QUICK)
    with monkeypatch.context() as patch:
        patch.setattr(OutputHessians, "measure", lambda *_: pytest.fail("they were measured again"))
        stop_at(monkeypatch, "block-2", llama, out, **options)
    max((out.with_name(".out.partial") / "rank-0/output-hessians").iterdir()).write_bytes(b"cut")
    assert snugfit.compress(llama, out, **options, **QUICK).resumed_layers == 1
    snugfit.compress(llama, tmp_path / "unbroken", **options, **QUICK)
    assert weights(out) == weights(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {"self_attn": 1, "mlp": 1}),
        ("granite", {"self_attn": 0.5, "mlp": 0.5}),
        ("gemma2", {}),  # its sublayers' outputs pass through norms
        ("deepseek_v3", {"self_attn": 1, "mlp.experts": 1, "mlp.shared_experts": 1}),
    ],
)
def test_the_sublayers_that_add_to_the_residual_stream_are_found(tmp_path, out, data, monkeypatch, family, expected):
    found = []
    find = block.residual_factors

    def keeping(*arguments):
        found.append(find(*arguments))
        return found[-1]

    monkeypatch.setattr(block, "residual_factors", keeping)
    source = make_model(tmp_path / "source", family, **(FAMILIES | MOE_FAMILIES)[family])
    assert snugfit.compress(source, out, data=data, group_size=32, **QUICK).passed
    assert found[-1] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_correcting_the_residual_stream_lowers_the_error_of_the_last_block(tmp_path, data, monkeypatch):
    source = make_model(tmp_path / "source", "granite", num_hidden_layers=4, **FAMILIES["granite"])
    options = {"samples": 64, "seq_len": 64, "progress": False}
    snugfit.compress(source, tmp_path / "with", **options)
    monkeypatch.setattr(block, "residual_factors", lambda *_: {})
    snugfit.compress(source, tmp_path / "without", **options)
    assert kl_by_transformers(source, tmp_path / "with") < 0.97 * kl_by_transformers(source, tmp_path / "without")
