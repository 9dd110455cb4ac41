"""llm-compressor's default GPTQ at a given group size. It runs in llm-compressor's own environment."""

import json
import sys
from pathlib import Path

import llmcompressor
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, out, windows_file, group_size, dtype = sys.argv[1:]
windows = json.loads(Path(windows_file).read_text())
scheme = preset_name_to_scheme("W4A16", ["Linear"])
scheme.weights.group_size = int(group_size)

model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
llmcompressor.oneshot(
    model=model,
    processor=AutoTokenizer.from_pretrained(source),
    dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(window) for window in windows]}),
    recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
    max_seq_length=max(map(len, windows)),
    num_calibration_samples=len(windows),
)
model.save_pretrained(out, save_compressed=True)
