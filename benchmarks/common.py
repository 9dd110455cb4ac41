"""What the benchmarks share: the machine's name, measured child processes and Markdown tables."""

import json
import platform
import statistics
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from snugfit.kernels.cpu.kernels import instruction_sets


def describe_machine() -> str:
    name = platform.processor()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = (line.partition(":") for line in cpuinfo.read_text().splitlines())
        fields = {key.strip(): value.strip() for key, _, value in lines}
        name = f"{fields.get('model name')} (family {fields.get('cpu family')}, model {fields.get('model')})"
    return f"{name}, {instruction_sets()[0]}, {torch.get_num_threads()} threads, torch {torch.__version__}"


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    finished: bool


def peak_of(pid: int) -> int:
    """Resident memory, as the kernel counts it. 0 once the process has ended."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return 0


def measured(command: Sequence[object], log: Path, limit: float = float("inf")) -> Run:
    """Wall time from start to exit, and peak resident memory. A run that passes `limit` seconds is stopped."""
    started, peak = time.perf_counter(), 0
    with log.open("w") as output:
        child = psutil.Popen([str(word) for word in command], stdout=output, stderr=subprocess.STDOUT)
        while child.poll() is None:
            peak = peak_of(child.pid) or peak
            if time.perf_counter() - started > limit:
                child.kill()
                child.wait()
                return Run(time.perf_counter() - started, peak, finished=False)
            time.sleep(0.1)
    if child.returncode:
        raise SystemExit(f"{command[0]} exited with {child.returncode}:\n{log.read_text()[-3000:]}")
    return Run(time.perf_counter() - started, peak, finished=True)


@contextmanager
def serving(model: object, *flags: str) -> Iterator[tuple[str, int]]:
    """The URL and process id of `snugfit serve`, on a free loopback port."""
    command = [sys.executable, "-m", "snugfit", "serve", str(model), "--port", "0", "--json", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield json.loads(server.stdout.readline())["url"], server.pid
        finally:
            server.terminate()


def with_range(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def arguments_for_quality(description: str | None, work: str) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument("model")
    parser.add_argument("--peer-python", required=True, help="the Python of an environment with llmcompressor")
    parser.add_argument("--calibration", type=Path, required=True, help="JSONL of WikiText articles")
    parser.add_argument("--wiki", type=Path, required=True, help="JSONL of other articles")
    parser.add_argument("--gsm8k", type=Path, required=True, help="JSONL of questions and answers")
    parser.add_argument("--work", type=Path, required=True, help=work)
    parser.add_argument("--seq-len", type=int, default=512)
    return parser


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
