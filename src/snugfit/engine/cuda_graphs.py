"""CUDA graphs: a decoding step is recorded once for each batch size, and then replayed with no Python in between."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.utils.slow_path_log import SlowPathLog

_TOLERANCE = 0.03


class _CapturedGraph(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    output: Tensor


class CudaGraphs:
    def __init__(self, device: torch.device, can_replay: Callable[[], bool], slow_paths: SlowPathLog) -> None:
        self.slow_paths = slow_paths
        self.can_replay = can_replay
        self.captured: dict[int, _CapturedGraph] = {}
        self.has_failed, self.capturer = False, GraphCapturer(device)

    def run(self, sequences: int, inputs: list[Tensor], compute: Callable[[], Tensor]) -> Tensor:
        """`compute` may depend on nothing that changes but `inputs`. The result lasts until the next step."""
        if (recording := self.captured.get(sequences)) and self.can_replay():
            for kept, new in zip(recording.inputs, inputs, strict=True):
                kept.copy_(new)
            recording.graph.replay()
            return recording.output
        expected = compute()  # it also compiles and checks each kernel
        if not self.has_failed and self.can_replay() and expected.isfinite().all():
            try:
                self.captured[sequences] = self._record(inputs, compute, expected)
            except RuntimeError as error:
                self.slow_paths.report(f"Decoding runs without CUDA graphs: {error!s:.200}")
                self.has_failed = True
                compute()  # a wrong replay has written to the cache
        return expected

    def _record(self, inputs: list[Tensor], compute: Callable[[], Tensor], expected: Tensor) -> _CapturedGraph:
        graph, output = self.capturer.capture(compute)
        graph.replay()
        if not (output.float() - expected).norm() <= _TOLERANCE * expected.float().norm():
            raise RuntimeError("a replay gave another result.")
        return _CapturedGraph(graph, inputs, output)


class GraphCapturer:
    """A model's graphs share memory, and a stream, for which cuBLAS keeps a workspace in that memory."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.pool: Any = None

    def capture(self, compute: Callable[[], Tensor]) -> tuple[Any, Tensor]:
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local")
        with torch.cuda.stream(self.stream), capture:  # alone, one that fails leaves the thread on its stream
            output = compute()
        self.pool = graph.pool()
        return graph, output
