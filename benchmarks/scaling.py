"""Peak memory and time of `compress` on a random model of DeepSeek V2's structure, as depth and samples grow."""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from common import describe_machine, measured, print_table

DIMENSIONS = {
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1280,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "topk_method": "group_limited_greedy",
    "n_group": 4,
    "topk_group": 2,
}
DEPTH, SAMPLES, SEQ_LEN = 3, 16, 256


def random_model(folder: Path, depth: int) -> Path:
    torch.manual_seed(0)
    config = transformers.DeepseekV2Config(num_hidden_layers=depth, **DIMENSIONS)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data.normal_()  # or the blocks would swamp it, and routing would be chaotic
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(DIMENSIONS["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def random_text(path: Path, samples: int) -> Path:
    rng = random.Random(0)
    texts = (" ".join(f"w{rng.randrange(DIMENSIONS['vocab_size'])}" for _ in range(SEQ_LEN)) for _ in range(samples))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="a new folder for outputs and logs")
    work = parser.parse_args().work
    work.mkdir(parents=True)
    data = random_text(work / "text.jsonl", 11 * SAMPLES)
    sources = {depth: random_model(work / f"depth-{depth}", depth) for depth in (DEPTH, 10 * DEPTH)}
    rows = []
    for depth, samples in ((DEPTH, SAMPLES), (10 * DEPTH, SAMPLES), (DEPTH, 10 * SAMPLES)):
        out = work / f"out-{depth}-{samples}"
        command = [sys.executable, "-m", "snugfit", "compress", sources[depth], out, "--data", data]
        command += ["--samples", str(samples), "--seq-len", str(SEQ_LEN)]
        foreseen = json.loads(subprocess.check_output([*command, "--dry-run", "--json"]))
        run = measured(command, out.with_suffix(".log"))
        peak = json.loads((out / "snugfit.json").read_text())["report"]["peak_memory_bytes"]
        peak, bound = max(peak, run.peak_bytes), foreseen["peak_memory_bytes"]
        figures = peak / 2**20, bound / 2**20, run.seconds, foreseen["seconds"]
        rows.append([depth, samples, *(f"{figure:.0f}" for figure in figures), f"{bound / peak:.2f}"])
    print(describe_machine())
    print_table(["layers", "samples", "peak MiB", "dry run MiB", "seconds", "dry run seconds", "dry run / peak"], rows)


if __name__ == "__main__":
    main()
