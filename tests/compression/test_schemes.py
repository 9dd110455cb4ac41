"""Each scheme from source to files, judged by stock transformers and the compressed-tensors library."""

import json

import pytest
import torch
import transformers

import snugfit
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.reader import Checkpoint
from snugfit.evaluation.verification.text import built_in_windows
from snugfit.quantization.pruning import is_pruned
from tests.helpers.foreign import to_gptq, weights_of
from tests.helpers.routing import ids_without_router_ties
from tests.helpers.tiny import (
    FAMILIES,
    QUICK,
    edit_tensors,
    make_model,
    random_ids,
    relative_error,
    stock_logits,
    tensors_of,
)

IDS = random_ids(40)
BITS = {
    "W2A16": 2.125,
    "W3A16": 3.125,
    "W4A16_ASYM": 4.156,
    "W6A16": 6.125,
    "W4A8": 4.125,
    "W8A8": 8.11,
    "FP8": 8.0,
    "FP8_DYNAMIC": 8.11,
    "FP8_BLOCK": 8.0,
    "NVFP4A16": 4.5,
    "NVFP4": 4.5,
    "MXFP4A16": 4.25,
    "MXFP4": 4.25,
}


def unpacked(folder):
    """It rounds activations as the config says."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.hf_quantizer.compressor.decompress_model(model)
    return torch.nn.Module.float(model)


@torch.no_grad()
def library_kl(source, out):
    model = unpacked(out)
    windows = built_in_windows(MetaModel(Checkpoint(source)))
    original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    total = 0.0
    for window in windows:
        ids = torch.tensor([window])
        expected = original(ids).logits.log_softmax(-1)
        actual = model(ids).logits.log_softmax(-1)
        total += (expected.exp() * (expected - actual)).sum().item()
    return total / sum(map(len, windows))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", BITS)
def test_the_library_reads_the_same_weights_and_measures_the_kl_that_verification_does(llama, out, data, scheme):
    report = snugfit.compress(llama, out, scheme=scheme.lower(), data=data, **QUICK)
    assert (report.passed, report.scheme, report.fallbacks) == (True, scheme, {})
    assert report.bits_per_weight == pytest.approx(BITS[scheme], abs=0.02)
    theirs = unpacked(out).state_dict()
    for name, ours in weights_of(out).items():
        assert relative_error(theirs[name], ours) < (3e-3 if "NVFP4" in scheme else 1e-6)  # it unpacks FP4 to bf16
    assert snugfit.verify(out, against=llama, progress=False).kl == pytest.approx(library_kl(llama, out), rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "parts"), [("FP8", "weight_scale"), ("NVFP4", "weight_global_scale")])
def test_layers_that_engines_fuse_share_their_scales(llama, out, data, scheme, parts):
    snugfit.compress(llama, out, scheme=scheme, data=data, **QUICK)
    tensors = tensors_of(out)
    for part in (parts, parts.replace("weight", "input")):
        for fused in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
            assert len({tensors[f"model.layers.1.{name}_proj.{part}"].item() for name in fused}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "format"), [("FP8", "fp8"), ("FP8_BLOCK", "fp8"), ("W4A16_ASYM", "gptq")])
def test_other_formats_hold_the_schemes_that_they_can(llama, out, data, scheme, format):
    assert snugfit.compress(llama, out, scheme=scheme, format=format, data=data, **QUICK).passed
    assert (snugfit.inspect(out).format, snugfit.inspect(out).problems) == (format, [])


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["UNQUANTIZED", "W4A16", "W8A8", "FP8_DYNAMIC"])
def test_two_of_every_four_weights_are_zero_as_the_library_reads_them(llama, out, data, scheme):
    report = snugfit.compress(llama, out, scheme=scheme, sparsity="2:4", data=data, **QUICK)
    assert report.passed and snugfit.verify(out, against=llama, progress=False).passed
    model = unpacked(out) if report.schemes else transformers.AutoModelForCausalLM.from_pretrained(out)
    kept = [(w.view(-1, 4) != 0).sum(1).max() for name, w in model.state_dict().items() if name.endswith("proj.weight")]
    assert kept == [2] * 14


def test_cache_scales_cover_the_keys_and_verification_uses_them(llama, out, data):
    report = snugfit.compress(llama, out, scheme="W8A16", kv_cache_dtype="FP8", data=data, **QUICK)
    scheme = json.loads((out / "config.json").read_text())["quantization_config"]["kv_cache_scheme"]
    assert (report.passed, report.warnings, scheme["type"], scheme["num_bits"]) == (True, [], "float", 8)
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    layer = model(IDS, use_cache=True)["past_key_values"].layers[1]
    tensors = tensors_of(out)
    for letter, cached in (("k", layer.keys), ("v", layer.values)):
        assert 0.2 < cached.abs().max() / (448 * tensors[f"model.layers.1.self_attn.{letter}_scale"]) < 1
    (out / "snugfit.json").unlink()
    edit_tensors(out, lambda tensors: tensors["model.layers.0.self_attn.v_scale"].div_(100))
    assert not snugfit.verify(out, against=llama, progress=False).passed


def with_outliers(tensors):
    for name, tensor in tensors.items():
        if name.endswith(("input_layernorm.weight", "post_attention_layernorm.weight", "feedforward_layernorm.weight")):
            tensor[::40] += 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "llama", "phi3", "qwen2"])
def test_smoothing_with_rounding_off_keeps_the_logits(tmp_path, out, data, family):
    source = make_model(tmp_path / "source", family, torch.float32, **FAMILIES[family])
    edit_tensors(source, with_outliers)
    report = snugfit.compress(source, out, scheme="UNQUANTIZED", smoothing=0.8, data=data, **QUICK)
    assert (report.passed, report.fallbacks) == (True, {})
    before = tensors_of(source)
    after = tensors_of(out)
    assert all(not torch.equal(after[name], before[name]) for name in before if name.endswith("_proj.weight"))
    assert relative_error(stock_logits(out, IDS), stock_logits(source, IDS)) < 1e-5


@pytest.mark.slow
def test_a_fold_that_would_change_the_function_is_undone_and_listed(tmp_path, out, data):
    source = make_model(tmp_path / "source", "starcoder2", torch.float32)  # its MLP has no gate to fold through
    report = snugfit.compress(source, out, scheme="UNQUANTIZED", smoothing=0.8, data=data, **QUICK)
    assert list(report.fallbacks) == [f"model.layers.{index}.mlp.c_proj" for index in (0, 1)]
    assert relative_error(stock_logits(out, IDS), stock_logits(source, IDS)) < 1e-5


@pytest.mark.slow
def test_smoothing_reduces_the_error_of_int8_activations(source, out, data):
    def hide_outliers(tensors):
        for index in (0, 1):
            tensors[f"model.layers.{index}.post_attention_layernorm.weight"][::40] *= 32
            for name in ("gate", "up"):
                tensors[f"model.layers.{index}.mlp.{name}_proj.weight"][:, ::40] /= 32

    edit_tensors(source, hide_outliers)
    options = {"scheme": "W8A8", "data": data, "overwrite": True} | QUICK
    assert snugfit.compress(source, out, **options).kl < 0.3 * snugfit.compress(source, out, smoothing=0, **options).kl


def test_a_channel_that_is_massive_at_few_tokens_is_smoothed(source, out, data):
    def make_massive(tensors):
        tensors["model.embed_tokens.weight"][::40, 7] = 100

    edit_tensors(source, make_massive)
    snugfit.compress(source, out, scheme="W8A8", data=data, **QUICK)
    norm = "model.layers.0.input_layernorm.weight"
    divisors = tensors_of(source)[norm] / tensors_of(out)[norm]
    assert divisors[7] > 2.5 * divisors.median()


@pytest.mark.slow
@pytest.mark.parametrize("bits", [3.5, 4.5])
def test_bits_go_where_they_matter_within_the_size_and_what_the_engine_loads(source, out, data, bits):
    edit_tensors(source, lambda tensors: tensors["model.layers.1.self_attn.o_proj.weight"].mul_(12))
    report = snugfit.compress(source, out, bits=bits, data=data, **QUICK)
    chosen = {e.stem: e.scheme.bits for e in MetaModel(Checkpoint(out)).catalog.quantized}
    assert report.passed and bits - 0.1 < report.bits_per_weight <= bits
    assert set(chosen.values()) - {4, 8} and chosen["model.layers.1.self_attn.o_proj"] > bits
    assert snugfit.inspect(out).engines["vllm"]["ok"]
    assert relative_error(snugfit.load(out, dtype="float32").logits(IDS), stock_logits(out, IDS)) < 1e-4


def test_a_quantized_source_is_compressed_again_from_its_values(source, out, data):
    to_gptq(source, bits=8, shuffled=True)
    before = weights_of(source)
    report = snugfit.compress(source, out, ignore="model.layers.0", data=data, **QUICK)
    assert report.passed and report.schemes == {"int4, groups of 128": 7}
    assert not (out / "quantize_config.json").exists()
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(tensors_of(out)[name], before[name].bfloat16())
    assert relative_error(snugfit.load(out, dtype="float32").logits(IDS), stock_logits(out, IDS)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi3-gptq", "llama-fp8", "llama-bnb", "mixtral-awq"])
def test_other_tools_checkpoints_are_sources(shared, out, name):
    source = min(path for path in (shared / "checkpoints").glob(f"{name}*") if path.is_dir())
    report = snugfit.compress(source, out, scheme="W8A16", **QUICK)
    assert report.passed and snugfit.inspect(out).engines["vllm"]["ok"]
    ids = ids_without_router_ties(source, 40, margin=0.15)
    expected = snugfit.load(source, dtype="float32").logits(ids).log_softmax(-1)
    actual = snugfit.load(out, dtype="float32").logits(ids).log_softmax(-1)
    kl = (expected.exp() * (expected - actual)).sum(-1)
    assert kl.median() < 3e-4 and kl.max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "layer"), [("W8A8", "mlp.gate_proj"), ("W3A16", "self_attn.o_proj"), ("W3A16", "self_attn.k_proj")]
)
def test_only_the_spoiled_layer_is_named_though_scales_were_folded(source, out, data, scheme, layer):
    edit_tensors(source, with_outliers)
    assert snugfit.compress(source, out, scheme=scheme, smoothing=0.5, data=data, **QUICK).passed
    (out / "snugfit.json").unlink()
    edit_tensors(out, lambda tensors: tensors[f"model.layers.1.{layer}.weight_scale"].mul_(8))
    problems = snugfit.verify(out, against=source, progress=False).problems
    assert [problem.split()[0] for problem in problems if "is off by" in problem] == [f"model.layers.1.{layer}"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "fp8", "quantize_embedding": True}, "cannot go with the format fp8"),
        ({"scheme": "none", "sparsity": "2:4", "quantize_embedding": True}, "cannot go with UNQUANTIZED"),
        ({"bits": 4.5, "engine": "lmdeploy"}, "reads all layers in one scheme"),
        ({"scheme": "none", "sparsity": "2:4", "format": "bf16"}, "convert` writes bf16"),
    ],
)
def test_flags_that_could_have_no_effect_together_are_refused(llama, out, fails_before_output, options, message):
    with pytest.raises(snugfit.InputError, match=message):
        snugfit.compress(llama, out, **options)


def test_what_gguf_cannot_hold_is_refused_before_any_work(tmp_path, out, fails_before_output):
    source = make_model(tmp_path / "source", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    with pytest.raises(snugfit.InputError, match="dynamic rope scaling"):
        snugfit.compress(source, out, format="gguf")


@pytest.mark.slow
def test_a_sparse_source_stays_sparse(llama, out, tmp_path, data):
    sparse = tmp_path / "sparse"
    snugfit.compress(llama, sparse, scheme="UNQUANTIZED", sparsity="2:4", ignore="o_proj", data=data, **QUICK)
    assert snugfit.compress(sparse, out, scheme="W8A16", data=data, **QUICK).passed
    layers = {name: weight for name, weight in weights_of(out).items() if "_proj.weight" in name}
    pruned = {name for name, weight in layers.items() if is_pruned(weight)}
    assert pruned == {name for name in layers if "o_proj" not in name}


@pytest.mark.parametrize(("ranks", "warns"), [(2, False), (8, True)])
def test_heads_that_vllm_cannot_shard_are_named_before_any_work(llama, out, caplog, ranks, warns):
    snugfit.compress(llama, out, scheme="FP8_DYNAMIC", engine="vllm", tensor_parallel_size=ranks, dry_run=True)
    assert ("cannot shard 4 heads over" in caplog.text) == warns
