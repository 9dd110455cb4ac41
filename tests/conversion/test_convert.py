import json
import shutil
import tempfile
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import snugfit
from tests.helpers.foreign import assert_same_weights, to_gptq, weights_of
from tests.helpers.tiny import (
    QUICK,
    edit_json,
    edit_tensors,
    make_model,
    random_ids,
    relative_error,
    stock_logits,
    tensors_of,
)

IDS = random_ids(30)
DOWN = "model.layers.0.mlp.down_proj"


def convert(*paths, **options):
    return snugfit.convert(*paths, progress=False, **options)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    bits=st.sampled_from([2, 3, 4, 8]),
    group=st.sampled_from([32, 64, -1]),
    sym=st.booleans(),
    shuffled=st.booleans(),
    chain=st.lists(st.sampled_from(["gptq", "awq", "compressed-tensors", "vllm", "lmdeploy"]), min_size=1, max_size=4),
)
def test_a_chain_of_conversions_keeps_the_weights_or_is_refused(llama, bits, group, sym, shuffled, chain):
    with tempfile.TemporaryDirectory() as name:
        folder = shutil.copytree(llama, Path(name, "start"))
        floats = to_gptq(folder, bits, group, sym, shuffled)
        for index, target in enumerate(chain):
            out = Path(name, str(index))
            options = {"engine": target} if target in ("vllm", "lmdeploy") else {"format": target}
            try:
                done = convert(folder, out, **options)
            except snugfit.InputError as error:
                assert target not in ("gptq", "compressed-tensors")
                assert "--allow-lossy" in str(error) and not out.exists()
            else:
                assert done.lossless
                assert_same_weights(weights_of(out), floats)
                folder = out


def test_our_model_passes_through_every_integer_format_and_transformers_reads_the_end(compressed, tmp_path):
    folder = compressed
    for format in ("GPTQ", "awq", "compressed_tensors"):
        assert convert(folder, tmp_path / format, format=format).lossless
        folder = tmp_path / format
    assert relative_error(stock_logits(folder, IDS), stock_logits(compressed, IDS)) < 1e-6
    assert not (folder / "quantize_config.json").exists() and not (folder / "snugfit.json").exists()


def test_a_zero_point_of_0_survives_by_moving_to_gptq_v2(source, tmp_path):
    edit_tensors(source, lambda tensors: tensors[f"{DOWN}.weight"][3, :32].abs_())
    floats = to_gptq(source, sym=False, stored="gptq_v2")
    convert(source, tmp_path / "ct", format="compressed-tensors")
    assert relative_error(stock_logits(tmp_path / "ct", IDS), snugfit.load(source, dtype="float32").logits(IDS)) < 1e-4
    convert(tmp_path / "ct", tmp_path / "gptq", format="gptq")
    assert "gptq_v2" in (tmp_path / "gptq/config.json").read_text()
    assert_same_weights(weights_of(tmp_path / "gptq"), floats)


def test_scales_too_small_for_float16_are_a_loss(compressed, tmp_path, out):
    copy = shutil.copytree(compressed, tmp_path / "copy")
    (copy / "snugfit.json").unlink()
    edit_tensors(copy, lambda tensors: tensors[f"{DOWN}.weight_scale"][0, 0].fill_(1.3e-7))
    with pytest.raises(snugfit.InputError, match=f"scales are rounded to F16 .1 tensors, such as {DOWN}"):
        convert(copy, out, format="gptq")


@pytest.mark.parametrize(("format", "limit"), [("bf16", 0.02), ("fp8", 0.12), ("awq", 0.35)])
def test_a_lossy_step_says_so_first_and_stays_near(source, out, cli, format, limit):
    to_gptq(source, shuffled=True)
    refused = cli("convert", source, out, "--format", format)
    assert refused.status == 2 and "--allow-lossy" in refused.err and not out.exists()
    done = cli("convert", source, out, "--format", format, "--allow-lossy", "--json")
    assert '"lossless": false' in done.out and "Lossy: " in done.err and snugfit.inspect(out).format == format
    before = snugfit.load(source, dtype="float32").logits(IDS)
    after = snugfit.load(out, dtype="float32").logits(IDS)
    assert relative_error(after, before) < limit


def test_fp8_moves_between_its_two_formats_exactly(llama, tmp_path):
    convert(llama, tmp_path / "fp8", format="fp8", allow_lossy=True)
    assert convert(tmp_path / "fp8", tmp_path / "ct", format="compressed-tensors").lossless
    assert convert(tmp_path / "ct", tmp_path / "back", format="fp8").lossless
    assert_same_weights(weights_of(tmp_path / "back"), weights_of(tmp_path / "fp8"))
    assert relative_error(stock_logits(tmp_path / "ct", IDS), stock_logits(llama, IDS)) < 0.2


