"""CUDA graphs: a decode step is captured at start-up for some batch sizes, and replayed with no Python in between."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.config.constants import PAGE_SIZE
from snugfit.distributed.group import ProcessGroup
from snugfit.kernels.transfers import Upload
from snugfit.model.adapters.selection import Selection
from snugfit.model.forward_context import ScheduledSequence
from snugfit.model.hoisting import HoistedCall
from snugfit.model.pass_inputs import ALL_ROWS, PassInputs
from snugfit.model.stage import Stage

_TOLERANCE = 0.03  # the relative error allowed between a replay and eager mode
_SPATIAL_AXES = 3  # of M-RoPE, after any that is only for masks


class CaptureError(Exception):
    """Says why there are no graphs. All ranks raise it together."""


class _CapturedGraph(NamedTuple):
    graph: Any
    inputs: PassInputs
    hoisted: list[HoistedCall]


class CudaGraphs:
    """A graph goes from token ids to logits. Each of its rows is one token, so draft tokens are rows like any other."""

    def __init__(
        self, stage: Stage, group: ProcessGroup, max_pages: int, can_replay: Callable[[], bool], adapters: set[int]
    ) -> None:
        """`adapters` are the slots that a row may have."""
        self._adapters = adapters
        self.captured: dict[int, _CapturedGraph] = {}  # by batch size
        self._stage = stage
        self._group = group
        self._max_pages = max_pages
        self._can_replay = can_replay
        self._capturer = GraphCapturer(stage.home.device)
        self._logits = torch.empty(0, device=stage.home.device)  # all graphs write to it
        self.hidden_states = torch.empty(0, device=stage.home.device)  # the same, for an MTP layer

    def capture(self, sizes: Iterable[int]) -> None:
        """It overwrites page 0, and so must come before any request."""
        largest_first = sorted(sizes, reverse=True)  # the others then fit in the memory that it has taken
        self._logits = self._logits.new_empty(largest_first[0], self._stage.spec.vocab_size, dtype=torch.float32)
        draft = self._stage.placed.costs.draft
        if draft and draft.inventory.is_mtp:
            shape = (largest_first[0], draft.inventory.spec.hidden_size)
            self.hidden_states = self._logits.new_empty(shape, dtype=self._stage.home.dtype)
        for size in largest_first:
            self.captured[size] = self._capture(size)
            self._check(size)

    def takes(self, batch: list[ScheduledSequence], rows: list[int]) -> bool:
        num_tokens = sum(len(scheduled.tokens) for scheduled in batch)
        if len(rows) != num_tokens or num_tokens > max(self.captured, default=0):
            return False
        if any(scheduled.adapter not in self._adapters for scheduled in batch):
            return False
        # Ranks must all choose alike, so they keep to what their kernels' checks said at start-up.
        return all(map(_is_plain_text, batch)) and (self._group.world_size > 1 or self._can_replay())

    def run(self, batch: list[ScheduledSequence], upload: Upload, last_tokens: Tensor | None = None) -> Tensor:
        """Returns the logits of every token. They last until the next step."""
        tokens = [token for scheduled in batch for token in _single_tokens(scheduled)]
        size = min(size for size in self.captured if size >= len(tokens))
        captured = self.captured[size]
        # Padding repeats the last token, which writes the same keys to the same slot.
        padded = tokens + tokens[-1:] * (size - len(tokens))

        inputs = self._stage.upload_inputs(padded, ALL_ROWS, upload, last_tokens)
        captured.inputs.input_ids.copy_(inputs.input_ids)
        captured.inputs.position_ids.copy_(inputs.position_ids)
        if captured.inputs.adapters.token_slots is not None:
            assert inputs.adapters.token_slots is not None
            captured.inputs.adapters.token_slots.copy_(inputs.adapters.token_slots)
        for is_sliding, metadata in inputs.metadata.items():
            captured.inputs.metadata[is_sliding].copy_from(metadata)
        self._stage.context.begin(padded)
        for call in captured.hoisted:
            call.run()
        captured.graph.replay()
        return self._logits[: len(tokens)]

    def _capture(self, size: int) -> _CapturedGraph:
        stage = self._stage
        batch = self._probe_batch(size, shift=0)
        inputs = stage.upload_inputs(batch, ALL_ROWS, Upload(stage.home.device))
        inputs = replace(inputs, adapters=Selection.of(self._adapters, inputs.adapters.token_slots))
        for metadata in inputs.metadata.values():
            metadata.widen(self._max_pages)  # a graph's page table cannot change its shape

        def forward() -> None:
            stage.hidden_states = []
            self._logits[:size].copy_(stage.run(batch, inputs))
            if len(self.hidden_states):
                self.hidden_states[:size].copy_(stage.hidden_states[0])

        with stage.hoister.recording() as hoisted:
            forward()  # this compiles, tunes and checks each kernel
        self._agree(None if self._can_replay() else "a kernel's fallback needs the host")
        graph = None
        failure = None
        try:
            with stage.hoister.substituting(hoisted):
                graph = self._capturer.capture(forward)
        except RuntimeError as error:
            failure = f"{error!s:.200}"
        self._agree(failure)
        return _CapturedGraph(graph, inputs, hoisted)

    def _check(self, size: int) -> None:
        """Other tokens at other positions show whether the graph has kept any value of the step that it captured."""
        stage = self._stage
        batch = self._probe_batch(size, shift=1)
        stage.hidden_states = []
        expected = stage.run(batch, stage.upload_inputs(batch, ALL_ROWS, Upload(stage.home.device)))
        error = (self.run(batch, Upload(stage.home.device)) - expected).norm()
        is_close = error <= _TOLERANCE * expected.norm()  # NaN fails too
        self._agree(None if is_close else "a replay gave another result")

    def _probe_batch(self, size: int, shift: int) -> list[ScheduledSequence]:
        """The first tokens of one sequence, over and over. Rows at one position have one token."""
        first_token = self._stage.spec.vocab_size // 2 + shift
        adapter = max(self._adapters) if shift else 0
        batch = []
        for row in range(size):
            position = (row + shift) % PAGE_SIZE
            token = (first_token + position) % self._stage.spec.vocab_size
            batch.append(ScheduledSequence([token], position, position + 1, [0], sliding_pages=[0], adapter=adapter))
        return batch

    def _agree(self, failure: str | None) -> None:
        """A rank that replayed alone would wait for the others for ever."""
        failures = [reason for reason in self._group.all_gather_object(failure) if reason]
        if failures:
            raise CaptureError(failures[0])


def _is_plain_text(scheduled: ScheduledSequence) -> bool:
    """After an image, M-RoPE's positions lag behind the tokens, but are the same on each axis."""
    if scheduled.images:
        return False
    axes = (scheduled.position_ids or [])[-_SPATIAL_AXES:]
    return all(axis == axes[0] for axis in axes)


def _single_tokens(scheduled: ScheduledSequence) -> list[ScheduledSequence]:
    if scheduled.position_ids:
        scheduled = replace(scheduled, position_ids=scheduled.position_ids[-1:])
    if len(scheduled.tokens) == 1:
        return [scheduled]
    return [scheduled.part(position, position + 1) for position in range(scheduled.start, scheduled.end)]


class GraphCapturer:
    """A model's graphs share one memory pool. They share a stream too, since cuBLAS keeps a workspace for each."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.pool: Any = None

    def capture(self, compute: Callable[[], None]) -> Any:
        graph = torch.cuda.CUDAGraph()
        capturing = torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local")
        # Without the outer context, a failed capture would leave the thread on the capture stream.
        with torch.cuda.stream(self.stream), capturing:
            compute()
        self.pool = graph.pool()
        return graph
