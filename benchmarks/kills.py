"""Kills `compress` at random moments, repeats the command, and compares the result with an unbroken run's."""

import argparse
import json
import random
import shutil
import subprocess
import time
from pathlib import Path

from safetensors import safe_open

from common import SNUGFIT, print_table
from scaling import random_model, random_text

BLOCKS = 4


def start(command: list[object]) -> subprocess.Popen[bytes]:
    """Returns once the imports are over and the run has begun to write."""
    child = subprocess.Popen([str(word) for word in command], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    child.stderr.readline()
    return child


def finished_blocks(partial_dir: Path) -> int:
    entries = list(partial_dir.glob("journal/block-*"))
    return max(0, len(entries) - 1)  # block-0 is written before the first block


def check_partial_models(partial_dir: Path, expected: bytes) -> None:
    """A folder with a config looks like a finished model, so it has to be one."""
    for config in partial_dir.glob("*/config.json"):
        weights = config.with_name("model.safetensors")
        safe_open(weights, "pt")
        assert weights.read_bytes() == expected


def kill_until_finished(
    command: list[object], out: Path, duration: float, expected: bytes, rng: random.Random
) -> list[int]:
    """Starts and kills the command until `out` exists. Returns the number of blocks that each kill left finished.

    `duration` and `expected` are the seconds and the weights of an unbroken run.
    """
    partial_dir = out.with_name(f".{out.name}.partial")
    blocks_kept = []
    while not out.exists():
        child = start(command)
        # Kills come early while blocks remain, or most runs would be past their last block by then.
        fraction = 0.3 if finished_blocks(partial_dir) < BLOCKS else 1
        try:
            child.communicate(timeout=rng.uniform(0, duration * fraction))
        except subprocess.TimeoutExpired:
            child.kill()
            child.communicate()
            blocks_kept.append(BLOCKS if out.exists() else finished_blocks(partial_dir))
        check_partial_models(partial_dir, expected)
    return blocks_kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", dest="work_dir", type=Path, required=True, help="a new folder for outputs")
    parser.add_argument("--kills", type=int, default=20)
    args = parser.parse_args()

    args.work_dir.mkdir(parents=True)
    source = random_model(args.work_dir / "source", BLOCKS)
    data = random_text(args.work_dir / "text.jsonl", samples=6)
    out = args.work_dir / "out"
    command = [*SNUGFIT, "compress", source, out, "--data", data, "--samples", "4", "--json"]

    unbroken = start(command)
    started = time.perf_counter()
    unbroken.communicate()
    duration = time.perf_counter() - started
    expected = (out / "model.safetensors").read_bytes()

    rng = random.Random(0)
    rows = []
    kills = 0
    while kills < args.kills:
        shutil.rmtree(out)
        blocks_kept = kill_until_finished(command, out, duration, expected, rng)
        kills += len(blocks_kept)
        report = json.loads((out / "snugfit.json").read_text())["report"]
        assert blocks_kept == sorted(blocks_kept), "finished blocks were lost"
        assert report["passed"], "the resumed run failed verification"
        same_bytes = (out / "model.safetensors").read_bytes() == expected
        rows.append([len(blocks_kept), blocks_kept, report["resumed_layers"], same_bytes])
    print_table(["kills", f"blocks kept after each, of {BLOCKS}", "resumed_layers", "same bytes"], rows)


if __name__ == "__main__":
    main()
