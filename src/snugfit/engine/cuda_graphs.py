"""CUDA graphs: a decode step is captured once for each batch size, and then replayed with no Python in between."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.utils.slow_path_log import SlowPathLog

_TOLERANCE = 0.03  # the relative error allowed between a replay and eager mode


class _CapturedGraph(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    output: Tensor


class CudaGraphs:
    def __init__(self, device: torch.device, can_replay: Callable[[], bool], slow_paths: SlowPathLog) -> None:
        self.slow_paths = slow_paths
        self.can_replay = can_replay
        self.captured: dict[tuple[torch.Size, ...], _CapturedGraph] = {}  # by the shapes of the inputs
        self.has_failed = False
        self.capturer = GraphCapturer(device)

    def run(self, inputs: list[Tensor], compute: Callable[[], Tensor]) -> Tensor:
        """Replays the graph for inputs of these shapes, or else calls `compute` and captures it.

        Of all that `compute` reads, only `inputs` may change between steps. The result lasts until the next step.
        """
        shapes = tuple(tensor.shape for tensor in inputs)
        captured = self.captured.get(shapes)
        if captured and self.can_replay():
            for static_input, new_input in zip(captured.inputs, inputs, strict=True):
                static_input.copy_(new_input)
            captured.graph.replay()
            return captured.output

        eager_output = compute()  # this also compiles and checks each kernel
        if not self.has_failed and self.can_replay() and eager_output.isfinite().all():
            try:
                self.captured[shapes] = self._capture(inputs, compute, eager_output)
            except RuntimeError as error:
                self.slow_paths.report(f"Decoding runs without CUDA graphs: {error!s:.200}")
                self.has_failed = True
                compute()  # a wrong replay has written to the KV cache
        return eager_output

    def _capture(self, inputs: list[Tensor], compute: Callable[[], Tensor], eager_output: Tensor) -> _CapturedGraph:
        graph, output = self.capturer.capture(compute)
        graph.replay()
        error = (output.float() - eager_output).norm()
        if not error <= _TOLERANCE * eager_output.float().norm():  # NaN fails too
            raise RuntimeError("a replay gave another result.")
        return _CapturedGraph(graph, inputs, output)


class GraphCapturer:
    """A model's graphs share one memory pool. They share a stream too, since cuBLAS keeps a workspace for each."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.pool: Any = None

    def capture(self, compute: Callable[[], Tensor]) -> tuple[Any, Tensor]:
        graph = torch.cuda.CUDAGraph()
        capturing = torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local")
        # Without the outer context, a failed capture would leave the thread on the capture stream.
        with torch.cuda.stream(self.stream), capturing:
            output = compute()
        self.pool = graph.pool()
        return graph, output
