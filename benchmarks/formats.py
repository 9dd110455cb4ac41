"""Each kind of weight on the native kernels: random matrices of a 1.7B model's shape, more than CPU caches hold."""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from common import describe_machine, print_table
from snugfit.kernels.cpu.kernels import CpuKernels
from snugfit.model.offload import MemoryStore

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.helpers.matrices import GGUF_TYPES, KINDS, of_kind

ROWS = 8192
COLUMNS = 2048
MATRICES = 24
ROUNDS = 7
PREFILL_TOKENS = 144


@dataclass
class Case:
    """Copies of one kind of weight, and the seconds that one of them took in each round."""

    layers: list[torch.nn.Module]
    stored_bytes: int
    decode_seconds: list[float] = field(default_factory=list)
    prefill_seconds: list[float] = field(default_factory=list)

    @property
    def decode_gb_per_second(self) -> float:
        return self.stored_bytes / statistics.median(self.decode_seconds) / 1e9

    @property
    def prefill_gop_per_second(self) -> float:
        return 2 * ROWS * COLUMNS * PREFILL_TOKENS / statistics.median(self.prefill_seconds) / 1e9


def make_case(kind: str, kernels: CpuKernels, store: MemoryStore) -> Case:
    columns = COLUMNS + 16 if kind == "nvfp4" else COLUMNS  # of_kind drops NVFP4's last 16
    weight = of_kind(kind, ROWS, columns)
    packed = kernels.pack(weight)
    layers = [kernels.linear(store.keep(packed), None) for _ in range(MATRICES)]
    return Case(layers, packed.nbytes if kind in GGUF_TYPES else weight.nbytes)


def seconds_per_layer(layers: list[torch.nn.Module], tokens: int) -> float:
    x = torch.randn(tokens, COLUMNS)
    started = time.perf_counter()
    for layer in layers:
        layer(x)
    return (time.perf_counter() - started) / len(layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", action="store_true", help="GGUF's types, beside int4")
    kinds = ["int4", *GGUF_TYPES] if parser.parse_args().gguf else KINDS
    kernels = CpuKernels()
    store = MemoryStore()
    cases = {kind: make_case(kind, kernels, store) for kind in kinds if "sharded" not in kind}
    for _ in range(ROUNDS):
        for case in cases.values():
            case.decode_seconds.append(seconds_per_layer(case.layers, 1))
            case.prefill_seconds.append(seconds_per_layer(case.layers[:2], PREFILL_TOKENS))

    int4_speed = cases["int4"].decode_gb_per_second
    rows = []
    for kind, case in cases.items():
        speed = case.decode_gb_per_second
        rows.append([kind, f"{speed:.1f}", f"{speed / int4_speed:.2f}", f"{case.prefill_gop_per_second:.0f}"])
    print(describe_machine())
    print_table(["", "one token, stored GB/s", "over int4", "prefill, GOP/s"], rows)


if __name__ == "__main__":
    main()
