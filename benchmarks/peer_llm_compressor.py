"""llm-compressor's default GPTQ or AutoRound for one scheme. It runs in llm-compressor's own environment."""

import argparse
import json
from pathlib import Path

import llmcompressor
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.quantization import GPTQModifier
from llmcompressor.modifiers.transform import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

FP8_KV_CACHE = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}


def make_recipe(args: argparse.Namespace) -> list[object]:
    scheme = preset_name_to_scheme(args.scheme, ["Linear"])
    if args.group_size and scheme.weights.block_structure:
        scheme.weights.block_structure = [args.group_size, args.group_size]
        scheme.input_activations.group_size = args.group_size
    elif args.group_size:
        scheme.weights.group_size = args.group_size
    kv_cache_scheme = FP8_KV_CACHE if args.kv_cache_dtype else None

    recipe = []
    if args.scheme == "W8A8":
        recipe.append(SmoothQuantModifier(smoothing_strength=0.8))  # as in llm-compressor's example
    modifier = AutoRoundModifier if args.autoround else GPTQModifier
    recipe.append(modifier(config_groups={"group_0": scheme}, ignore=["lm_head"], kv_cache_scheme=kv_cache_scheme))
    return recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("out")
    parser.add_argument("windows", type=Path, help="JSON with the token ids of each calibration sample")
    parser.add_argument("dtype")
    parser.add_argument("--scheme", default="W4A16")
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--autoround", action="store_true")
    args = parser.parse_args()

    windows = json.loads(args.windows.read_text())
    attention_mask = [[1] * len(window) for window in windows]
    recipe = make_recipe(args)
    model = AutoModelForCausalLM.from_pretrained(args.source, dtype=args.dtype)
    llmcompressor.oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(args.source),
        dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": attention_mask}),
        recipe=recipe,
        max_seq_length=max(map(len, windows)),
        num_calibration_samples=len(windows),
    )
    model.save_pretrained(args.out, save_compressed=True)


if __name__ == "__main__":
    main()
