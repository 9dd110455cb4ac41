"""llm-compressor's default GPTQ for one scheme. It runs in llm-compressor's own environment."""

import argparse
import json
from pathlib import Path

import llmcompressor
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor.modifiers.quantization import GPTQModifier
from llmcompressor.modifiers.transform import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
for name in ("source", "out", "windows", "dtype"):
    parser.add_argument(name)
parser.add_argument("--scheme", default="W4A16")
parser.add_argument("--group-size", type=int)
parser.add_argument("--kv-cache-dtype")
args = parser.parse_args()

windows = json.loads(Path(args.windows).read_text())
scheme = preset_name_to_scheme(args.scheme, ["Linear"])
if args.group_size and scheme.weights.block_structure:
    scheme.weights.block_structure, scheme.input_activations.group_size = [args.group_size] * 2, args.group_size
elif args.group_size:
    scheme.weights.group_size = args.group_size
cache = args.kv_cache_dtype and {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}
smoothing = [SmoothQuantModifier(smoothing_strength=0.8)] if args.scheme == "W8A8" else []  # as in its own example

model = AutoModelForCausalLM.from_pretrained(args.source, dtype=args.dtype)
llmcompressor.oneshot(
    model=model,
    processor=AutoTokenizer.from_pretrained(args.source),
    dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(window) for window in windows]}),
    recipe=[*smoothing, GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"], kv_cache_scheme=cache)],
    max_seq_length=max(map(len, windows)),
    num_calibration_samples=len(windows),
)
model.save_pretrained(args.out, save_compressed=True)