@pytest.mark.parametrize("shuffled", [False, True])
def test_split_phi3_layers_are_fused_exactly_unless_their_orders_differ(tmp_path, out, shuffled):
    def split(tensors):
        for name in [name for name in tensors if "gate_up_proj" in name]:
            for part, half in zip(("gate", "up"), tensors.pop(name).chunk(2), strict=True):
                tensors[name.replace("gate_up", part)] = half.clone()

    source = make_model(tmp_path / "phi3", "phi3")
    edit_tensors(source, split)
    to_gptq(source, bits=8, shuffled=shuffled)
    assert "stored split" in snugfit.inspect(source).engines["vllm"]["reason"]
    assert convert(source, out, format="gptq", allow_lossy=True).lossless != shuffled
    assert "model.layers.0.mlp.gate_up_proj.qweight" in tensors_of(out)
    torch.testing.assert_close(weights_of(out), weights_of(source), rtol=0, atol=0.002 if shuffled else 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "format", "group_size"),
    [
        ({"format": "gptq"}, "gptq", 128),
        ({"format": "AWQ"}, "awq", 128),
        ({"engine": "lmdeploy"}, "compressed-tensors", 128),
    ],
)
def test_compress_writes_other_formats(llama, out, options, format, group_size):
    report = snugfit.compress(llama, out, **options | QUICK)
    found = snugfit.inspect(out)
    assert (report.passed, report.group_size, found.format) == (True, group_size, format)
    assert found.engines["vllm"]["ok"] and found.engines["lmdeploy"]["ok"]
    assert found.bits_per_weight == pytest.approx(report.bits_per_weight)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"format": "awq", "scheme": "W8A16"}, "awq does not take W8A16"),
        ("llama", {"engine": "vllm", "group_size": 8}, "Groups must be a multiple of 16"),
        ("phi3", {"engine": "lmdeploy"}, "TurboMind does not run this architecture"),
        ("gemma2", {"format": "gguf"}, "its query_pre_attn_scalar is 256"),
    ],
)
def test_compress_refuses_what_the_target_would_not_load(tmp_path, out, fails_before_output, family, options, message):
    source = make_model(tmp_path / "source", family, head_dim=32)
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.compress(source, out, **options)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["W4A16", "W8A16"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_gguf_holds_the_same_weights_as_the_gguf_library_and_transformers_read_them(tmp_path, family, scheme):
    head_dim = 128 if family == "qwen3" else 32
    source = make_model(tmp_path / "source", family, dtype=torch.float16, head_dim=head_dim)
    file = tmp_path / "model.gguf"
    snugfit.compress(source, tmp_path / "ct", scheme=scheme, group_size=64, algorithm="rtn", progress=False)
    done = convert(tmp_path / "ct", file, engine="llama.cpp")
    assert (done.lossless, done.bytes) == (True, file.stat().st_size)
    down = next(tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == "blk.0.ffn_down.weight")
    assert down.tensor_type.name == f"Q{scheme[1]}_0"
    dequantized = torch.tensor(gguf.dequantize(down.data, down.tensor_type))
    assert torch.equal(dequantized, weights_of(tmp_path / "ct")[f"{DOWN}.weight"])
    (tmp_path / "alone").mkdir()
    file.rename(tmp_path / "alone/model.gguf")
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "alone", gguf_file="model.gguf", dtype=torch.float32
    )
    assert relative_error(reference(IDS).logits, stock_logits(tmp_path / "ct", IDS)) < 1e-4


def test_compress_writes_gguf_with_8_bit_ends(llama, out):
    report = snugfit.compress(llama, out, format="gguf", scheme="W4A16", **QUICK)
    assert (report.passed, report.group_size, report.bytes) == (True, 32, (out / "model.gguf").stat().st_size)
    assert sorted(path.name for path in out.iterdir()) == [
        "README.md",
        "model.gguf",
        "snugfit-report.html",
        "snugfit.json",
    ]
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(out / "model.gguf").tensors}
    assert [types[f"{name}.weight"] for name in ("token_embd", "output", "blk.1.attn_q")] == ["Q8_0", "Q8_0", "Q4_0"]


@pytest.mark.download
def test_a_hub_model_is_inspected_without_its_weights(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    found = snugfit.inspect("HuggingFaceTB/SmolVLM-256M-Instruct")
    assert (found.format, found.parameters) == ("bf16", 256_484_928)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 2**20
    assert "No files matched" not in caplog.text


def test_a_refresh_takes_the_sources_newer_files_and_keeps_the_weights(source, compressed, out, cli):
    (source / "chat_template.jinja").unlink()
    edit_json(source / "tokenizer_config.json", chat_template="NEW{{ messages[0].content }}")
    edit_json(source / "generation_config.json", eos_token_id=[2, 9])
    edit_json(source / "config.json", eos_token_id=9, rms_norm_eps=0.5)
    result = cli("convert", compressed, out, "--refresh-from", source)
    assert "generation_config.json, tokenizer_config.json" in result.err
    assert (out / "model.safetensors").read_bytes() == (compressed / "model.safetensors").read_bytes()
    assert (out / "generation_config.json").read_bytes() == (source / "generation_config.json").read_bytes()
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template.startswith("NEW")
    before = json.loads((compressed / "config.json").read_text())
    after = json.loads((out / "config.json").read_text())
    assert after == before | {"eos_token_id": 9} and snugfit.verify(out, progress=False).passed


def test_a_refresh_from_another_model_or_vocabulary_is_refused(source, compressed, out):
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary.update(a=vocabulary["b"], b=vocabulary["a"])
    (source / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(snugfit.InputError, match="has another vocabulary"):
        snugfit.convert(compressed, out, refresh_from=source)
    edit_json(source / "config.json", hidden_size=64)
    with pytest.raises(snugfit.InputError, match="is another model: its hidden_size is 64"):
        snugfit.convert(compressed, out, refresh_from=source)
