"""The plan beside the measured peak of each rank, with the context full and the costliest image."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from PIL import Image
from transformers import AutoTokenizer

from common import describe_machine, peak_of, print_table

SNUGFIT = [sys.executable, "-m", "snugfit"]
TEMPLATE_TOKENS = 100


def peaks_of_ranks(command: list[str], prompt: str) -> tuple[list[int], dict]:
    child, peaks = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True), {}
    child.stdin.write(prompt)
    child.stdin.close()
    while child.poll() is None:
        with suppress(psutil.Error):
            for process in (child, *child.children()):
                peaks[process.pid] = peak_of(process.pid) or peaks.get(process.pid, 0)
        time.sleep(0.05)
    answer = json.load(child.stdout)
    if child.returncode:
        raise SystemExit(answer)
    peaks[child.pid] = max(peaks[child.pid], answer["peak_memory_bytes"])
    return [peaks[pid] for pid in sorted(peaks)], answer


def row(case: str, text: str, image: Path) -> list[object]:
    model, *flags = shlex.split(case)
    plan = json.loads(subprocess.check_output([*SNUGFIT, "plan", model, *flags, "--json"]))
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    prompt = tokenizer.decode(ids[: plan["max_model_len"] - plan["image_tokens"] - TEMPLATE_TOKENS])
    # The picture comes last, when the cache is full.
    image_flags, prompt = (
        (["--system", prompt, "--image", str(image)], "What?") if plan["image_tokens"] else ([], prompt)
    )
    peaks, answer = peaks_of_ranks(
        [*SNUGFIT, "run", model, *flags, *image_flags, "--max-tokens", "8", "--json"], prompt
    )
    planned = [next(device["total_bytes"] for device in rank if device["name"] == "cpu") for rank in plan["ranks"]]
    sizes = (", ".join(f"{size / 2**20:.0f}" for size in some) for some in (planned, peaks))
    ratios = ", ".join(f"{bound / peak:.2f}" for bound, peak in zip(planned, peaks, strict=True))
    return [Path(model).name, f"`{shlex.join(flags)}`", answer["prompt_tokens"], *sizes, ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="'MODEL FLAGS'")
    parser.add_argument("--text", type=Path, required=True, help="JSONL of articles")
    args = parser.parse_args()
    text = " ".join(json.loads(line)["text"] for line in args.text.read_text().splitlines())[:100_000]
    with tempfile.TemporaryDirectory() as folder:
        Image.effect_mandelbrot((4096, 4096), (-2, -1.5, 1, 1.5), 20).convert("RGBA").save(
            image := Path(folder, "a.png")
        )
        rows = [row(case, text, image) for case in args.cases]
    print(describe_machine())
    print_table(["model", "flags", "prompt", "plan MiB", "peak MiB", "plan / peak"], rows)


if __name__ == "__main__":
    main()
