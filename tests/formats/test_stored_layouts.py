"""Each way in which a checkpoint may store a parameter, judged by what stock transformers loads from it."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

import snugfit
from snugfit.architectures.described import described_meta_model
from snugfit.architectures.experts import Experts
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.header import StoredTensor
from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs import read_weight
from snugfit.formats.codecs.slices import read_slice
from snugfit.formats.layouts.names import is_router, is_vision
from snugfit.model.loader import LazyLoader
from snugfit.weights import IntegerWeight
from tests.helpers.foreign import assert_same_weights, to_gptq, weights_of
from tests.helpers.layer_kinds import LAYER_KINDS
from tests.helpers.tiny import (
    MOE_FAMILIES,
    VOCABULARY,
    edit_json,
    edit_tensors,
    make_model,
    random_ids,
    relative_error,
    stock,
    stock_logits,
    tensors_of,
)
from tests.helpers.vision import original_llava

IDS = random_ids(24)
# The experts' matrices are square where they can be, so that their shapes do not show a transposition.
SQUARE = {"intermediate_size": 128}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 32}
LAYOUTS = {
    "transposed and interleaved, with biases": ("gpt_oss", LAYER_KINDS["sinks"][1] | SQUARE),
    "transposed": ("llama4_text", LAYER_KINDS["chunked"][1] | SQUARE),
    "renamed stacks": ("granitemoe", MOE_FAMILIES["granitemoe"] | SQUARE),
    "numbered layers": ("mixtral", MOE_FAMILIES["mixtral"]),
    "no gate": ("nemotron_h", ROUTED | {"layers_block_type": ["attention", "moe"], "n_group": 1, "topk_group": 1}),
    "fused attention": ("sarvam_moe", ROUTED | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}),
    "interleaved by a converter": (
        "inkling2_text",
        ROUTED
        | {
            "layer_types": ["hybrid", "hybrid"],
            "unpadded_vocab_size": VOCABULARY - 4,
            "d_rel": 16,
            "rel_extent": 16,
            "n_layers_per_attn_res_block": 2,
        },
    ),
    "table in parts": (
        "qwen4_moe_text",
        LAYER_KINDS["gated delta net"][1]
        | {
            "layer_types": ["linear_attention", "indexed_attention"],
            "indexer_budget": 32,
            "indexer_compress_ratio": 4,
            "indexer_head_dim": 32,
            "indexer_kv_heads": 1,
            "indexer_n_heads": 16,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 64,
            "hc_count": 2,
            "hc_lowrank": 32,
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 97,
            "ple_embed_dim": 128,
            "ple_layer_ids": [1],
            "split_ngram_parts": 4,
        },
    ),
}


def make_layout(folder, layout):
    model_type, config = LAYOUTS[layout]
    return make_model(folder, model_type, **config)


@pytest.fixture
def bytes_read(monkeypatch):
    """The size of each read of tensor data."""
    sizes = []
    read_into = StoredTensor.read_into

    def counting(tensor, buffer, start):
        sizes.append(buffer.nbytes)
        read_into(tensor, buffer, start)

    monkeypatch.setattr(StoredTensor, "read_into", counting)
    return sizes


@torch.no_grad()
def assert_same_experts(experts, stock_experts):
    """Gives one token to each expert."""
    x = torch.randn(len(experts), experts.expert_hidden_size, generator=torch.Generator().manual_seed(0))
    routing = (torch.arange(len(experts))[:, None], torch.ones(len(experts), 1)) if type(experts) is Experts else ()
    torch.testing.assert_close(experts(x, *routing), stock_experts(x, *routing), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_parameter_has_the_values_that_transformers_loads(tmp_path, layout):
    source = make_layout(tmp_path, layout)
    meta_model = MetaModel(Checkpoint(source))
    assert not meta_model.unknown
    weights = weights_of(source)
    reference = stock(source)
    for name, expected in reference.state_dict().items():
        if name not in meta_model.name_map.stacks:
            assert torch.equal(weights[name], expected.float()), name
    meta_model.model.load_state_dict(weights, assign=True)
    for name in {stack.module for stack in meta_model.name_map.stacks.values()}:
        assert_same_experts(meta_model.model.get_submodule(name), reference.get_submodule(name))

    for name, entry in meta_model.entries.items():
        if len(entry.shape) == 2 and min(entry.shape) > 40:
            window = read_slice(meta_model.checkpoint, entry, range(3, 40), range(8, 24))
            assert torch.equal(window.dequantize(), weights[name][3:40, 8:24]), name


@pytest.mark.parametrize("layout", ["transposed and interleaved, with biases", "interleaved by a converter"])
def test_one_expert_is_read_without_the_rest_of_its_stack(tmp_path, layout, bytes_read):
    meta_model = MetaModel(Checkpoint(make_layout(tmp_path, layout)))
    entry = meta_model.entries["model.layers.1.mlp.experts.2.up_proj.weight"]
    bytes_read.clear()
    read_weight(meta_model.checkpoint, entry)
    assert 0 < sum(bytes_read) <= meta_model.checkpoint.tensors[entry.tensors[0]].nbytes / 4


def test_a_table_in_parts_is_looked_up_by_the_row(tmp_path, bytes_read):
    source = make_layout(tmp_path, "table in parts")
    meta_model = MetaModel(Checkpoint(source))
    (name,) = (name for name, entry in meta_model.entries.items() if len(entry.parts) == 4)
    table = stock(source).state_dict()[name]
    ids = torch.tensor([[0, len(table) // 4 - 1, len(table) // 4, len(table) - 1]])
    look_up = LazyLoader.of(meta_model, torch.device("cpu")).lazy_table(name.removesuffix(".weight"))
    bytes_read.clear()
    assert torch.equal(look_up(ids).float(), table[ids])
    assert sum(bytes_read) == table[ids].bfloat16().nbytes


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["W4A16_ASYM", "FP8_DYNAMIC", "NVFP4A16"])
def test_a_quantized_table_is_looked_up_by_the_row(llama, out, scheme, bytes_read):
    snugfit.compress(llama, out, scheme=scheme, algorithm="rtn", quantize_embedding=True, progress=False)
    meta_model = MetaModel(Checkpoint(out))
    entry = meta_model.entries[f"{meta_model.embedding_name}.weight"]
    table = read_weight(meta_model.checkpoint, entry).dequantize()
    look_up = LazyLoader.of(meta_model, torch.device("cpu")).lazy_table(meta_model.embedding_name)
    ids = torch.tensor([[263, 5, 0], [5, 77, 9]])
    bytes_read.clear()
    assert entry.scheme and torch.equal(look_up(ids), table[ids])
    assert 0 < sum(bytes_read) < entry.nbytes(meta_model.checkpoint) / 20


def test_a_quantized_fused_layer_is_split_and_stays_packed(tmp_path):
    source = make_layout(tmp_path / "source", "fused attention")
    expected = to_gptq(source, wanted=lambda name: "query_key_value" in name)
    meta_model = MetaModel(Checkpoint(source))
    key = read_weight(meta_model.checkpoint, meta_model.entries["model.layers.0.self_attn.k_proj.weight"])
    assert isinstance(key, IntegerWeight)
    assert torch.equal(key.dequantize(), expected["model.layers.0.attention.query_key_value.weight"][128:192])


def test_a_quantized_tensor_that_only_a_float_operation_converts_is_refused(tmp_path):
    def quantize(tensors):
        (name,) = (name for name in tensors if name.endswith(("lm_head.weight", "unembed.weight")))
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = torch.ones(())

    source = make_layout(tmp_path, "interleaved by a converter")
    edit_tensors(source, quantize)
    with pytest.raises(snugfit.InputError, match=r"Inkling2UnpadVocab, but .* is quantized"):
        MetaModel(Checkpoint(source))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "loads"),
    [
        ("transposed and interleaved, with biases", False),
        ("transposed", True),
        ("no gate", True),
        ("fused attention", True),
    ],
)
def test_compress_writes_each_layout_and_inspect_knows_whether_transformers_loads_it(tmp_path, out, layout, loads):
    source = make_layout(tmp_path / "source", layout)
    assert snugfit.compress(source, out, scheme="W8A16", algorithm="rtn", progress=False).passed
    assert any(".experts.3.up_proj.weight_packed" in name for name in tensors_of(out))
    torch.testing.assert_close(weights_of(out), weights_of(source), rtol=0, atol=0.01)
    inspection = snugfit.inspect(out)
    assert inspection.engines["transformers"]["ok"] == loads and not inspection.warnings
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert bool(loading["missing_keys"]) != loads
    if loads:
        assert relative_error(model(IDS).logits.float(), stock_logits(source, IDS)) < 0.1


@pytest.mark.slow
def test_a_table_in_parts_is_joined_only_for_transformers_which_could_not_join_it(tmp_path, out):
    source = make_layout(tmp_path / "source", "table in parts")
    snugfit.compress(source, tmp_path / "parts", scheme="W8A16", algorithm="rtn", progress=False)
    assert "joins or splits" in snugfit.inspect(tmp_path / "parts").engines["transformers"]["reason"]
    with pytest.raises(RuntimeError, match="automatic conversion"):
        stock(tmp_path / "parts")
    assert snugfit.convert(tmp_path / "parts", out, engine="transformers", progress=False).lossless
    assert snugfit.inspect(out).engines["transformers"]["ok"]
    assert_same_weights(weights_of(out), weights_of(tmp_path / "parts"))
    assert relative_error(stock_logits(out, IDS), stock_logits(source, IDS)) < 0.1


def test_layers_with_few_outputs_stay_in_float_and_are_listed(tmp_path, out):
    model_type, config = LAYER_KINDS["gated delta net"]
    source = make_model(tmp_path / "source", model_type, **config)
    snugfit.compress(source, out, scheme="W8A16", algorithm="rtn", progress=False)
    floats = {name for name, tensor in tensors_of(out).items() if "_proj" in name and name.endswith(".weight")}
    assert {name.split(".")[-2] for name in floats} == {"in_proj_a", "in_proj_b"}
    assert relative_error(stock_logits(out, IDS), stock_logits(source, IDS)) < 0.1


def test_a_missing_router_bias_or_expert_is_an_error(tmp_path):
    source = make_model(tmp_path / "bias", "deepseek_v3", **MOE_FAMILIES["deepseek_v3"])
    edit_tensors(source, lambda tensors: tensors.pop("model.layers.1.mlp.gate.e_score_correction_bias"))
    with pytest.raises(snugfit.InputError, match="e_score_correction_bias is missing"):
        MetaModel(Checkpoint(source))
    source = make_layout(tmp_path / "expert", "numbered layers")
    edit_tensors(source, lambda tensors: tensors.pop("model.layers.1.block_sparse_moe.experts.2.w3.weight"))
    with pytest.raises(snugfit.InputError, match="calls for 4 experts, and 3 are stored"):
        MetaModel(Checkpoint(source))


def test_a_parameter_that_transformers_computes_may_be_missing(tmp_path, monkeypatch):
    name = "model.decoder.embed_positions.weight"
    monkeypatch.setattr(transformers.MarianForCausalLM, "_keys_to_ignore_on_load_missing", {name})
    source = make_model(tmp_path, "marian", decoder_layers=1, decoder_ffn_dim=64, decoder_start_token_id=1)
    edit_tensors(source, lambda tensors: tensors.pop(name))
    assert torch.equal(weights_of(source)[name], stock(source).state_dict()[name])


def test_ties_other_than_the_heads_weight_hold_with_and_without_weights(tmp_path):
    source = make_model(tmp_path, "roberta", is_decoder=True)
    assert "lm_head.decoder.bias" not in tensors_of(source)
    for meta_model in (MetaModel(Checkpoint(source)), described_meta_model(source, trust_remote_code=False)):
        assert meta_model.entries["lm_head.decoder.bias"] is meta_model.entries["lm_head.bias"]
        assert meta_model.checkpoint.tensors.keys() == tensors_of(source).keys()


def test_a_vision_model_without_its_encoder_takes_only_text(tmp_path, caplog):
    source = make_model(tmp_path, "gemma3", head_dim=32)
    expected = {name: weight for name, weight in weights_of(source).items() if not is_vision(name)}
    text_tensors = {name: tensor for name, tensor in tensors_of(source).items() if "language_model" in name}
    save_file(text_tensors, source / "model.safetensors")
    assert_same_weights(weights_of(source), expected)
    assert not MetaModel(Checkpoint(source)).takes_images and "takes only text" in caplog.text


def test_the_original_llava_layout_has_the_same_shapes_without_its_encoder_at_hand(tmp_path):
    original_llava(tmp_path)
    whole = MetaModel(Checkpoint(tmp_path))
    described = MetaModel(Checkpoint(tmp_path, separate_vision_encoder=False))
    assert described.checkpoint.omits_vision_encoder and described.takes_images
    assert [entry.shape for entry in described.entries.values()] == [entry.shape for entry in whole.entries.values()]


def test_blocks_that_differ_by_design_are_no_problem_to_inspect(tmp_path):
    model_type, config = LAYER_KINDS["shared KV"]
    source = make_model(tmp_path, model_type, use_double_wide_mlp=True, **config)
    assert snugfit.inspect(source).problems == []
    edit_json(source / "config.json", intermediate_size=100)
    assert "contradicts" in snugfit.inspect(source).problems[0]


@pytest.mark.parametrize(
    ("name", "vision", "router"),
    [
        ("model.visual.blocks.0.attn.qkv.weight", True, False),
        ("vision_model.model.layers.0.mlp.fc1.weight", True, False),
        ("model.embed_vision.embedding_projection.weight", True, False),
        ("model.audio_tower.layers.0.self_attn.q_proj.weight", True, False),
        ("model.layers.0.mlp.vision_moe.experts.0.up_proj.weight", False, False),
        ("model.per_layer_model_projection.weight", False, False),
        ("model.layers.0.router.proj.weight", False, True),
        ("model.layers.0.mlp.gate.wg.weight", False, True),
        ("model.layers.0.per_layer_input_gate.weight", False, False),
        ("model.layers.0.mlp.gate_proj.weight", False, False),
    ],
)
def test_names_alone_tell_encoders_and_routers(name, vision, router):
    assert (is_vision(name), is_router(name)) == (vision, router)
