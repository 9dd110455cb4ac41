"""Layouts from other tools: each is read as it is stored, or refused with the cause."""

import json
import shutil

import bitsandbytes.functional as bnb
import pytest
import torch
from safetensors.torch import save_file

import snugfit
from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs.finite import non_finite_tensors
from snugfit.formats.layouts import Catalog
from tests.helpers.foreign import assert_same_weights, to_gptq, weights_of
from tests.helpers.tiny import (
    edit_json,
    edit_tensors,
    make_model,
    random_ids,
    relative_error,
    stock,
    stock_logits,
    tensors_of,
)

IDS = random_ids(30)
DOWN = "model.layers.0.mlp.down_proj"


def assert_runs_like(folder, floats):
    """Compares with stock transformers, on a copy that holds the same values as floats."""
    copy = shutil.copytree(folder, folder.with_name("floats"), ignore=shutil.ignore_patterns("*.pt", "*.safetensors"))
    save_file(floats, copy / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((copy / "config.json").read_text())
    config.pop("quantization_config", None)
    (copy / "config.json").write_text(json.dumps(config))
    expected = stock_logits(copy, IDS)
    assert relative_error(snugfit.load(folder, dtype="float32").logits(IDS), expected) < 1e-4
    return expected


@pytest.mark.slow
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("group", [32, 128, -1])
@pytest.mark.parametrize(("sym", "shuffled"), [(True, False), (True, True), (False, False), (False, True)])
def test_every_kind_of_gptq_opens(source, bits, group, sym, shuffled):
    floats = to_gptq(source, bits, group, sym, shuffled)
    assert_same_weights(weights_of(source), floats)
    assert relative_error(snugfit.load(source).logits(IDS), snugfit.load(source, dtype="float32").logits(IDS)) < 0.04


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
def test_a_label_that_contradicts_the_zero_points_is_reported_and_mended(source, out, stored, label):
    floats = to_gptq(source, stored=stored, label=label)
    assert_same_weights(weights_of(source), floats)
    found = snugfit.inspect(source)
    assert len(found.problems) == (0 if stored == label else 1)
    assert found.engines["vllm"]["ok"] == (stored == label)
    assert snugfit.verify(source, progress=False).passed == (stored == label)
    assert snugfit.convert(source, out, engine="vllm").lossless and not snugfit.inspect(out).problems
    assert_same_weights(weights_of(out), floats)


@pytest.mark.parametrize("config_file", ["quantize_config.json", None])
def test_an_old_folder_with_a_pt_file_opens(source, config_file):
    floats = to_gptq(source, sym=False)
    config = json.loads((source / "config.json").read_text())
    quantization = config.pop("quantization_config")
    old = {key: value for key, value in quantization.items() if key in ("bits", "group_size", "sym")}
    (source / "config.json").write_text(json.dumps(config))
    if config_file:
        (source / config_file).write_text(json.dumps(old))
    tensors = {name: tensor.clone() for name, tensor in tensors_of(source).items() if "g_idx" not in name}
    torch.save(tensors, source / "llama-4bit-32g.pt")
    (source / "model.safetensors").unlink()
    assert_runs_like(source, floats)
    assert "takes the weights for floats" in snugfit.inspect(source).engines["vllm"]["reason"]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_cannot_run_code(source, tmp_path):
    (source / "model.safetensors").unlink()
    torch.save({"weight": Payload(tmp_path / "ran")}, source / "pytorch_model.bin")
    with pytest.raises(snugfit.InputError, match="objects other than tensors"):
        snugfit.load(source)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("skipped", "loads"), [("layers.0.", True), ("k_proj", False)])
def test_layers_left_in_float_are_read_as_they_are_stored(source, skipped, loads):
    assert_runs_like(source, to_gptq(source, wanted=lambda name: skipped not in name))
    assert snugfit.inspect(source).engines["vllm"]["ok"] == loads


def test_an_moe_with_a_quantized_router_opens_and_is_written_with_a_float_one(tmp_path, out):
    source = make_model(tmp_path / "moe", "mixtral", num_local_experts=4, num_experts_per_tok=2)
    assert_runs_like(source, to_gptq(source))
    with pytest.raises(snugfit.InputError, match=r"(?s)routers.*--allow-lossy"):
        snugfit.convert(source, out, engine="vllm")
    snugfit.convert(source, out, engine="vllm", allow_lossy=True)
    assert "model.layers.0.block_sparse_moe.gate.weight" in tensors_of(out)


