"""An mmproj's tensors under transformers' names. They are given in floats, since an encoder is small."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from snugfit.checkpoint.gguf.header import TensorInfo
from snugfit.checkpoint.gguf.metadata import Metadata
from snugfit.checkpoint.gguf.rows import DerivedTensor, all_floats, computed_rows
from snugfit.checkpoint.header import FLOAT_DTYPES, Dequantized, StoredTensor
from snugfit.utils.errors import InputError

Tensors = dict[str, StoredTensor]
Floats = NDArray[np.float32]

_IN_BLOCK = re.compile(r"v\.blk\.(\d+)\.(\w+)\.(\w+)")
_NOT_FOR_IMAGES = ("a.", "mm.a.", "v.token_embd.img_break")  # the last is a copy of a row of the embedding
_QKV = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj"}
_GATED_MLP = {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"}


def intermediate_size(projector: Metadata) -> int:
    """Early files give the wrong size, and swap the names of the MLP's two layers."""
    shape = projector.shape("v.blk.0.ffn_up.weight")
    return shape[0] if shape[1] == projector["vision.embedding_length"] else shape[1]


def gemma3(projector: Metadata) -> Tensors:
    norm = "model.multi_modal_projector.mm_soft_emb_norm.weight"
    names = {
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    }
    tensors = _siglip(projector, "vision_tower", names)
    tensors[norm] = _computed(projector, ["mm.soft_emb_norm.weight"], lambda values: values - 1)
    return tensors


def idefics3(projector: Metadata) -> Tensors:
    return _siglip(projector, "vision_model", {"mm.model.fc": "connector.modality_projection.proj"})


def gemma4(projector: Metadata) -> Tensors:
    layers = _within("self_attn", _QKV | {"attn_out": "o_proj"}) | _within("mlp", _GATED_MLP)
    in_block = layers | {f"{name}.weight": f"{module}.linear.weight" for name, module in layers.items()}
    in_block |= _within("self_attn", {"attn_q_norm": "q_norm", "attn_k_norm": "k_norm"})
    in_block |= {"ln1": "input_layernorm", "attn_post_norm": "post_attention_layernorm"}
    in_block |= {"ln2": "pre_feedforward_layernorm", "ffn_post_norm": "post_feedforward_layernorm"}
    names = {
        "v.patch_embd": "vision_tower.patch_embedder.input_proj",
        "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
        "v.std_scale": "vision_tower.std_scale",
        "v.std_bias": "vision_tower.std_bias",
        "mm.input_projection": "embed_vision.embedding_projection",
    }
    tensors = _renamed(projector, names, "vision_tower.encoder.layers", in_block)
    for name, tensor in tensors.items():
        if name.endswith(("_min", "_max")):  # GGUF has no scalars
            tensors[name] = StoredTensor(tensor.dtype, (), tensor.path, tensor.offset)
    tensors["model.vision_tower.patch_embedder.input_proj.weight"] = _computed(
        projector, ["v.patch_embd.weight"], lambda kernel: kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1)
    )
    return tensors


def pixtral(projector: Metadata) -> Tensors:
    in_block = _within("attention", _QKV | {"attn_out": "o_proj"}) | _within("feed_forward", _GATED_MLP)
    in_block |= {"ln1": "attention_norm", "ln2": "ffn_norm"}
    names = {
        "v.patch_embd": "vision_tower.patch_conv",
        "v.pre_ln": "vision_tower.ln_pre",
        "mm.input_norm": "multi_modal_projector.norm",
        "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
        "mm.1": "multi_modal_projector.linear_1",
        "mm.2": "multi_modal_projector.linear_2",
    }
    blocks = "vision_tower.transformer.layers"
    tensors = _renamed(projector, names, blocks, in_block)
    unpaired = partial(_with_halves_apart, projector["vision.attention.head_count"])
    for index in range(projector["vision.block_count"]):
        for layer in ("attn_q", "attn_k"):
            name = f"model.{blocks}.{index}.{in_block[layer]}.weight"
            tensors[name] = _computed(projector, [f"v.blk.{index}.{layer}.weight"], unpaired)
    return tensors


def qwen2_5(projector: Metadata) -> Tensors:
    names = {"v.post_ln": "visual.merger.ln_q", "mm.0": "visual.merger.mlp.0", "mm.2": "visual.merger.mlp.2"}
    first, second = _mlp_layers(projector)
    mlp = {"ffn_gate": "mlp.gate_proj", first: "mlp.up_proj", second: "mlp.down_proj"}
    tensors = _qwen(projector, names, mlp | dict.fromkeys(_QKV, ""))
    for index in range(projector["vision.block_count"]):
        for kind in ("weight", "bias"):
            parts = [f"v.blk.{index}.{layer}.{kind}" for layer in _QKV]
            tensors[f"model.visual.blocks.{index}.attn.qkv.{kind}"] = _computed(projector, parts, _joined)
    return tensors


