"""Where llama.cpp's converter puts each of transformers' tensors, and what it does to them on the way.

This is the one description of that, for reading and for writing. Most changes only move whole rows, so that
quantized weights stay packed.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import gguf
import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

# GGUF's architecture for each model_type.
ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "phi3": "phi3",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "granitemoeshared": "granitemoe",
    "granitemoehybrid": "granitehybrid",  # one with no Mamba layer is written as granite or granitemoe
    "gpt_oss": "gpt-oss",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "glm4_moe_lite": "deepseek2",
    "glm4": "glm4",
    "glm4_moe": "glm4moe",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
}
_PAIRED_ROPE = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
_NORMS_PLUS_ONE = ("gemma", "gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe")
_TILED_VALUE_HEADS = ("qwen35", "qwen35moe")

_IN_BLOCK = re.compile(r"model\.layers\.(\d+)\.(.+)")
_EXPERT = re.compile(r"(?:\w+\.)?experts\.(\d+)\.(\w+)\.(weight|bias)")
_EXPERT_LAYERS = {"w1": "gate", "w2": "down", "w3": "up", "gate_proj": "gate", "down_proj": "down", "up_proj": "up"}
# The tensors that the gguf library's table does not name, or names differently from one version to the next.
_UNLISTED = {
    "model.embedding_norm.weight": "token_embd_norm.weight",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "mamba.dt_bias": "ssm_dt.bias",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


@dataclass(frozen=True, eq=False)
class Piece:
    """One GGUF tensor that holds rows of a tensor, or one expert's slice of such a GGUF tensor."""

    name: str
    rows: Indices | None = None  # which row each of its own is; None is all of them, in order
    expert: int | None = None
    transposed_heads: int = 0  # if set, the rows are cut into this many heads, and each head is stored transposed


