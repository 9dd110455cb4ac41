"""Peak memory and time of `compress` on a random model of DeepSeek V2's structure, as blocks and samples grow."""

import argparse
import json
import random
import subprocess
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from common import SNUGFIT, describe_machine, measure, print_table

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
BLOCKS = 3
SAMPLES = 16
SEQ_LEN = 256


def random_model(folder: Path, blocks: int) -> Path:
    torch.manual_seed(0)
    config = transformers.DeepseekV2Config(num_hidden_layers=blocks, **DIMENSIONS)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # At their initial scale, the blocks would swamp the embeddings, and routing would be chaotic.
    model.get_input_embeddings().weight.data.normal_()
    model.save_pretrained(folder)
    vocabulary = {f"w{n}": n for n in range(DIMENSIONS["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def random_text(path: Path, samples: int) -> Path:
    rng = random.Random(0)
    lines = []
    for _ in range(samples):
        words = [f"w{rng.randrange(DIMENSIONS['vocab_size'])}" for _ in range(SEQ_LEN)]
        lines.append(json.dumps({"text": " ".join(words)}) + "\n")
    path.write_text("".join(lines))
    return path


def compression_cells(source: Path, out: Path, data: Path, samples: int) -> list[str]:
    """The memory and time of one run, beside what `--dry-run` estimates."""
    command = [*SNUGFIT, "compress", source, out, "--data", data, "--samples", str(samples), "--seq-len", str(SEQ_LEN)]
    estimate = json.loads(subprocess.check_output([*command, "--dry-run", "--json"]))
    run = measure(command, out.with_suffix(".log"))
    report = json.loads((out / "snugfit.json").read_text())["report"]
    peak = max(report["peak_memory_bytes"], run.peak_bytes)
    estimated_peak = estimate["peak_memory_bytes"]
    return [
        f"{peak / 2**20:.0f}",
        f"{estimated_peak / 2**20:.0f}",
        f"{run.seconds:.0f}",
        f"{estimate['seconds']:.0f}",
        f"{estimated_peak / peak:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", dest="work_dir", type=Path, required=True, help="a new folder for outputs and logs")
    work_dir = parser.parse_args().work_dir

    work_dir.mkdir(parents=True)
    data = random_text(work_dir / "text.jsonl", 11 * SAMPLES)
    sources = {blocks: random_model(work_dir / f"blocks-{blocks}", blocks) for blocks in (BLOCKS, 10 * BLOCKS)}
    rows = []
    for blocks, samples in ((BLOCKS, SAMPLES), (10 * BLOCKS, SAMPLES), (BLOCKS, 10 * SAMPLES)):
        out = work_dir / f"out-{blocks}-{samples}"
        rows.append([blocks, samples, *compression_cells(sources[blocks], out, data, samples)])
    print(describe_machine())
    print_table(["blocks", "samples", "peak MiB", "dry run MiB", "seconds", "dry run seconds", "dry run / peak"], rows)


if __name__ == "__main__":
    main()
