"""Carries text through a model one block at a time, so that only one block need be in memory."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from snugfit.data.windows import MultimodalWindow, Window
from snugfit.model.attention import RoundCache, WholeSequences
from snugfit.model.lazy import release
from snugfit.model.loader import LazyLoader
from snugfit.model.stubs import Stub, arguments_of, first_of, replacing
from snugfit.model.vision import IMAGE_TOKEN, ImageEncoder

_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 8192


class Rows(Protocol):
    """A row for each token: a tensor, or a table on disk."""

    def __getitem__(self, index: slice | Tensor, /) -> Tensor: ...
    def __setitem__(self, index: slice | Tensor, values: Tensor, /) -> None: ...


@dataclass(frozen=True, eq=False)
class Batch:
    windows: list[Window]
    rows: slice

    @property
    def tokens(self) -> int:
        return self.rows.stop - self.rows.start

    def ids(self, device: torch.device) -> Tensor:
        return torch.tensor([[token for window in self.windows for token in window]], device=device)


def batch_tokens(device: torch.device) -> int:
    return _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS


def batches_of(windows: list[Window], limit: int) -> list[Batch]:
    batches: list[Batch] = []
    end = 0
    for window in windows:
        last = batches.pop() if batches and batches[-1].tokens + len(window) <= limit else Batch([], slice(end, end))
        end += len(window)
        batches.append(Batch([*last.windows, window], slice(last.rows.start, end)))
    return batches


class LayerwiseRunner:
    """The model's own code makes each block's arguments, with stubs in place of the blocks. Nothing is traced."""

    def __init__(self, loader: LazyLoader, windows: list[Window]) -> None:
        self.loader, self.meta_model, self.device = loader, loader.meta_model, loader.device
        self.batches = batches_of(windows, batch_tokens(self.device) if self.meta_model.family.is_known else 0)
        self.tokens = sum(map(len, windows))
        self.shell = loader.shell(vision=any(isinstance(window, MultimodalWindow) for window in windows))
        self._stream: Tensor | None = None  # what the stubs return; None passes their input on
        self._in_tuples = False
        self._last: tuple[object, tuple[Any, ...], dict[str, Any]] = None, (), {}  # most batches are of one shape
        self.shell.set_submodule(
            self.meta_model.blocks_name, nn.ModuleList(Stub(self._pass, block) for block in self.meta_model.blocks)
        )
        if not self.meta_model.family.is_known:
            probe = Batch([[0, 0]], slice(0, 2))
            self._in_tuples = not isinstance(self._call(loader.block(0), 0, probe, self.entry(probe)), Tensor)

    @cached_property
    def hidden_size(self) -> int:
        return self.entry(Batch([[0]], slice(0, 1))).shape[-1]

    def embed(self, into: Rows) -> None:
        for batch in self.batches:
            into[batch.rows] = self.entry(batch).cpu()
        release(self.shell)

    def entry(self, batch: Batch) -> Tensor:
        """[tokens, features], as they reach the first block."""
        ids = batch.ids(self.device)
        inputs = {"input_ids": ids}
        if images := [p for window in batch.windows if isinstance(window, MultimodalWindow) for p in window.images]:
            image_encoder, embedded = ImageEncoder(self.meta_model), self.shell.get_input_embeddings()(ids.clamp(min=0))
            seen = (
                image_encoder.features(self.shell, image_encoder.prepare(image), self.device, torch.float32)
                for image in images
            )
            embedded[ids == IMAGE_TOKEN] = torch.cat(list(seen))
            inputs = {"inputs_embeds": embedded}
        positional, keywords = self._arguments(0, batch, None, **inputs)
        return (positional[0] if positional else keywords["hidden_states"])[0]

    def run(
        self, block: nn.Module, index: int, batch: Batch, hidden: Tensor, round_cache: RoundCache | None = None
    ) -> Tensor:
        return first_of(self._call(block, index, batch, hidden, round_cache))[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """What the model makes of its last block's output [tokens, features]."""
        self._stream = hidden.to(self.device)[None]
        try:
            ids = torch.zeros(1, len(hidden), dtype=torch.long, device=self.device)
            return self._forward(ids)
        finally:
            self._stream = None

    def logits_in_one_pass(self, window: Window) -> Tensor:
        """By the model's own forward, which reads each block as it reaches it. A walk must give the same."""

        def run(index: int, *positional: Any, **keywords: Any) -> Any:
            return self.loader.block(index)(*positional, **keywords)

        stubs = (Stub(partial(run, index), block) for index, block in enumerate(self.meta_model.blocks))
        with replacing(self.shell, {self.meta_model.blocks_name: nn.ModuleList(stubs)}):
            return self._forward(torch.tensor([window], device=self.device))

    def _forward(self, ids: Tensor) -> Tensor:
        output = self.shell(input_ids=ids, use_cache=False)
        return (output.logits if hasattr(output, "logits") else first_of(output))[0]

    def _call(
        self, block: nn.Module, index: int, batch: Batch, hidden: Tensor, round_cache: RoundCache | None = None
    ) -> Any:
        shape = index, [len(window) for window in batch.windows], id(round_cache)  # the keywords keep it alive
        if not (self.meta_model.family.is_known and shape == self._last[0]):
            ids = batch.ids(self.device).clamp(min=0)  # a block's arguments may be looked up by token
            with torch.no_grad():
                positional, keywords = self._arguments(index, batch, round_cache, input_ids=ids)
            keywords.pop("hidden_states", None)
            self._last = shape, positional[1:], keywords
        return block(hidden.to(self.device)[None], *self._last[1], **self._last[2])

    def _arguments(
        self, index: int, batch: Batch, round_cache: RoundCache | None, **inputs: Any
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.meta_model.family.is_known:
            lengths = [len(window) for window in batch.windows]
            positions = torch.cat([torch.arange(length, device=self.device) for length in lengths])[None]
            inputs |= {"position_ids": positions, "sequences": WholeSequences(lengths, round_cache)}
        return arguments_of(
            self.shell, self.meta_model.block_names[index], lambda: self.shell(**inputs, use_cache=False)
        )

    def _pass(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        hidden = hidden_states if self._stream is None else self._stream
        return (hidden, None, None) if self._in_tuples else hidden
