"""Sound checkpoints pass. Spoiled ones fail, and the layer is named."""

import json
import shutil

import pytest
import torch

import snugfit
from snugfit.compression import execution
from snugfit.conversion import destination
from tests.helpers.tiny import QUICK, edit_json, edit_tensors, make_model, write_jsonl

LAYERS = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


@pytest.fixture
def copy(compressed, tmp_path):
    return shutil.copytree(compressed, tmp_path / "copy")


@pytest.fixture
def unrecorded(copy):
    """As another tool would have written it: with no checksums to give the change away."""
    (copy / "snugfit.json").unlink()
    return copy


def verify(model, **options):
    return snugfit.verify(model, progress=False, **options)


def test_verify_repeats_the_verification_that_compress_recorded(compressed, llama):
    verdict = verify(compressed, against=llama)
    record = json.loads((compressed / "snugfit.json").read_text())
    assert verdict.passed and record["version"] == 1
    assert verdict.kl == pytest.approx(record["report"]["kl"])
    assert len(verdict.block_errors) == 2 and len(verdict.layer_errors) == 14


def test_a_model_is_at_no_distance_from_itself(llama, tmp_path):
    verdict = verify(llama, against=llama, data=write_jsonl(tmp_path / "d.jsonl", [{"text": "nine char"}]))
    assert (verdict.passed, verdict.tokens, verdict.kl, verdict.top1) == (True, 10, 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_one_scale_tensor_times_8_fails_and_its_layer_alone_is_named(unrecorded, llama, layer):
    edit_tensors(unrecorded, lambda tensors: tensors[f"model.layers.1.{layer}.weight_scale"].mul_(8))
    verdict = verify(unrecorded, against=llama)
    assert not verdict.passed
    assert [p.split()[0] for p in verdict.problems if "is off by" in p] == [f"model.layers.1.{layer}"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensors, stem: tensors[f"{stem}.weight_scale"].zero_(),
        lambda tensors, stem: tensors[f"{stem}.weight_scale"].abs_(),
        lambda tensors, stem: tensors[f"{stem}.weight_packed"].copy_(tensors[f"{stem}.weight_packed"].roll(1, 0)),
    ],
)
def test_other_kinds_of_damage_are_named(unrecorded, llama, spoil):
    edit_tensors(unrecorded, lambda tensors: spoil(tensors, "model.layers.0.mlp.up_proj"))
    assert verify(unrecorded, against=llama).problems[0].startswith("model.layers.0.mlp.up_proj is off by")


def test_damage_outside_the_linear_layers_is_placed(unrecorded, llama):
    edit_tensors(unrecorded, lambda tensors: tensors["model.layers.1.post_attention_layernorm.weight"].mul_(8))
    verdict = verify(unrecorded, against=llama)
    assert not verdict.passed and "model.layers.1" in verdict.problems[0]


def test_with_no_source_a_changed_tensor_is_found_by_its_checksum(copy):
    verdict = verify(copy)
    assert (verdict.passed, verdict.kl) == (True, None)
    edit_tensors(copy, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight_scale"].mul_(8))
    assert verify(copy).problems == [
        "model.layers.0.mlp.up_proj.weight_scale has changed or gone since compress verified it."
    ]


def test_a_nan_is_named_and_the_verdict_is_still_json(unrecorded, llama, cli):
    edit_tensors(unrecorded, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight_scale"][0].fill_(torch.nan))
    result = cli("verify", unrecorded, "--against", llama, "--json")
    verdict = json.loads(result.out)
    assert (result.status, verdict["passed"], verdict["kl"]) == (1, False, None)
    assert verdict["problems"][:2] == [
        "model.layers.1.mlp.up_proj.weight_scale holds NaN or infinity.",
        "model.layers.1.mlp.up_proj gives NaN or infinity.",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "part"), [("FP8_DYNAMIC", "weight"), ("NVFP4A16", "weight_scale")])
def test_a_nan_of_one_byte_is_named_and_not_converted(llama, tmp_path, out, cli, scheme, part):
    folder = tmp_path / "spoiled"
    name = f"model.layers.1.mlp.up_proj.{part}"
    snugfit.compress(llama, folder, scheme=scheme, **QUICK)
    edit_tensors(folder, lambda tensors: tensors[name][3, 1].fill_(-torch.nan))
    assert verify(folder).problems[0] == f"{name} holds NaN or infinity."
    (folder / "snugfit.json").unlink()  # its checksums would refuse the model first
    result = cli("convert", folder, out, "--format", "compressed-tensors")
    assert result.status == 2 and f"{name} holds NaN" in result.err


def test_compress_judges_the_files_and_not_what_it_meant_to_write(llama, out, cli, monkeypatch):
    def faulty_write(writer, tensors, write=destination.write_tensors):
        name = "model.layers.1.mlp.down_proj.weight_scale"
        if name in tensors:
            tensors = tensors | {name: tensors[name] * 8}
        write(writer, tensors)

    monkeypatch.setattr(destination, "write_tensors", faulty_write)
    result = cli("compress", llama, out, "--algorithm", "rtn")
    assert result.status == 1
    assert "FAILED" in result.out and "model.layers.1.mlp.down_proj is off by" in result.out
    assert "failed its verification" in verify(out).problems[0]
    (out / "earlier").touch()
    assert cli("compress", llama, out, "--algorithm", "rtn", "--overwrite").status == 1
    assert (out / "earlier").exists() and (out.with_name("out.failed") / "config.json").exists()


def test_an_interrupted_verification_keeps_the_model(llama, out, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(execution, "verify_loaded", interrupt)
        snugfit.compress(llama, out, **QUICK)
    assert not out.exists()
    report = snugfit.compress(llama, out, **QUICK)
    assert (report.passed, report.resumed_layers) == (True, 2)


def test_a_model_of_real_size_that_predicts_nothing_fails_on_its_own(tmp_path, monkeypatch, llama):
    assert "does not predict this text" in verify(llama).warnings[0]
    monkeypatch.setattr("snugfit.evaluation.verification.verdict._TOY_WEIGHTS", 1000)
    assert "does not predict this text" in verify(llama).problems[0]


def test_the_wrong_source_and_a_record_from_the_future_are_refused(copy, tmp_path):
    with pytest.raises(snugfit.InputError, match="is not the source of"):
        verify(copy, against=make_model(tmp_path / "other", intermediate_size=128))
    edit_json(copy / "snugfit.json", version=2)
    with pytest.raises(snugfit.InputError, match="Upgrade snugfit"):
        verify(copy)


@pytest.mark.slow
def test_float16_overflow_is_foretold_then_named_and_never_sampled(source, out, cli):
    def enlarge_one_channel(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][7] *= 1000
        tensors["model.layers.0.mlp.down_proj.weight"][:, 7] *= 5000

    edit_tensors(source, enlarge_one_channel)
    report = snugfit.compress(source, out, **QUICK)
    assert report.passed and report.fp16_headroom < 1
    assert "overflows float16" in report.warnings[0]
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    for dtype in ("auto", "bfloat16"):
        assert cli("run", out, "Hello there", "--max-tokens", 4, "--dtype", dtype).status == 0
    forced = cli("run", out, "Hello there", "--dtype", "float16")
    assert (forced.status, forced.out) == (1, "")
    assert "model.layers.0.mlp.down_proj overflows float16" in forced.err
