"""Writes models with random weights in the shapes of Qwen3.5-2B and Gemma 3 1B, for speed.py."""

import argparse
import json
from pathlib import Path

import torch
import transformers

QWEN = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
GEMMA = {
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
}
SHAPES = {"qwen3.5-2b": ("qwen3_5_text", QWEN), "gemma-3-1b": ("gemma3_text", GEMMA)}


def pad_vocabulary(tokenizer_file: Path, size: int) -> None:
    """Every token needs a text, since a server streams no event for one that has none."""
    tokenizer = json.loads(tokenizer_file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for token in range(len(vocabulary), size):
        vocabulary[f"word{token}"] = token
    tokenizer_file.write_text(json.dumps(tokenizer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a BPE that llama.cpp knows")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    special_tokens = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("bos", "eos", "pad")}
    for name, (model_type, sizes) in SHAPES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, tie_word_embeddings=True, **sizes, **special_tokens)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(args.folder / name)
        tokenizer.save_pretrained(args.folder / name)
        pad_vocabulary(args.folder / name / "tokenizer.json", config.vocab_size)


if __name__ == "__main__":
    main()
