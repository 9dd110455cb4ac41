"""What `compress` writes, keeps and refuses."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

import snugfit
from tests.helpers.tiny import (
    QUICK,
    edit_json,
    edit_tensors,
    make_model,
    random_ids,
    relative_error,
    stock_logits,
    tensors_of,
    write_jsonl,
)

RTN = {"algorithm": "rtn", "progress": False}
IDS = random_ids(40)


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_stock_agrees(out):
    assert relative_error(snugfit.load(out, dtype="float32").logits(IDS), stock_logits(out, IDS)) < 1e-4


@pytest.mark.slow
def test_calibration_beats_rounding_and_the_report_counts_the_files(llama, out, tmp_path):
    report = snugfit.compress(llama, out, samples=16, seq_len=128, progress=False)
    assert report.kl < 0.8 * snugfit.compress(llama, tmp_path / "rtn", **RTN).kl
    assert report.bytes == sum(tensor.nbytes for tensor in tensors_of(out).values())
    assert report.bits_per_weight == pytest.approx(4 + 16 / 128, abs=0.01)
    assert (report.calibration_tokens, report.fallbacks) == (16 * 128, {})


@pytest.mark.slow
def test_the_same_seed_gives_the_same_bytes(llama, compressed, out):
    snugfit.compress(llama, out, group_size=32, **QUICK)
    assert files_of(out)["model.safetensors"] == files_of(compressed)["model.safetensors"]
    snugfit.compress(llama, out, group_size=32, seed=1, overwrite=True, **QUICK)
    assert files_of(out)["model.safetensors"] != files_of(compressed)["model.safetensors"]


@pytest.mark.slow
def test_all_that_is_not_quantized_arrives_unchanged(tmp_path, out, caplog):
    source = make_model(tmp_path / "source", "gemma3")
    (source / "notes").mkdir()
    extra = {"preprocessor_config.json": b"{ }\r\n", "notes/unknown.bin": bytes(range(256)), ".gitattributes": b"*"}
    for name, content in (extra | {"pytorch_model.bin": b"the same weights again"}).items():
        (source / name).write_bytes(content)
    unknown = {"mtp.mask": torch.tensor([-torch.inf, 0]), "mtp.flags": torch.tensor([True]), "mtp.none": torch.empty(0)}
    edit_tensors(source, lambda tensors: tensors.update(unknown))
    edit_json(source / "config.json", unknown_key={"kept": [1]})
    before = files_of(source)

    assert snugfit.compress(source, out, copy=["notes", ".gitattributes"], **QUICK).passed

    after = files_of(out)
    assert files_of(source) == before
    added = {"snugfit.json", "snugfit-report.html", "README.md"}
    assert after.keys() ^ before.keys() == {"pytorch_model.bin", *added}
    assert "Leaving out what the model does not need: pytorch_model.bin" in caplog.text
    assert {name for name in after if after[name] != before.get(name)} == {"config.json", "model.safetensors", *added}
    config = json.loads(after["config.json"])
    del config["quantization_config"]
    assert config == json.loads(before["config.json"])
    written = tensors_of(out)
    for name, tensor in tensors_of(source).items():
        if "language_model" in name and name.endswith("_proj.weight"):
            assert f"{name}_packed" in written and name not in written
        else:
            assert written[name].dtype == tensor.dtype and torch.equal(written[name], tensor)


def test_a_link_that_leaves_the_folder_is_not_followed(source, out, tmp_path, fails_before_output):
    (tmp_path / "private").write_text("secret")
    (source / "README.md").symlink_to(tmp_path / "private")
    with pytest.raises(snugfit.InputError, match=r"README\.md is a link to .* outside the model's folder"):
        snugfit.compress(source, out)


@pytest.mark.slow
@pytest.mark.parametrize("quantize_embedding", [False, True])
def test_tied_embeddings_are_stored_once(tmp_path, out, caplog, quantize_embedding):
    source = make_model(tmp_path / "tied", tie_word_embeddings=True)
    report = snugfit.compress(source, out, scheme="W8A16", quantize_embedding=quantize_embedding, **QUICK)
    stored = [name for name, tensor in tensors_of(out).items() if len(tensor) == 264 and "scale" not in name]
    assert stored == ["model.embed_tokens.weight_packed" if quantize_embedding else "model.embed_tokens.weight"]
    assert report.passed
    assert relative_error(snugfit.load(out).logits(IDS), stock_logits(source, IDS)) < 0.04
    if quantize_embedding:
        assert "transformers does not load a quantized embedding" in caplog.text
    else:
        assert_stock_agrees(out)


def test_a_group_size_that_does_not_divide_steps_down(tmp_path, out, caplog):
    report = snugfit.compress(make_model(tmp_path / "source", intermediate_size=192), out, group_size=128, **QUICK)
    assert (report.passed, report.group_size) == (True, 64)
    assert "Groups of 128 do not divide rows of 192, so groups of 64 are used" in caplog.text
    assert_stock_agrees(out)


@pytest.mark.slow
def test_rows_that_no_group_divides_stay_in_float_or_take_one_scale(tmp_path, out, caplog):
    source = make_model(tmp_path / "source", intermediate_size=200)
    down = "model.layers.0.mlp.down_proj.weight"
    assert snugfit.compress(source, out, group_size=128, **QUICK).passed
    assert "2 layers, such as model.layers.0.mlp.down_proj, stay in float" in caplog.text
    assert torch.equal(tensors_of(out)[down], tensors_of(source)[down])
    assert_stock_agrees(out)
    assert snugfit.compress(source, out, group_size=-1, overwrite=True, **QUICK).passed
    assert tensors_of(out)[f"{down}_scale"].shape == (128, 1)
    assert_stock_agrees(out)
    assert relative_error(snugfit.load(out).logits(IDS), stock_logits(out, IDS)) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "in_float", "note"),
    [
        ("model.layers.0", 7, None),
        ("re:.*down_proj$", 2, None),
        ("*.1.mlp.*", 3, None),
        ("lm_head", 0, None),
        ("k_proj", 2, "vLLM will not load this"),
        ("proj", 0, "The pattern proj matches no layer"),
    ],
)
def test_ignored_layers_stay_in_float(llama, out, caplog, pattern, in_float, note):
    assert snugfit.compress(llama, out, ignore=pattern, **QUICK).passed
    assert sum(name.endswith("_proj.weight") for name in tensors_of(out)) == in_float
    if note:
        assert note in caplog.text
    else:
        assert not caplog.text
    assert_stock_agrees(out)


def test_zero_rows_dead_channels_and_a_dead_layer_are_survived_and_listed(source, out):
    def kill(tensors):
        tensors["model.layers.0.self_attn.o_proj.weight"][3] = 0
        tensors["model.layers.0.mlp.down_proj.weight"][:, :128] = 0
        tensors["model.layers.0.input_layernorm.weight"][:9] = 0
        tensors["model.layers.1.mlp.up_proj.weight"].zero_()

    edit_tensors(source, kill)
    report = snugfit.compress(source, out, **QUICK)
    assert report.passed
    assert list(report.fallbacks) == ["model.layers.1.mlp.down_proj"]
    assert all(tensor.isfinite().all() for tensor in tensors_of(out).values())
    assert (tensors_of(out)["model.layers.0.self_attn.o_proj.weight_packed"][3].view(torch.uint8) == 0x88).all()


def test_one_sample_of_five_tokens_lists_every_layer(llama, out, tmp_path, caplog):
    report = snugfit.compress(llama, out, data=write_jsonl(tmp_path / "one.jsonl", [{"text": "four"}]), progress=False)
    assert (report.passed, report.calibration_tokens, len(report.fallbacks)) == (True, 5, 14)
    assert "gives only 1 of 64 samples, 5 tokens in all" in caplog.text


def test_an_infinite_activation_is_named_as_the_cause(source, out, tmp_path):
    def overflow(tensors):
        tensors["model.layers.1.mlp.gate_proj.weight"].mul_(1e25)
        tensors["model.layers.1.mlp.up_proj.weight"].mul_(1e25)

    edit_tensors(source, overflow)
    with pytest.raises(snugfit.NumericalError, match=r"activations at model\.layers\.1\.mlp\.down_proj are not finite"):
        snugfit.compress(source, out, data=write_jsonl(tmp_path / "d.jsonl", [{"text": "some text"}]), progress=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["d.jsonl", "source"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "W5A5"}, "--scheme W5A5 is not known"),
        ({"algorithm": "magic"}, "--algorithm magic is not known"),
        ({"group_size": 0}, "--group-size 0"),
        ({"scheme": "NVFP4", "group_size": 32}, "--group-size does not apply to NVFP4"),
        ({"scheme": "none"}, "leaves nothing to do"),
        ({"scheme": "FP8", "format": "gptq"}, "gptq does not take FP8"),
        ({"group_size": 8, "engine": "vllm"}, "Groups must be a multiple of 16"),
        ({"sparsity": "4:8"}, "only 2:4"),
        ({"smoothing": 2}, "--smoothing 2"),
        ({"kv_cache_dtype": "int4"}, "only for fp8"),
        ({"kv_cache_dtype": "fp8", "format": "awq"}, "with KV cache scales"),
        ({"bits": 2.05, "engine": "vllm"}, "the least that vllm takes is 2.1"),
        ({"bits": 4.5, "format": "gptq"}, "only compressed-tensors and gguf hold"),
        ({"bits": 4.5, "scheme": "FP8"}, "cannot go with FP8"),
        ({"bits": 4.5, "recipe": "r.yaml"}, "--bits cannot go with --recipe"),
        ({"recipe": "absent.yaml"}, "absent.yaml: No such file"),
        ({"max_memory": "lots"}, "--max-memory lots"),
        ({"quantize_vision": True}, "does not run a vision encoder"),
        ({"samples": 0}, "--samples must be"),
        ({"seq_len": 1}, "--seq-len must be"),
        ({"device": "cuda:99"}, "--device cuda:99"),
        ({"ignore": "re:("}, "not a valid pattern"),
        ({"ignore": "re:.*"}, "No layer is left"),
        ({"data": "absent.jsonl"}, "absent.jsonl"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(llama, out, fails_before_output, options, message):
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.compress(llama, out, **options)


def test_too_little_disk_is_found_before_any_work(llama, out, fails_before_output, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20))
    with pytest.raises(snugfit.DoesNotFitError, match=r"of disk, and 1\.0 MiB is free"):
        snugfit.compress(llama, out)


def test_the_source_is_never_the_output(source, out, fails_before_output):
    for target in (source, source / "nested", source.parent):
        with pytest.raises(snugfit.InputError, match=r"source model's folder|would replace"):
            snugfit.compress(source, target, overwrite=True)


def test_nothing_is_overwritten_unless_asked(llama, out):
    shutil.copytree(llama, out)
    (out / "mine.txt").touch()
    with pytest.raises(snugfit.InputError, match="--overwrite"):
        snugfit.compress(llama, out, **RTN)
    assert snugfit.compress(llama, out, overwrite=True, **RTN).passed
    assert (out / "mine.txt").exists()
    with pytest.raises(snugfit.InputError, match="holds no checkpoint"):
        snugfit.compress(llama, out.parent, overwrite=True, **RTN)


def test_an_index_keeps_engines_from_loading_other_safetensors_files(source, out):
    shutil.copy(source / "model.safetensors", source / "adapter.safetensors")
    snugfit.compress(source, out, copy="adapter.safetensors", **RTN)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {"model.safetensors"}


def test_a_model_with_no_tokenizer_is_verified_on_random_tokens(source, out, caplog):
    (source / "tokenizer.json").unlink()
    assert snugfit.compress(source, out, **QUICK).passed
    assert "random tokens are used" in caplog.text