def test_experts_stacked_in_one_tensor_are_read(tmp_path):
    source = make_model(tmp_path / "moe", "mixtral", num_local_experts=3)
    stacked = {name: tensor.bfloat16() for name, tensor in stock(source).state_dict().items()}
    expected = weights_of(source)
    save_file(stacked, source / "model.safetensors")
    assert stacked["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    assert_same_weights(weights_of(source), expected)


@pytest.mark.parametrize(("kind", "nested", "storage"), [("nf4", True, torch.uint8), ("fp4", False, torch.bfloat16)])
def test_bitsandbytes_blocks_that_cross_rows_match_its_own_library(tmp_path, kind, nested, storage):
    source = make_model(tmp_path / "source", intermediate_size=200)
    floats = {}

    def quantize(tensors):
        floats.update({name: tensor.float() for name, tensor in tensors.items()})
        for name in [name for name in tensors if "_proj" in name]:
            packed, state = bnb.quantize_4bit(
                floats[name], quant_type=kind, compress_statistics=nested, quant_storage=storage
            )
            floats[name] = bnb.dequantize_4bit(packed, state)
            tensors[name] = packed
            tensors.update({f"{name}.{part}": value.clone() for part, value in state.as_dict(packed=True).items()})

    edit_tensors(source, quantize)
    edit_json(source / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    torch.testing.assert_close(weights_of(source), floats, rtol=1e-5, atol=1e-7)
    assert snugfit.verify(source, progress=False).passed


def test_nvfp4_experts_use_their_global_scale_and_a_stray_scale_is_an_error(tmp_path):
    source = make_model(tmp_path / "moe", "mixtral", num_local_experts=2)
    floats = {}
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def quantize(tensors):
        floats.update({name: tensor.float() for name, tensor in tensors.items()})
        for name in [name for name in tensors if ".experts." in name]:
            codes = torch.randint(16, tensors.pop(name).shape)
            scales = (torch.rand(len(codes), codes.shape[1] // 16) * 400).to(torch.float8_e4m3fn)
            floats[name] = values[codes] * scales.float().repeat_interleave(16, 1) / 2**14
            tensors[f"{name}_packed"] = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
            tensors[f"{name}_scale"] = scales
            tensors[f"{name}_global_scale"] = torch.tensor([2.0**14])

    edit_tensors(source, quantize)
    group = {"weights": {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}}
    edit_json(
        source / "config.json",
        quantization_config={"quant_method": "compressed-tensors", "config_groups": {"g": group}},
    )
    assert_runs_like(source, floats)
    stray = "model.layers.0.block_sparse_moe.experts.0.w1.weight_scale_2"
    edit_tensors(source, lambda tensors: tensors.update({stray: torch.ones(1)}))
    with pytest.raises(snugfit.InputError, match="weight_scale_2 is no part of any layout"):
        snugfit.load(source)


def test_auto_rounds_packing_stores_zero_points_as_they_are(source):
    floats = to_gptq(source, sym=False, stored="gptq_v2")
    config = {"quant_method": "auto-round", "packing_format": "auto_round", "bits": 4, "group_size": 32, "sym": False}
    edit_json(source / "config.json", quantization_config=config)
    assert_same_weights(weights_of(source), floats)


def as_compressed_tensors(folder, groups, **parts):
    def store(tensors):
        del tensors[f"{DOWN}.weight"]
        tensors.update({f"{DOWN}.{part}": tensor for part, tensor in parts.items()})

    edit_tensors(folder, store)
    config = {"quant_method": "compressed-tensors", "config_groups": {str(i): group for i, group in enumerate(groups)}}
    edit_json(folder / "config.json", quantization_config=config)


def test_three_bits_packed_ten_to_a_word_with_plain_zero_points(source):
    codes = torch.randint(8, (128, 260))
    zeros = torch.randint(-4, 4, (128, 1))
    scales = torch.rand(128, 1)
    packed = (codes.view(128, 26, 10) << torch.arange(0, 30, 3)).sum(2).int()
    group = {"weights": {"num_bits": 3, "strategy": "channel", "symmetric": False}}
    parts = {
        "weight_scale": scales,
        "weight_zero_point": zeros.to(torch.int8),
        "weight_shape": torch.tensor([128, 256]),
    }
    as_compressed_tensors(source, [group], weight_packed=packed, **parts)
    assert torch.equal(weights_of(source)[f"{DOWN}.weight"], (codes[:, :256] - 4 - zeros) * scales)


def test_the_group_that_names_a_layer_decides_and_its_activations_are_kept(source, out):
    levels = torch.randint(-128, 128, (128, 256), dtype=torch.int8)
    scales = torch.rand(128, 1)
    inputs = {"num_bits": 8, "type": "int", "symmetric": False, "dynamic": True, "strategy": "token"}
    narrow = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "channel"}}
    wide = {
        "targets": ["re:.*down_proj"],
        "weights": {"num_bits": 8, "strategy": "channel"},
        "input_activations": inputs,
    }
    as_compressed_tensors(source, [narrow, wide], weight=levels, weight_scale=scales)
    assert torch.equal(weights_of(source)[f"{DOWN}.weight"], levels * scales)
    snugfit.convert(source, out, format="compressed-tensors")
    written = json.loads((out / "config.json").read_text())["quantization_config"]["config_groups"]["group_0"]
    assert written["input_activations"] == inputs
    requantize_config(source, config_groups={"0": narrow})
    with pytest.raises(snugfit.InputError, match="values beyond the config's 4 bits"):
        snugfit.load(source)


def test_empty_input_activations_mean_that_none_are_quantized(source, out):
    levels = torch.randint(-128, 128, (128, 256), dtype=torch.int8)
    scales = torch.rand(128, 1)
    group = {"weights": {"num_bits": 8, "strategy": "channel"}, "input_activations": {}}
    as_compressed_tensors(source, [group], weight=levels, weight_scale=scales)
    snugfit.convert(source, out, format="compressed-tensors")
    written = json.loads((out / "config.json").read_text())["quantization_config"]["config_groups"]["group_0"]
    assert written["input_activations"] is None


def test_a_bound_may_be_infinite_but_not_nan(source):
    added = {"a.input_min": -torch.inf, "a.input_max": torch.nan, "a.gain": torch.inf}
    edit_tensors(source, lambda tensors: tensors.update({name: torch.tensor(added[name]) for name in added}))
    catalog = Catalog(Checkpoint(source))
    assert set(non_finite_tensors(catalog.checkpoint, catalog.entries.values())) == {"a.input_max", "a.gain"}


def test_exponent_scales_on_fp8_are_refused_unless_it_is_mxfp8(source):
    group = {"weights": {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 64}}
    values = torch.ones(128, 256).to(torch.float8_e4m3fn)
    scales = torch.full((128, 4), 120, dtype=torch.uint8)
    as_compressed_tensors(source, [group], weight=values, weight_scale=scales)
    with pytest.raises(snugfit.InputError, match="weight_scale is U8"):
        snugfit.load(source)


def requantize_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=config | changes)


def drop_down_proj(tensors):
    for name in list(tensors):
        if DOWN in name:
            del tensors[name]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: requantize_config(f, bits=8), "the config says 8 bits in groups of 32, but the tensors hold 4"),
        (lambda f: requantize_config(f, group_size=128), "groups of 128, but the tensors hold 4 bits in groups of 32"),
        (lambda f: requantize_config(f, quant_method="awq"), "the config says awq, but the tensors are gptq"),
        (lambda f: requantize_config(f, quant_method="exl3"), "quantized by exl3 cannot be read"),
        (lambda f: requantize_config(f, checkpoint_format="marlin"), "in the marlin layout cannot be read"),
        (lambda f: edit_tensors(f, lambda t: t.pop(f"{DOWN}.qzeros")), f"{DOWN}.qzeros is missing"),
        (lambda f: edit_tensors(f, lambda t: t[f"{DOWN}.g_idx"][-1].fill_(99)), "groups that have no scale"),
        (lambda f: edit_tensors(f, drop_down_proj), f"{DOWN}.weight is missing"),
        (lambda f: edit_tensors(f, lambda t: t[f"{DOWN}.scales"][0].fill_(torch.nan)), "scales holds NaN"),
    ],
)
def test_bad_input_is_named_and_leaves_no_output(source, out, cli, spoil, message):
    to_gptq(source)
    spoil(source)
    result = cli("convert", source, out, "--format", "awq")
    assert (result.status, result.out) == (2, "") and message in result.err
    assert [path.name for path in out.parent.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda f: edit_json(f / "config.json", intermediate_size=512),
            "contradicts hidden_size and intermediate_size",
        ),
        (lambda f: edit_json(f / "config.json", num_hidden_layers=3), "num_hidden_layers is 3, but 2 are stored"),
        (lambda f: edit_tensors(f, lambda t: t.pop(f"{DOWN}.weight")), "Block 0 lacks mlp.down_proj.weight"),
    ],
)
def test_inspect_lists_what_contradicts_the_config(source, cli, spoil, message):
    spoil(source)
    result = cli("inspect", source)
    assert result.status == 1 and message in result.out and "vllm (0.36.0): NO" in result.out
