"""Times a matmul's tile sizes as a model loads, and keeps the fastest on disk."""

import hashlib
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from triton.testing import do_bench

from snugfit.config.engine_config import default_disk_folder
from snugfit.kernels.checks import fault_of
from snugfit.utils.slow_path_log import SlowPathLog

MIN_TUNED_ELEMENTS = 2**22  # a smaller matrix takes as long as its launch, whatever the tiles
_MAX_SECONDS = 60  # for one load. The next load goes on from there.

Config = dict[str, Any]


def candidates(default: Config) -> list[Config]:
    """The default, and its neighbours."""
    block_n = default["BLOCK_N"]
    block_k = default["BLOCK_K"]
    warps = default["num_warps"]
    changes = [{}, {"BLOCK_N": block_n // 2}, {"BLOCK_N": 2 * block_n, "num_warps": 2 * warps}]
    if "BLOCK_M" in default:
        changes.append({"BLOCK_K": 2 * block_k, "num_stages": 2})
    else:
        changes.append({"BLOCK_K": 2 * block_k, "num_warps": 2 * warps})
    return [default | change for change in changes]


class Tuner:
    def __init__(self, slow_paths: SlowPathLog) -> None:
        self.slow_paths = slow_paths
        self.folder = default_disk_folder() / "tiles"
        self.seconds_left: float = _MAX_SECONDS

    def best(self, key: object, default: Config, run: Callable[[Config], Tensor], expected: Tensor) -> Config:
        """The fastest config with which `run` gives what is expected. `key` is what else the time depends on."""
        configs = candidates(default)
        description = repr((key, configs, _device_name(expected.device), triton.__version__))
        path = self.folder / f"{hashlib.sha256(description.encode()).hexdigest()[:32]}.json"
        kept = _read(path)
        if kept in configs:
            return configs[configs.index(kept)]
        if self.seconds_left <= 0:
            self.slow_paths.report("Some Triton tiles are not tuned yet. The next load tunes more of them.")
            return default

        started = time.perf_counter()
        right = [config for config in configs if fault_of(partial(run, config), expected) is None]
        best = min(right, key=lambda config: _milliseconds(partial(run, config)), default=default)
        self.seconds_left -= time.perf_counter() - started
        if right:
            self._write(path, best)
        return best

    def _write(self, path: Path, config: Config) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(config))
        except OSError as error:
            self.slow_paths.report(f"Tuned tiles cannot be kept in {self.folder}: {error.strerror}.")


def _read(path: Path) -> object:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):  # it is missing, or another rank is writing it
        return None


def _milliseconds(run: Callable[[], Tensor]) -> float:
    return do_bench(run, warmup=2, rep=10, return_mode="median")


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
