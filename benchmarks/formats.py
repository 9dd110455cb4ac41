"""Each kind of weight on the native kernels: random matrices of a 1.7B model's shape, far more than a cache holds."""

import statistics
import sys
import time
from pathlib import Path

import torch

from common import describe_machine, print_table
from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.model.offload import MemoryStore

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.helpers.matrices import KINDS, of_kind

ROWS, COLUMNS, MATRICES, ROUNDS, PROMPT_TOKENS = 8192, 2048, 24, 7, 144


def seconds(layers: list, tokens: int) -> float:
    x, started = torch.randn(tokens, COLUMNS), time.perf_counter()
    for layer in layers:
        layer(x)
    return (time.perf_counter() - started) / len(layers)


def main() -> None:
    kernels, memory, layers, stored = CpuKernels(), MemoryStore(), {}, {}
    for kind in (kind for kind in KINDS if "cut" not in kind):
        weight = of_kind(kind, ROWS, COLUMNS + 16 * (kind == "nvfp4"))
        packed, stored[kind] = kernels.pack(weight), weight.nbytes
        layers[kind] = [kernels.linear(memory.keep(packed), None) for _ in range(MATRICES)]
    rounds = [
        {kind: (seconds(own, 1), seconds(own[:2], PROMPT_TOKENS)) for kind, own in layers.items()}
        for _ in range(ROUNDS)
    ]
    times = {kind: [statistics.median(one[kind][n] for one in rounds) for n in (0, 1)] for kind in layers}
    read = {kind: stored[kind] / times[kind][0] / 1e9 for kind in layers}
    operations = 2 * ROWS * COLUMNS * PROMPT_TOKENS / 1e9
    print(describe_machine())
    rows = [
        [kind, f"{read[kind]:.1f}", f"{read[kind] / read['int4']:.2f}", f"{operations / times[kind][1]:.0f}"]
        for kind in layers
    ]
    print_table(["", "one token, stored GB/s", "over int4", "a prompt, GOP/s"], rows)


if __name__ == "__main__":
    main()
