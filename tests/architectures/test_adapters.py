"""Each kind of adapter gives PEFT's logits: beside its base, and merged into a checkpoint that transformers reads."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import snugfit
from tests.helpers.adapters import IDS, logits_of, make_adapter, peft_logits
from tests.helpers.folders import files_of, names_in
from tests.helpers.foreign import to_gptq
from tests.helpers.tiny import (
    FAMILIES,
    MOE_FAMILIES,
    QUICK,
    edit_json,
    make_model,
    relative_error,
    stock,
    stock_logits,
)

CONFIGS = FAMILIES | MOE_FAMILIES | {"gpt2": {}}
CONFIGS["gpt_oss"] = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32, "intermediate_size": 64}
SEEN = int(IDS[0, 1])
PATTERNS = {"rank_pattern": {"q_proj": 2, r"layers\.1\..*up_proj": 6}, "alpha_pattern": {"v_proj": 3}}
STACKS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj", "router.weight"]}
KINDS = {
    "rsLoRA, patterns and biases": ("llama", PATTERNS | {"use_rslora": True, "lora_bias": True, "bias": "all"}),
    "DoRA and a saved head": ("llama", {"use_dora": True, "modules_to_save": ["lm_head", "norm"]}),
    "a tied embedding": ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
    "added tokens, tied": ("llama", {"vocab_size": 270, "trainable_token_indices": [268, SEEN]}),
    "a smaller vocabulary": ("gemma2", {"vocab_size": 262, "modules_to_save": ["embed_tokens"]}),
    "Conv1D": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "modules_to_save": ["c_fc"]}),
    "MLA and experts": ("deepseek_v3", {}),
    "interleaved stacks": ("gpt_oss", STACKS | {"rank_pattern": {"down_proj": 2}}),
}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """So that a tiny matrix is merged in several chunks, which end inside the experts of a stack."""
    monkeypatch.setattr("snugfit.architectures.adapters.computed._CHUNK_ELEMENTS", 5000)


def unmerged_logits(adapter, **options):
    with snugfit.load(adapter, dtype="float32", **options) as model:
        return model.logits(IDS)


def merged_logits(adapter, out, **options):
    snugfit.convert(adapter, out, engine="transformers", allow_lossy=True, progress=False, **options)
    assert not any(name.startswith("adapter") for name in names_in(out))
    return stock_logits(out, IDS)


def rename_tensors(adapter, rename):
    path = adapter / "adapter_model.safetensors"
    save_file({rename(name): tensor.clone() for name, tensor in load_file(path).items()}, path)


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_gives_the_logits_of_peft(tmp_path, out, kind):
    family, options = KINDS[kind]
    options = dict(options)
    base = make_model(tmp_path / "base", family, torch.float32, **CONFIGS[family])
    model = stock(base)
    if "vocab_size" in options:
        model.resize_token_embeddings(options.pop("vocab_size"), mean_resizing=False)
    unchanged = logits_of(model)
    expected = logits_of(make_adapter(base, tmp_path / "adapter", model, **options))
    assert relative_error(unchanged, expected) > 0.05
    assert relative_error(unmerged_logits(tmp_path / "adapter"), expected) < 1e-5
    assert relative_error(merged_logits(tmp_path / "adapter", out), expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama-bnb-nf4", "phi3-gptq-8bit-descact-split"])
def test_a_quantized_base_stays_packed_or_is_merged_in_floats(shared, tmp_path, out, name):
    base = shared / "checkpoints" / name
    floats = tmp_path / "floats"
    snugfit.convert(base, floats, format="bf16", allow_lossy=True, progress=False)
    adapter = tmp_path / "adapter"
    expected = logits_of(make_adapter(floats, adapter))
    with snugfit.load(adapter, base_model=base) as model:
        assert model._engine.runner.meta_model.is_quantized
        assert relative_error(model.logits(IDS), expected) < 0.03
        assert any("does not apply adapters" in sentence for sentence in model.plan.slow_paths)
    assert relative_error(merged_logits(adapter, out, base_model=base), expected) < 0.02
    assert "quantization_config" not in json.loads((out / "config.json").read_text())


def test_a_gguf_is_a_base(llama, tmp_path, out):
    base = make_model(tmp_path / "base", "llama")
    to_gptq(base)
    gguf = tmp_path / "base.gguf"
    snugfit.convert(base, gguf, format="gguf", allow_lossy=True, progress=False)
    snugfit.convert(gguf, tmp_path / "floats", format="bf16", allow_lossy=True, progress=False)
    expected = logits_of(make_adapter(tmp_path / "floats", tmp_path / "adapter", modules_to_save=["lm_head"]))
    assert relative_error(unmerged_logits(tmp_path / "adapter", base_model=gguf), expected) < 0.02
    assert relative_error(merged_logits(tmp_path / "adapter", out, base_model=gguf), expected) < 0.02


def test_compress_merges_and_verifies_against_the_merged_model(llama, tmp_path, out):
    adapter = tmp_path / "adapter"
    expected = logits_of(make_adapter(llama, adapter))
    before = files_of(adapter)
    assert snugfit.compress(adapter, out, scheme="W8A16", **QUICK).passed
    assert relative_error(stock_logits(out, IDS), expected) < 0.03
    assert not any(name.startswith("adapter") for name in names_in(out))
    assert not snugfit.verify(out, against=llama, progress=False).passed
    for inside in (adapter / "out", llama / "out"):
        with pytest.raises(snugfit.InputError, match="source model's folder"):
            snugfit.compress(adapter, inside, **QUICK)
    assert files_of(adapter) == before


def test_experts_that_were_separate_layers_in_training(tmp_path, out):
    """Earlier versions of transformers had them so, and PEFT converts such an adapter as it loads."""
    base = make_model(tmp_path / "base", "mixtral", torch.float32, **CONFIGS["mixtral"])
    adapter = tmp_path / "adapter"
    make_adapter(base, adapter, target_modules=["q_proj"])
    tensors = load_file(adapter / "adapter_model.safetensors")
    for layer in (f"layers.{n}.block_sparse_moe.experts.{e}.w{w}" for n in (0, 1) for e in range(4) for w in (1, 2, 3)):
        tensors[f"base_model.model.model.{layer}.lora_A.weight"] = torch.randn(4, 128) / 10
        tensors[f"base_model.model.model.{layer}.lora_B.weight"] = torch.randn(128, 4) / 10
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, adapter / "adapter_model.safetensors")
    edit_json(adapter / "adapter_config.json", target_modules=["q_proj", "w1", "w2", "w3"])
    expected = peft_logits(base, adapter)
    assert relative_error(unmerged_logits(adapter), expected) < 1e-5
    assert relative_error(merged_logits(adapter, out), expected) < 1e-5


@pytest.mark.parametrize("prefix", ["language_model.model.", "model."])
def test_the_names_of_an_earlier_version_or_of_the_language_model_alone(tmp_path, prefix):
    base = make_model(tmp_path / "base", "gemma3", **CONFIGS["gemma3"])
    adapter = tmp_path / "adapter"
    expected = logits_of(make_adapter(base, adapter, target_modules=r".*language_model.*_proj"))
    rename_tensors(adapter, lambda name: name.replace("model.model.language_model.", f"model.{prefix}"))
    assert relative_error(unmerged_logits(adapter), expected) < 1e-5


def test_the_adapters_tokenizer_and_template_are_the_models(llama, tmp_path, out):
    adapter = tmp_path / "adapter"
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokenizer.add_tokens([f"<new{n}>" for n in range(8)], special_tokens=True)
    tokenizer.chat_template = "<s><new7>{{ messages[0].content }}"
    tokenizer.save_pretrained(adapter)
    model = stock(llama)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = make_adapter(llama, adapter, model, modules_to_save=["embed_tokens", "lm_head"])
    chat = [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    assert ids[0, 1] == 267
    with snugfit.load(adapter, dtype="float32") as loaded:
        answer = loaded.chat(chat, max_tokens=1)
    assert (answer.prompt_tokens, answer.token_ids) == (4, [logits_of(adapted, ids)[0, -1].argmax()])
    snugfit.convert(adapter, out, format="bf16", progress=False)
    assert transformers.AutoTokenizer.from_pretrained(out).apply_chat_template(chat)["input_ids"] == ids[0].tolist()


def test_an_adapter_beside_weights_applies_to_them_and_may_be_pickled(source, tmp_path):
    expected = logits_of(make_adapter(source, tmp_path / "adapter"))
    torch.save(load_file(tmp_path / "adapter/adapter_model.safetensors"), source / "adapter_model.bin")
    shutil.copy(tmp_path / "adapter/adapter_config.json", source)
    edit_json(source / "adapter_config.json", base_model_name_or_path="/gone")
    assert relative_error(unmerged_logits(source), expected) < 1e-5
