"""Runs a model one block at a time, so that only one block need be in memory."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from snugfit.data.windows import MultimodalWindow, Window
from snugfit.model.attention import RoundCache, WholeSequences
from snugfit.model.lazy import release
from snugfit.model.loader import LazyLoader
from snugfit.model.stubs import Stub, arguments_of, first_output, replacing
from snugfit.model.vision import IMAGE_TOKEN, ImageEncoder

_CPU_BATCH_TOKENS = 1024
_GPU_BATCH_TOKENS = 8192


class Rows(Protocol):
    """A row for each token: a tensor, or a table on disk."""

    def __getitem__(self, index: slice | Tensor, /) -> Tensor: ...
    def __setitem__(self, index: slice | Tensor, values: Tensor, /) -> None: ...


@dataclass(frozen=True, eq=False)
class Batch:
    """Windows that are packed into one forward pass."""

    windows: list[Window]
    rows: slice  # of their tokens, among those of all batches

    @property
    def tokens(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def lengths(self) -> list[int]:
        return [len(window) for window in self.windows]

    def ids(self, device: torch.device) -> Tensor:
        return torch.tensor([[token for window in self.windows for token in window]], device=device)


def batch_tokens(device: torch.device) -> int:
    return _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS


def batches_of(windows: list[Window], max_tokens: int) -> list[Batch]:
    """Packs the windows in order. A window longer than `max_tokens` gets a batch to itself."""
    batches: list[Batch] = []
    start = 0
    for window in windows:
        end = start + len(window)
        if batches and batches[-1].tokens + len(window) <= max_tokens:
            last = batches[-1]
            batches[-1] = Batch([*last.windows, window], slice(last.rows.start, end))
        else:
            batches.append(Batch([window], slice(start, end)))
        start = end
    return batches


class _BlockArguments(NamedTuple):
    """What a block is called with besides its hidden states."""

    key: object  # for a known family, calls with equal keys have equal arguments
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class LayerwiseRunner:
    """The model's forward makes each block's arguments, with stubs in place of the blocks. Nothing is traced."""

    def __init__(self, loader: LazyLoader, windows: list[Window]) -> None:
        self.loader = loader
        self.meta_model = loader.meta_model
        self.device = loader.device
        is_known = self.meta_model.family.is_known
        # Other families run transformers' attention, which takes one sequence at a time.
        self.batches = batches_of(windows, max_tokens=batch_tokens(self.device) if is_known else 0)
        self.tokens = sum(len(window) for window in windows)

        self._stub_output: Tensor | None = None  # with None, the stubs pass their input on
        self._blocks_return_tuples = False
        self._cached_arguments = _BlockArguments(None, (), {})  # most batches have the same lengths
        has_images = any(isinstance(window, MultimodalWindow) for window in windows)
        self.model = loader.model_without_blocks(vision=has_images)
        stubs = nn.ModuleList(Stub(self._stub_forward, block) for block in self.meta_model.blocks)
        self.model.set_submodule(self.meta_model.blocks_name, stubs)
        if not is_known:
            probe = Batch([[0, 0]], slice(0, 2))
            output = self._call_block(loader.block(0), 0, probe, self.first_block_input(probe))
            self._blocks_return_tuples = not isinstance(output, Tensor)

    @cached_property
    def hidden_size(self) -> int:
        return self.first_block_input(Batch([[0]], slice(0, 1))).shape[-1]

    def embed(self, into: Rows) -> None:
        for batch in self.batches:
            into[batch.rows] = self.first_block_input(batch).cpu()
        release(self.model)

    def first_block_input(self, batch: Batch) -> Tensor:
        """Returns the hidden states [tokens, features] as they reach the first block."""
        ids = batch.ids(self.device)
        images = []
        for window in batch.windows:
            if isinstance(window, MultimodalWindow):
                images += window.images
        inputs = {"inputs_embeds": self._embed_with_images(ids, images)} if images else {"input_ids": ids}
        args, kwargs = self._capture_arguments(0, batch, round_cache=None, **inputs)
        hidden = args[0] if args else kwargs["hidden_states"]
        return hidden[0]

    def run(
        self, block: nn.Module, index: int, batch: Batch, hidden: Tensor, round_cache: RoundCache | None = None
    ) -> Tensor:
        """Runs block `index` on the batch's hidden states [tokens, features]."""
        return first_output(self._call_block(block, index, batch, hidden, round_cache))[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the logits for the last block's output [tokens, features]."""
        self._stub_output = hidden.to(self.device)[None]
        try:
            ids = torch.zeros(1, len(hidden), dtype=torch.long, device=self.device)
            return self._forward(ids)
        finally:
            self._stub_output = None

    def logits_in_one_pass(self, window: Window) -> Tensor:
        """Runs the model's whole forward, loading each block as it is reached. A layerwise run must match this."""

        def load_and_run(index: int, *args: Any, **kwargs: Any) -> Any:
            return self.loader.block(index)(*args, **kwargs)

        stubs = [Stub(partial(load_and_run, index), block) for index, block in enumerate(self.meta_model.blocks)]
        with replacing(self.model, {self.meta_model.blocks_name: nn.ModuleList(stubs)}):
            return self._forward(torch.tensor([window], device=self.device))

    def _embed_with_images(self, ids: Tensor, images: list[str | bytes]) -> Tensor:
        encoder = ImageEncoder(self.meta_model)
        embedded = self.model.get_input_embeddings()(ids.clamp(min=0))
        features = [encoder.features(self.model, encoder.prepare(one), self.device, torch.float32) for one in images]
        embedded[ids == IMAGE_TOKEN] = torch.cat(features)
        return embedded

    def _forward(self, ids: Tensor) -> Tensor:
        output = self.model(input_ids=ids, use_cache=False)
        logits = output.logits if hasattr(output, "logits") else first_output(output)
        return logits[0]

    def _call_block(
        self, block: nn.Module, index: int, batch: Batch, hidden: Tensor, round_cache: RoundCache | None = None
    ) -> Any:
        # The cached kwargs keep `round_cache` alive, so no other object can take its id.
        key = (index, batch.lengths, id(round_cache))
        if not self.meta_model.family.is_known or key != self._cached_arguments.key:
            ids = batch.ids(self.device).clamp(min=0)  # a block's arguments may be looked up by token
            with torch.no_grad():
                args, kwargs = self._capture_arguments(index, batch, round_cache, input_ids=ids)
            kwargs.pop("hidden_states", None)
            self._cached_arguments = _BlockArguments(key, args[1:], kwargs)
        arguments = self._cached_arguments
        return block(hidden.to(self.device)[None], *arguments.args, **arguments.kwargs)

    def _capture_arguments(
        self, index: int, batch: Batch, round_cache: RoundCache | None, **inputs: Any
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Runs the model on `inputs` as far as block `index`, and returns that block's args and kwargs."""
        if self.meta_model.family.is_known:
            positions = [torch.arange(length, device=self.device) for length in batch.lengths]
            inputs["position_ids"] = torch.cat(positions)[None]
            inputs["sequences"] = WholeSequences(batch.lengths, round_cache)
        forward = partial(self.model, **inputs, use_cache=False)
        return arguments_of(self.model, self.meta_model.block_names[index], forward)

    def _stub_forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        hidden = hidden_states if self._stub_output is None else self._stub_output
        return (hidden, None, None) if self._blocks_return_tuples else hidden
