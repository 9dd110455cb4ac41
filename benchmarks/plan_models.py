"""Writes a model with random weights for each kind of layer, for plan.py. Each takes a few hundred MB."""

import argparse
from pathlib import Path

import torch
import transformers

COMMON = {
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
}
MLA = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 384,
    "kv_lora_rank": 512,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 384,
    "n_group": 1,
    "topk_group": 1,
    "num_hidden_layers": 6,
}
KINDS = {
    "shared-kv": (
        "gemma4_text",
        {
            "head_dim": 128,
            "global_head_dim": 256,
            "sliding_window": 512,
            "layer_types": ["sliding_attention", "full_attention"] * 4,
            "num_kv_shared_layers": 4,
            "hidden_size_per_layer_input": 128,
            "vocab_size_per_layer_input": 49152,
        },
    ),
    "mamba-2": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "mamba", "mamba", "attention"] * 2,
            "mamba_n_heads": 48,
            "mamba_d_head": 32,
            "mamba_d_state": 128,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 2048,
        },
    ),
    "mamba-1": ("jamba", {"num_experts": 1, "num_experts_per_tok": 1, "use_mamba_kernels": False}),
    "gated-delta-net": ("qwen3_5_text", {"head_dim": 128, "linear_num_key_heads": 8, "linear_num_value_heads": 16}),
    "convolution": ("lfm2", {"full_attn_idxs": [2, 5], "block_auto_adjust_ff_dim": False}),
    "mla": ("deepseek_v3", MLA),
    "indexed": ("deepseek_v32", MLA | {"index_n_heads": 16, "index_topk": 512, "num_hidden_layers": 4}),
    "chunked": (
        "llama4_text",
        {
            "head_dim": 64,
            "attention_chunk_size": 512,
            "intermediate_size": 256,
            "intermediate_size_mlp": 2048,
            "num_local_experts": 32,
            "interleave_moe_layer_step": 2,
        },
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    for kind, (model_type, options) in KINDS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **COMMON | options)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(args.out / kind)
        tokenizer.save_pretrained(args.out / kind)


if __name__ == "__main__":
    main()
