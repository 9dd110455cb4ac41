"""What the benchmarks have in common: the machine's name, measured child processes and Markdown tables."""

import json
import math
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from snugfit.kernels.cpu.kernels import native_cpu

SNUGFIT = [sys.executable, "-m", "snugfit"]


@dataclass(frozen=True)
class Run:
    seconds: float  # wall time, from start to exit
    peak_bytes: int  # of resident memory
    finished: bool


def describe_machine() -> str:
    return f"{_cpu_name()}, {native_cpu()[0]}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return platform.processor()
    fields = {}
    for line in cpuinfo.read_text().splitlines():
        key, _, value = line.partition(":")
        fields[key.strip()] = value.strip()
    return f"{fields.get('model name')} (family {fields.get('cpu family')}, model {fields.get('model')})"


def read_articles(path: Path) -> list[str]:
    """The `text` of each line of a JSONL file."""
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]


def peak_memory(pid: int) -> int:
    """A process's peak resident bytes, as the kernel counts them. It is 0 once the process has ended."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return 0
    for line in status.splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    return 0


def measure(command: Sequence[object], log: Path, timeout: float = math.inf) -> Run:
    """Runs a command with its output in `log`, and kills it after `timeout` seconds."""
    started = time.perf_counter()
    peak = 0
    with log.open("w") as output:
        child = psutil.Popen([str(word) for word in command], stdout=output, stderr=subprocess.STDOUT)
        while child.poll() is None:
            peak = peak_memory(child.pid) or peak
            if time.perf_counter() - started > timeout:
                child.kill()
                child.wait()
                return Run(time.perf_counter() - started, peak, finished=False)
            time.sleep(0.1)
    if child.returncode:
        raise SystemExit(f"{command[0]} exited with {child.returncode}:\n{log.read_text()[-3000:]}")
    return Run(time.perf_counter() - started, peak, finished=True)


@contextmanager
def serving(model: object, *flags: str) -> Iterator[tuple[str, int]]:
    """Runs `snugfit serve` on a free loopback port, and yields its URL and process id."""
    command = [*SNUGFIT, "serve", str(model), "--port", "0", "--json", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            yield url, server.pid
        finally:
            server.terminate()


def median_and_range(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    separator = ["---"] * len(header)
    for row in (header, separator, *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
