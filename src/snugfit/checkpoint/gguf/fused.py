"""Converters may store layers that share an input as one tensor. This lists their rows as tensors of their own."""

import re
from dataclasses import replace

from snugfit.checkpoint.gguf.header import TensorInfo
from snugfit.checkpoint.gguf.metadata import Metadata

_FUSED = re.compile(r"(blk\.(\d+)\.)(attn_qkv|attn_qkv_gate|ssm_beta_alpha)(\.weight|\.bias)")


def with_layers_apart(metadata: Metadata) -> dict[str, TensorInfo]:
    tensors = {}
    for name, tensor in metadata.tensors.items():
        match = _FUSED.fullmatch(name)
        sizes = _part_sizes(metadata, int(match[2]), match[3], tensor.shape[0]) if match else None
        if match is None or sizes is None:
            tensors[name] = tensor
            continue
        offset = tensor.offset
        for layer, num_rows in sizes.items():
            if num_rows <= 0:
                raise ValueError(f"{name} has too few rows")
            part = replace(tensor, shape=(num_rows, *tensor.shape[1:]), offset=offset)
            tensors[match[1] + layer + match[4]] = part
            offset += part.nbytes
    return tensors


def _part_sizes(metadata: Metadata, block: int, layer: str, num_rows: int) -> dict[str, int] | None:
    """None for a layer that transformers has as one too."""
    if layer == "ssm_beta_alpha":
        return dict.fromkeys(("ssm_beta", "ssm_alpha"), num_rows // 2)
    if layer == "attn_qkv_gate":
        gate_rows = metadata["ssm.inner_size"]
        return {"attn_qkv": num_rows - gate_rows, "attn_gate": gate_rows}
    if metadata.architecture == "phi3" or f"blk.{block}.ssm_out.weight" in metadata.tensors:
        return None
    attention_width = metadata.tensors[f"blk.{block}.attn_output.weight"].shape[-1]
    head_dim = attention_width // metadata.per_block("attention.head_count", block + 1)[block]
    kv_rows = head_dim * metadata.per_block("attention.head_count_kv", block + 1)[block]
    return {"attn_q": num_rows - 2 * kv_rows, "attn_k": kv_rows, "attn_v": kv_rows}
