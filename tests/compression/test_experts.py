"""MoE models, from source to answer."""

import pytest
import torch
import transformers

import snugfit
from tests.helpers.foreign import weights_of
from tests.helpers.routing import ids_without_router_ties, token_errors
from tests.helpers.tiny import (
    MOE_FAMILIES,
    QUICK,
    edit_tensors,
    make_model,
    random_ids,
    relative_error,
    stock_logits,
    tensors_of,
)

IDS = random_ids(40)
ROUTER = "model.layers.0.block_sparse_moe.gate.weight"


@pytest.mark.slow
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_every_expert_is_calibrated_and_routers_stay_float(tmp_path, out, data, family):
    source = make_model(tmp_path / "source", family, **MOE_FAMILIES[family])
    assert relative_error(snugfit.load(source, dtype="float32").logits(IDS), stock_logits(source, IDS)) < 1e-4
    options = {"group_size": 32, "data": data, "samples": 16, "seq_len": 64, "progress": False}
    report = snugfit.compress(source, out, **options)
    assert report.passed and report.fallbacks == {}
    assert report.kl < 0.8 * snugfit.compress(source, tmp_path / "rtn", algorithm="rtn", **options).kl
    blocks = 1 if family.startswith("deepseek") else 2
    assert len(report.expert_tokens) == 4 * blocks
    assert sum(tokens["routed"] for tokens in report.expert_tokens.values()) == 2 * blocks * report.calibration_tokens
    matrices = [name for name, tensor in tensors_of(out).items() if tensor.ndim > 1]
    floats = [name for name in matrices if ".layers." in name and name.endswith(".weight")]
    assert len(floats) == blocks and all("gate." in name or "router" in name for name in floats)
    assert snugfit.inspect(out).engines["vllm"]["ok"]
    assert snugfit.load(out).generate("Hi", max_tokens=3, ignore_eos=True).completion_tokens == 3
    if snugfit.inspect(out).engines["transformers"]["ok"]:
        # It unpacks experts to bfloat16, which can tip a router for a token.
        ids = ids_without_router_ties(out, 40, margin=0.1)
        errors = token_errors(snugfit.load(out, dtype="float32").logits(ids), stock_logits(out, ids))
        assert errors.median() < 4e-3 and errors.max() < 1e-2