@dataclass(frozen=True, eq=False)
class Placement:
    pieces: tuple[Piece, ...]
    values: Literal["same", "plus one", "negative exp"] = "same"
    column_heads: Indices | None = None  # the columns are cut into heads, and this says which each of GGUF's is
    # A "vector" has one dimension here and `gguf_shape` there. A "conv" has a middle dimension of 1 that GGUF lacks.
    form: Literal["same", "vector", "conv"] = "same"
    gguf_shape: tuple[int, ...] | None = None

    def to_gguf(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        if self.values == "plus one":
            return values + 1
        return -np.exp(values) if self.values == "negative exp" else values

    def from_gguf(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        if self.values == "plus one":
            return values - 1
        return np.log(-values) if self.values == "negative exp" else values


def placement_of(name: str, config: Mapping[str, Any]) -> Placement | None:
    """`name` is a tensor of the language model, each expert by itself, and `config` has that model's keys.

    Returns None if GGUF has no place for it.
    """
    architecture = ARCHITECTURES[config["model_type"]]
    match = _IN_BLOCK.fullmatch(name)
    if match:
        prefix = f"blk.{match[1]}."
        placement = _in_block(match[2], architecture, config)
    else:
        prefix = ""
        placement = _whole(_UNLISTED.get(name) or _listed_name(name, architecture))
    if placement is None:
        return None
    if architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight") and ".linear_attn." not in name:
        placement = replace(placement, values="plus one")
    return replace(placement, pieces=tuple(replace(piece, name=prefix + piece.name) for piece in placement.pieces))


def _in_block(name: str, architecture: str, config: Mapping[str, Any]) -> Placement | None:
    if expert := _EXPERT.fullmatch(name):
        index, layer, kind = expert.groups()
        return Placement((Piece(f"ffn_{_EXPERT_LAYERS[layer]}_exps.{kind}", expert=int(index)),))
    if name.startswith("shared_mlp."):
        return _shared_mlp(name, config)
    if name == "self_attn.kv_b_proj.weight":
        return _split_latent_projection(config)
    if name == "linear_attn.in_proj_qkvz.weight":
        return _split_delta_projection(config)

    gguf_name = _UNLISTED.get(name) or _listed_name(f"model.layers.0.{name}", architecture)
    if gguf_name is None:
        return None
    piece = Piece(gguf_name.removeprefix("blk.0."))
    if architecture in _PAIRED_ROPE and name.startswith(("self_attn.q_proj.", "self_attn.k_proj.")):
        piece = replace(piece, rows=_paired_rows(name, config))
    placement = _reshaped(Placement((piece,)), name, config)
    if architecture in _TILED_VALUE_HEADS and name.startswith("linear_attn."):
        return _with_tiled_heads(placement, name.split(".")[1], config)
    return placement


def _whole(gguf_name: str | None) -> Placement | None:
    return Placement((Piece(gguf_name),)) if gguf_name else None


def _listed_name(name: str, architecture: str) -> str | None:
    return _name_table(architecture).get_name(name, try_suffixes=(".weight", ".bias"))


@cache
def _name_table(architecture: str) -> gguf.TensorNameMap:
    members = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    return gguf.get_tensor_name_map(members[architecture], 1)


def _paired_rows(name: str, config: Mapping[str, Any]) -> Indices:
    """transformers rotates a head's first half with its second. llama.cpp rotates adjacent pairs."""
    num_heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // num_heads
    if "k_proj" in name:
        num_heads = config.get("num_key_value_heads") or num_heads
    return np.arange(num_heads * head_dim).reshape(num_heads, 2, -1).swapaxes(1, 2).ravel()


def _reshaped(placement: Placement, name: str, config: Mapping[str, Any]) -> Placement:
    if name.endswith("A_log"):
        placement = replace(placement, values="negative exp")
    if name.endswith(("conv1d.weight", "conv.conv.weight")):
        return replace(placement, form="conv")
    if name in ("mamba.A_log", "mamba.D"):
        return replace(placement, form="vector", gguf_shape=(-1, 1))
    if name == "mamba.norm.weight":
        return replace(placement, form="vector", gguf_shape=(config["mamba_n_groups"], -1))
    return placement


def _shared_mlp(name: str, config: Mapping[str, Any]) -> Placement:
    """Granite's, which is the only MLP of a model without experts."""
    suffix = "_shexp.weight" if config.get("num_local_experts") else ".weight"
    if "output_linear" in name:
        return Placement((Piece(f"ffn_down{suffix}"),))
    gate, up = np.arange(2 * config["shared_intermediate_size"]).reshape(2, -1)
    return Placement((Piece(f"ffn_gate{suffix}", gate), Piece(f"ffn_up{suffix}", up)))


def _split_latent_projection(config: Mapping[str, Any]) -> Placement:
    """MLA's keys and values are apart, so that llama.cpp can multiply the queries by the first."""
    num_heads = config["num_attention_heads"]
    key_dim = config["qk_nope_head_dim"]
    rows = np.arange(num_heads * (key_dim + config["v_head_dim"])).reshape(num_heads, -1)
    keys = Piece("attn_k_b.weight", rows[:, :key_dim].ravel(), transposed_heads=num_heads)
    return Placement((keys, Piece("attn_v_b.weight", rows[:, key_dim:].ravel())))


def _split_delta_projection(config: Mapping[str, Any]) -> Placement:
    """Qwen3-Next has q, k, v and z together for each key head."""
    num_heads = config["linear_num_key_heads"]
    key_dim = config["linear_key_head_dim"]
    value_dim = config["linear_value_head_dim"] * config["linear_num_value_heads"] // num_heads
    rows = np.arange(num_heads * 2 * (key_dim + value_dim)).reshape(num_heads, -1)
    q, k, v, z = (part.ravel() for part in np.split(rows, np.cumsum([key_dim, key_dim, value_dim]), axis=1))
    return Placement((Piece("attn_qkv.weight", np.concatenate([q, k, v])), Piece("attn_gate.weight", z)))


def _with_tiled_heads(placement: Placement, module: str, config: Mapping[str, Any]) -> Placement:
    """transformers puts a key head's value heads side by side. llama.cpp takes one of each key head's in turn."""
    num_key_heads = config["linear_num_key_heads"]
    num_value_heads = config["linear_num_value_heads"]
    if num_key_heads == num_value_heads or module == "norm":
        return placement
    heads = np.arange(num_value_heads).reshape(num_key_heads, -1).T.ravel()
    if module == "out_proj":
        return replace(placement, column_heads=heads)
    rows = heads
    if module in ("in_proj_qkv", "in_proj_z", "conv1d"):
        rows = np.arange(num_value_heads * config["linear_value_head_dim"]).reshape(num_value_heads, -1)[heads].ravel()
    if module in ("in_proj_qkv", "conv1d"):
        num_query_key_rows = 2 * num_key_heads * config["linear_key_head_dim"]
        rows = np.concatenate([np.arange(num_query_key_rows), num_query_key_rows + rows])
    return replace(placement, pieces=(replace(placement.pieces[0], rows=rows),))
