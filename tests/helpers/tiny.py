"""Tiny models with seeded random weights, written and read by stock transformers."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS = 1
EOS = 2
VOCABULARY = 264
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
DIMENSIONS = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}
_GEMMA3 = {"head_dim": 48, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
# Each turns on what is particular to its family.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"head_dim": 64},
    "granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5},
    "phi3": {"partial_rotary_factor": 0.75},
    "gemma2": {"head_dim": 32, "sliding_window": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,
}
_MLA = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
_DEEPSEEK = _MLA | {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_group": 1,
    "topk_group": 1,
}
MOE_FAMILIES = {
    "mixtral": {"num_local_experts": 4, "intermediate_size": 128},
    "granitemoe": {"num_local_experts": 4, "intermediate_size": 64, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32},
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
}
QUICK = {"samples": 8, "seq_len": 48, "progress": False}


def _make_config(family, overrides):
    text_config = DIMENSIONS | overrides
    if family != "gemma3":
        return transformers.AutoConfig.for_model(family, **text_config)
    vision_config = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
        "patch_size": 14,
    }
    return transformers.Gemma3Config(text_config=text_config, vision_config=vision_config, mm_tokens_per_image=4)


def make_model(folder, family="llama", dtype=torch.bfloat16, shard_size="1GB", noise=1.0, **overrides):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(_make_config(family, overrides))
    for name, parameter in model.named_parameters():
        # Large enough that attention is not uniform, and that a norm or bias left out would show.
        std = 0.04 if parameter.ndim > 1 or "bias" in name else 0.2
        parameter.data += torch.randn_like(parameter) * noise * std
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder, template=TEMPLATE, adds_bos=True):
    """Saves a tokenizer that has one token for each byte."""
    symbols = ["<pad>", "<s>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special)
    wrapped.save_pretrained(folder)


def stock(folder):
    model_type = transformers.AutoConfig.from_pretrained(folder).model_type
    takes_images = model_type.startswith(("llava", "idefics3"))
    auto_class = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def stock_logits(folder, ids):
    return stock(folder)(ids).logits


def random_ids(length, seed=0):
    return torch.randint(4, VOCABULARY - 4, (1, length), generator=torch.Generator().manual_seed(seed))


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def tensors_of(folder):
    tensors = {}
    for path in folder.glob("model*.safetensors"):
        tensors.update(load_file(path))
    return tensors


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in tensors_of(folder).items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