@pytest.mark.slow
def test_fused_and_separate_experts_give_the_same_weights_at_the_predicted_size(tmp_path, data):
    def pop_stacked(tensors, block, layer):
        return torch.stack([tensors.pop(f"{block}block_sparse_moe.experts.{e}.{layer}.weight") for e in range(4)])

    def fuse(tensors):
        for block in ("model.layers.0.", "model.layers.1."):
            gate = pop_stacked(tensors, block, "w1")
            up = pop_stacked(tensors, block, "w3")
            tensors[f"{block}mlp.experts.gate_up_proj"] = torch.cat([gate, up], 1)
            tensors[f"{block}mlp.experts.down_proj"] = pop_stacked(tensors, block, "w2")
            tensors[f"{block}mlp.gate.weight"] = tensors.pop(f"{block}block_sparse_moe.gate.weight")

    sources = [make_model(tmp_path / name, "mixtral", **MOE_FAMILIES["mixtral"]) for name in ("apart", "fused")]
    edit_tensors(sources[1], fuse)
    for source in sources:
        predicted = snugfit.compress(source, source.with_suffix(".out"), data=data, dry_run=True, **QUICK)
        report = snugfit.compress(source, source.with_suffix(".out"), data=data, **QUICK)
        assert report.bytes == predicted.bytes < 0.4 * report.source_bytes
        assert report.bits_per_weight == pytest.approx(4.13, abs=0.01)
        assert snugfit.inspect(source.with_suffix(".out")).engines["vllm"]["ok"]
    torch.testing.assert_close(weights_of(tmp_path / "apart.out"), weights_of(tmp_path / "fused.out"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["W4A16", "FP8", "NVFP4"])
def test_an_expert_that_gets_no_token_is_calibrated_on_borrowed_ones_and_works(tmp_path, out, data, scheme):
    def shun_seventh(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 1  # so that one channel is always large and positive
        tensors[ROUTER][7, 0] = -9

    def force_seventh(tensors):
        tensors[ROUTER][7, 0] = 9

    config = {"num_local_experts": 8, "num_experts_per_tok": 1, "intermediate_size": 128, "num_hidden_layers": 1}
    source = make_model(tmp_path / "source", "mixtral", **config)
    edit_tensors(source, shun_seventh)
    report = snugfit.compress(source, out, scheme=scheme, smoothing=0, data=data, **QUICK)
    assert report.expert_tokens["model.layers.0.block_sparse_moe.experts.7"] == {"routed": 0, "borrowed": 256}
    assert sum(report.schemes.values()) == 4 + 8 * 3
    scales = [tensor for name, tensor in tensors_of(out).items() if ".input_" in name and "scale" in name]
    assert len(scales) == (0 if scheme == "W4A16" else 28)
    assert all(0 < scale < torch.inf for scale in scales)
    assert "model.layers.0.mlp.experts.7.down_proj" in report.layer_errors
    (out / "snugfit.json").unlink()
    for folder in (source, out):
        edit_tensors(folder, force_seventh)
    assert snugfit.verify(out, against=source, progress=False).passed


def test_granites_experts_stay_stacked_if_they_stay_in_float(tmp_path, out, data):
    source = make_model(tmp_path / "source", "granitemoe", **MOE_FAMILIES["granitemoe"])
    assert snugfit.compress(source, out, ignore="experts", engine="transformers", data=data, **QUICK).passed
    assert relative_error(snugfit.load(out, dtype="float32").logits(IDS), stock_logits(out, IDS)) < 1e-4
    pruned = {"scheme": "none", "sparsity": "2:4", "engine": "transformers"}
    with pytest.raises(snugfit.InputError, match="only stacked"):
        snugfit.compress(source, tmp_path / "pruned", **pruned)


@pytest.mark.slow
def test_a_partial_block_of_fp8_is_handled(tmp_path, out, data):
    config = MOE_FAMILIES["deepseek_v2"] | {"kv_lora_rank": 64, "qk_rope_head_dim": 8}
    source = make_model(tmp_path / "source", "deepseek_v2", **config)
    assert snugfit.compress(source, out, scheme="FP8_BLOCK", group_size=16, data=data, **QUICK).passed
    stem = "model.layers.0.self_attn.kv_a_proj_with_mqa"
    tensors = tensors_of(out)
    values = tensors[f"{stem}.weight"].float()
    scales = tensors[f"{stem}.weight_scale"].float()
    assert (values.shape, scales.shape) == ((72, 128), (5, 8))
    edge = values[64:] * scales[4].repeat_interleave(16)
    assert relative_error(edge, tensors_of(source)[f"{stem}.weight"][64:].float()) < 0.05


NO_EXPERTS = {"ignore": "re:.*experts.*"}
BLOCKS = {"scheme": "FP8_BLOCK", "group_size": 32}
UNCONVERTED = "issues during automatic conversion of the weights"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "outcome"),
    [
        ("mixtral", {"scheme": "W4A8", "smoothing": 0}, "right"),
        ("mixtral", {"scheme": "NVFP4A16"}, "wrong"),
        ("mixtral", {"scheme": "W8A8", "smoothing": 0}, UNCONVERTED),
        ("mixtral", {"scheme": "W4A16_ASYM"}, UNCONVERTED),
        ("qwen3_moe", BLOCKS, UNCONVERTED),
        ("qwen3_moe", BLOCKS | {"format": "fp8"}, "right"),
        ("qwen3_moe", NO_EXPERTS, UNCONVERTED),
        ("qwen3_moe", {"scheme": "MXFP4A16"}, "right"),
        ("granitemoe", NO_EXPERTS, "right"),
        ("granitemoe", {}, "random"),
    ],
)
def test_inspect_says_whether_transformers_reads_an_moe_model_rightly(tmp_path, out, family, options, outcome):
    source = make_model(tmp_path / "source", family, **MOE_FAMILIES[family])
    assert snugfit.compress(source, out, algorithm="rtn", progress=False, **options).passed
    assert snugfit.inspect(out).engines["transformers"]["ok"] == (outcome == "right")
    if outcome == UNCONVERTED:
        with pytest.raises(RuntimeError, match=UNCONVERTED):
            transformers.AutoModelForCausalLM.from_pretrained(out)
        return
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert any("experts" in name for name in loading["missing_keys"]) == (outcome == "random")
    ids = ids_without_router_ties(out, 40, margin=0.2)
    errors = token_errors(model(ids).logits.float(), snugfit.load(out, dtype="float32").logits(ids))
    if outcome == "right":
        assert errors.max() < 0.06
    else:
        assert not errors.median() < 0.1  # what was never filled may hold NaN


@pytest.mark.parametrize("family", ["granitemoe", "granitemoeshared"])
def test_convert_leaves_experts_stacked_where_transformers_could_not_stack_them(tmp_path, out, family):
    source = make_model(tmp_path / "source", family, torch.float32, **MOE_FAMILIES["granitemoe"])
    snugfit.convert(source, out, format="bf16", allow_lossy=True, progress=False)
    assert snugfit.inspect(out).engines["transformers"]["ok"]
    torch.testing.assert_close(tensors_of(out), {name: t.bfloat16() for name, t in tensors_of(source).items()})
