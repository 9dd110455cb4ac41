"""Each rank's planned memory beside its measured peak, with the context full and the costliest image."""

import argparse
import io
import json
import shlex
import subprocess
import tempfile
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

import psutil
from PIL import Image
from transformers import AutoTokenizer

from common import SNUGFIT, describe_machine, peak_memory, print_table, read_articles
from snugfit.cli.main import main as snugfit_main

TEMPLATE_TOKENS = 100  # of the context, left for the chat template and the answer


def run_with_peaks(command: list[str], prompt: str) -> tuple[list[int], dict]:
    """Runs `snugfit run --json`. Returns the peak memory of each rank, and the answer."""
    child = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    child.stdin.write(prompt)
    child.stdin.close()
    peaks = {}
    while child.poll() is None:
        with suppress(psutil.Error):
            for process in (child, *child.children()):
                peaks[process.pid] = peak_memory(process.pid) or peaks.get(process.pid, 0)
        time.sleep(0.05)
    answer = json.load(child.stdout)
    if child.returncode:
        raise SystemExit(answer)
    peaks[child.pid] = max(peaks[child.pid], answer["peak_memory_bytes"])
    return [peaks[pid] for pid in sorted(peaks)], answer


def prompt_that_fills_context(model: str, plan: dict, text: str) -> str:
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    prompt_tokens = plan["max_model_len"] - plan["image_tokens"] - TEMPLATE_TOKENS
    return tokenizer.decode(ids[:prompt_tokens])


def cpu_bytes(devices: list[dict]) -> int:
    return next(device["total_bytes"] for device in devices if device["name"] == "cpu")


def in_mib(sizes: list[int]) -> str:
    return ", ".join(f"{size / 2**20:.0f}" for size in sizes)


def case_row(case: str, text: str, image: Path) -> list[object]:
    model, *flags = shlex.split(case)
    with redirect_stdout(io.StringIO()) as output:
        snugfit_main(["plan", model, *flags, "--json"])
    plan = json.loads(output.getvalue())
    planned = [cpu_bytes(devices) for devices in plan["ranks"]]

    command = [*SNUGFIT, "run", model, *flags, "--max-tokens", "8", "--json"]
    prompt = prompt_that_fills_context(model, plan, text)
    if plan["image_tokens"]:
        # The text goes in the system message, so that the image comes last, when the KV cache is full.
        command += ["--system", prompt, "--image", str(image)]
        prompt = "What?"
    peaks, answer = run_with_peaks(command, prompt)

    ratios = ", ".join(f"{bound / peak:.2f}" for bound, peak in zip(planned, peaks, strict=True))
    return [Path(model).name, f"`{shlex.join(flags)}`", answer["prompt_tokens"], in_mib(planned), in_mib(peaks), ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="'MODEL FLAGS'")
    parser.add_argument("--text", type=Path, required=True, help="JSONL of articles")
    args = parser.parse_args()

    text = " ".join(read_articles(args.text))[:100_000]
    with tempfile.TemporaryDirectory() as folder:
        image = Path(folder, "image.png")
        Image.effect_mandelbrot((4096, 4096), (-2, -1.5, 1, 1.5), 20).convert("RGBA").save(image)
        print(describe_machine())
        rows = [case_row(case, text, image) for case in args.cases]
        print_table(["model", "flags", "prompt", "plan MiB", "peak MiB", "plan / peak"], rows)


if __name__ == "__main__":
    main()
