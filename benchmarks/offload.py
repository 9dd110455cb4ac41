"""A float model under a memory limit with the rest on disk, beside accelerate's disk offload and beside no limit."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from common import SNUGFIT, describe_machine, measure, print_table

QUESTION = "Write a long story about a lighthouse."
TOKENS = 32


def run_accelerate(model: str, limit_gib: str) -> None:
    """Generates with accelerate's offload, and prints the keys of `snugfit run --json` that main reads."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    token_times = []

    def note_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        token_times.append(time.perf_counter())
        return scores

    tokenizer = AutoTokenizer.from_pretrained(model)
    messages = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    with tempfile.TemporaryDirectory() as folder:
        loaded = AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.bfloat16, device_map="auto", max_memory={"cpu": f"{limit_gib}GiB"}, offload_folder=folder
        )
        output = loaded.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, logits_processor=[note_time])
    token_ids = output[0, -len(token_times) :].tolist()
    tokens_per_second = (len(token_times) - 1) / (token_times[-1] - token_times[0])
    print(json.dumps({"token_ids": token_ids, "tokens_per_second": tokens_per_second}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--cpu-memory", default="1.5", help="in GiB")
    parser.add_argument("--as-accelerate", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_accelerate:
        run_accelerate(args.model, args.cpu_memory)
        return

    unlimited = [*SNUGFIT, "run", args.model, QUESTION, "--max-tokens", TOKENS, "--json"]
    commands = {
        "snugfit, no limit": unlimited,
        f"snugfit, `--cpu-memory {args.cpu_memory} --disk`": [*unlimited, "--cpu-memory", args.cpu_memory, "--disk"],
        f"accelerate, `max_memory` of {args.cpu_memory} GiB": [sys.executable, *sys.argv, "--as-accelerate"],
    }
    rows = []
    expected_ids = None
    with tempfile.NamedTemporaryFile() as log_file:
        log = Path(log_file.name)
        for name, command in commands.items():
            run = measure(command, log)
            answer = json.loads(log.read_text().splitlines()[-1])
            if not expected_ids:
                expected_ids = answer["token_ids"]
            same_tokens = answer["token_ids"] == expected_ids
            rows.append([name, f"{answer['tokens_per_second']:.2f}", f"{run.peak_bytes / 2**30:.2f}", same_tokens])
    print(describe_machine())
    print_table(["", "tokens a second", "peak GiB", "the first row's tokens"], rows)


if __name__ == "__main__":
    main()