def qwen3(projector: Metadata, deepstack_blocks: list[int]) -> Tensors:
    names = _within("visual.merger", {"v.post_ln": "norm", "mm.0": "linear_fc1", "mm.2": "linear_fc2"})
    names["v.position_embd"] = "visual.pos_embed"
    for index, block in enumerate(deepstack_blocks):
        for layer, module in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2")):
            names[f"v.deepstack.{block}.{layer}"] = f"visual.deepstack_merger_list.{index}.{module}"
    return _qwen(projector, names, {"attn_qkv": "attn.qkv", "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"})


def _qwen(projector: Metadata, names: dict[str, str], in_block: dict[str, str]) -> Tensors:
    """The convolution over two frames is stored as one for each frame."""
    frames = ["v.patch_embd.weight", "v.patch_embd.weight.1"]
    names = names | {"v.patch_embd": "visual.patch_embed.proj", frames[1]: ""}
    in_block = in_block | {"attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
    tensors = _renamed(projector, names, "visual.blocks", in_block)
    tensors["model.visual.patch_embed.proj.weight"] = _computed(projector, frames, lambda *parts: np.stack(parts, 2))
    return tensors


def _mlp_layers(projector: Metadata) -> tuple[str, str]:
    """The names of the layer that widens, and of the one that narrows."""
    if projector.shape("v.blk.0.ffn_up.weight")[0] == intermediate_size(projector):
        return "ffn_up", "ffn_down"
    return "ffn_down", "ffn_up"


def _siglip(projector: Metadata, encoder: str, names: dict[str, str]) -> Tensors:
    first, second = _mlp_layers(projector)
    in_block = _within("self_attn", _QKV | {"attn_out": "out_proj"})
    in_block |= {"ln1": "layer_norm1", "ln2": "layer_norm2", first: "mlp.fc1", second: "mlp.fc2"}
    outer = {
        "v.patch_embd": "embeddings.patch_embedding",
        "v.position_embd": "embeddings.position_embedding",
        "v.post_ln": "post_layernorm",
    }
    return _renamed(projector, names | _within(encoder, outer), f"{encoder}.encoder.layers", in_block)


def _renamed(projector: Metadata, names: Mapping[str, str], blocks: str, in_block: Mapping[str, str]) -> Tensors:
    """Both tables take a tensor's name or its module's. They give an empty name to a part of another tensor."""
    tensors = {}
    for stored_name, info in projector.tensors.items():
        if stored_name.startswith(_NOT_FOR_IMAGES):
            continue
        match = _IN_BLOCK.fullmatch(stored_name)
        prefix = f"model.{blocks}.{match[1]}." if match else "model."
        name = _looked_up(in_block, f"{match[2]}.{match[3]}") if match else _looked_up(names, stored_name)
        if name is None:
            raise InputError(f"{projector.path} has {stored_name}, which is no part of its encoder as snugfit has it.")
        if not name:
            continue
        if info.type.name in FLOAT_DTYPES:
            tensors[prefix + name] = StoredTensor(info.type.name, info.shape, info.file.path, info.offset)
        else:
            tensors[prefix + name] = _computed(projector, [stored_name], _joined)
    return tensors


def _looked_up(names: Mapping[str, str], name: str) -> str | None:
    if name in names:
        return names[name]
    module, _, kind = name.rpartition(".")
    renamed = names.get(module)
    return f"{renamed}.{kind}" if renamed else renamed


def _computed(projector: Metadata, names: list[str], change: Callable[..., Floats]) -> StoredTensor:
    parts: list[TensorInfo] = [projector.tensors[name] for name in names]
    shape = change(*(np.zeros(part.shape, np.bool_) for part in parts)).shape
    read_rows = computed_rows(lambda: change(*map(all_floats, parts)))
    tensor = DerivedTensor("F32", shape, projector.path, parts[0].offset, read_rows)
    if parts[0].type.name in FLOAT_DTYPES:
        return tensor
    return replace(tensor, dequantized=Dequantized(parts[0].type.name, sum(part.nbytes for part in parts)))


def _within(module: str, names: Mapping[str, str]) -> dict[str, str]:
    return {stored: f"{module}.{name}" for stored, name in names.items()}


def _joined(*parts: Floats) -> Floats:
    return np.concatenate(parts)


def _with_halves_apart(num_heads: int, matrix: Floats) -> Floats:
    """llama.cpp rotates adjacent pairs of a head's rows, and transformers its two halves."""
    return matrix.reshape(num_heads, -1, 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)
