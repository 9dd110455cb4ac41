"""A float model under a memory budget with the rest on disk, beside accelerate's disk offload and beside no limit."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from common import describe_machine, measured, print_table

QUESTION, TOKENS = "Write a long story about a lighthouse.", 32


def accelerate(model: str, budget: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    times = []
    tokenizer = AutoTokenizer.from_pretrained(model)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    with tempfile.TemporaryDirectory() as folder:
        placing = {"device_map": "auto", "max_memory": {"cpu": f"{budget}GiB"}, "offload_folder": folder}
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, **placing)
        clock = [lambda ids, scores: (times.append(time.perf_counter()), scores)[1]]
        ids = loaded.generate(**chat, max_new_tokens=TOKENS, do_sample=False, logits_processor=clock)[0, -len(times) :]
    print(json.dumps({"token_ids": ids.tolist(), "tokens_per_second": (len(times) - 1) / (times[-1] - times[0])}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--cpu-memory", default="1.5", help="in GiB")
    parser.add_argument("--as-accelerate", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_accelerate:
        accelerate(args.model, args.cpu_memory)
        return
    ours = [sys.executable, "-m", "snugfit", "run", args.model, QUESTION, "--max-tokens", TOKENS, "--json"]
    commands = {
        "snugfit, no limit": ours,
        f"snugfit, `--cpu-memory {args.cpu_memory} --disk`": [*ours, "--cpu-memory", args.cpu_memory, "--disk"],
        f"accelerate, `max_memory` of {args.cpu_memory} GiB": [sys.executable, *sys.argv, "--as-accelerate"],
    }
    rows, expected = [], None
    with tempfile.NamedTemporaryFile() as log:
        for name, command in commands.items():
            run = measured(command, Path(log.name))
            answer = json.loads(Path(log.name).read_text().splitlines()[-1])
            expected = expected or answer["token_ids"]
            speed, peak = answer["tokens_per_second"], run.peak_bytes / 2**30
            rows.append([name, f"{speed:.2f}", f"{peak:.2f}", answer["token_ids"] == expected])
    print(describe_machine())
    print_table(["", "tokens a second", "peak GiB", "the first row's tokens"], rows)


if __name__ == "__main__":
    main()
