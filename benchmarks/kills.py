"""Kills `compress` at random moments, repeats the command, and compares the result with an unbroken run's."""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from safetensors import safe_open

from common import print_table
from scaling import random_model, random_text

DEPTH = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="a new folder for outputs")
    parser.add_argument("--kills", type=int, default=20)
    args = parser.parse_args()
    args.work.mkdir(parents=True)
    source, data = random_model(args.work / "source", DEPTH), random_text(args.work / "text.jsonl", 6)
    out, hidden, rng = args.work / "out", args.work / ".out.partial", random.Random(0)
    command = [sys.executable, "-m", "snugfit", "compress", source, out, "--data", data, "--samples", "4", "--json"]

    def start() -> subprocess.Popen[bytes]:
        """Returns once the imports are over and the run has begun to write."""
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        child.stderr.readline()
        return child

    def finished_blocks() -> int:
        return max(0, len(list(hidden.glob("journal/block-*"))) - 1)

    child, began = start(), time.perf_counter()
    child.communicate()
    duration, expected = time.perf_counter() - began, (out / "model.safetensors").read_bytes()
    rows, kills = [], 0
    while kills < args.kills:
        shutil.rmtree(out)
        kept = []
        while not out.exists():
            child = start()
            try:
                child.communicate(timeout=rng.uniform(0, duration * (0.3 if finished_blocks() < DEPTH else 1)))
            except subprocess.TimeoutExpired:
                child.kill()
                child.communicate()
                kills += 1
                kept.append(DEPTH if out.exists() else finished_blocks())
            for config in hidden.glob("*/config.json"):  # what looks finished must be
                safe_open(config.with_name("model.safetensors"), "pt")
                assert config.with_name("model.safetensors").read_bytes() == expected
        report = json.loads((out / "snugfit.json").read_text())["report"]
        assert kept == sorted(kept) and report["passed"], "work was lost"
        rows.append([len(kept), kept, report["resumed_layers"], (out / "model.safetensors").read_bytes() == expected])
    print_table(["kills", f"blocks kept after each, of {DEPTH}", "resumed_layers", "same bytes"], rows)


if __name__ == "__main__":
    main()
