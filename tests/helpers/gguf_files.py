"""GGUF files that the gguf library writes, with none of snugfit's code, as llama.cpp's converter would."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType

from tests.helpers.tiny import BOS, EOS, TEMPLATE, tensors_of

_SPECIAL = ("<pad>", "<s>", "</s>", "<unk>")


def write_llama(folder, path, type_of=lambda name: "F32", edit=None, **writer_options):
    """`type_of` gives each matrix's type. `edit` gets the writer before it writes."""
    config = json.loads((folder / "config.json").read_text())
    config = config.get("text_config", config)
    writer = gguf.GGUFWriter(path, "llama", **writer_options)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    _add_tokenizer(writer, folder, config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in tensors_of(folder).items():
        if "vision_model" in name or "connector" in name:
            continue
        values = tensor.float().numpy()
        num_heads = heads.get(name.split(".")[-2])
        if num_heads:
            values = values.reshape(num_heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        gguf_name = names.get_name(name.replace("text_model.", ""), try_suffixes=(".weight",))
        _add_tensor(writer, gguf_name, values, type_of(gguf_name) if values.ndim == 2 else "F32")
    if edit:
        edit(writer)
    return _finish(writer, path)


def write_idefics3_projector(folder, path, kind="idefics3"):
    config = json.loads((folder / "config.json").read_text())
    vision = config["vision_config"]
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_projector_type(kind)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_image_mean(settings["image_mean"])
    writer.add_vision_image_std(settings["image_std"])
    writer.add_vision_preproc_image_size(settings["size"]["longest_edge"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name, tensor in tensors_of(folder).items():
        if "vision_model" in name or "connector" in name:
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.float().numpy())
    return _finish(writer, path)


def _add_tokenizer(writer, folder, size):
    stored = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"]: token["content"] for token in stored["added_tokens"]}
    by_id = {index: token for token, index in stored["model"]["vocab"].items()} | added
    types = dict.fromkeys(by_id, TokenType.NORMAL) | dict.fromkeys(added, TokenType.CONTROL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([by_id.get(index, f"[PAD{index}]") for index in range(size)])
    writer.add_token_types([types.get(index, TokenType.UNUSED) for index in range(size)])
    writer.add_token_merges([" ".join(_SPECIAL[:2])])  # the format has no empty list
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(True)
    template = folder / "chat_template.jinja"
    writer.add_chat_template(template.read_text() if template.exists() else TEMPLATE)


def _add_tensor(writer, name, values, type_name):
    kind = GGMLQuantizationType[type_name]
    try:
        data = gguf.quantize(values, kind)
    except NotImplementedError:
        data = _random_blocks(kind, values.shape)
    writer.add_tensor(name, data, raw_dtype=kind)


def _random_blocks(kind, shape):
    """For the types that the library only reads: those of many random blocks whose values are of a weight's size."""
    size, nbytes = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(0)
    candidates = rng.integers(256, size=(3000, nbytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(candidates, kind)).max(1)
    fitting = candidates[(largest > 0.02) & (largest < 0.4)]
    return rng.choice(fitting, shape[0] * shape[1] // size).reshape(shape[0], -1)


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
