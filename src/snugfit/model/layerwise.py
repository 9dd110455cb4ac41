"""Runs a model one block at a time, so that only one block need be in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from snugfit.architectures.attention import set_handler
from snugfit.architectures.spec import BlockSpec
from snugfit.architectures.stubs import BlockList, Stub, arguments_of, first_output, replacing
from snugfit.architectures.tensors import token_dim
from snugfit.data.windows import MultimodalWindow, Window
from snugfit.model.attention import RoundCache, WholeAttention
from snugfit.model.handover import Handover, hidden_states_of, skip_block, with_hidden_states
from snugfit.model.lazy import release
from snugfit.model.loader import LazyLoader
from snugfit.model.rotary import switch_rope_per_sequence
from snugfit.model.vision import language_model_of
from snugfit.model.window_images import BytesStore, WindowImages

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

    @property
    def has_images(self) -> bool:
        return isinstance(self.windows[0], MultimodalWindow)

    def ids(self, device: torch.device) -> Tensor:
        """An image's tokens are negative in a window. Their embeddings are replaced later."""
        return torch.tensor([[max(token, 0) for window in self.windows for token in window]], device=device)


class Handovers(NamedTuple):
    """Where a block finds what earlier blocks handed on for each batch, and where it leaves that for the next."""

    source: BytesStore
    target: BytesStore | None = None


def batch_tokens(device: torch.device) -> int:
    return _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS


def batches_of(windows: list[Window], max_tokens: int) -> list[Batch]:
    """Packs the windows in order. A window that has images, or is longer than `max_tokens`, gets a batch to itself."""
    batches: list[Batch] = []
    start = 0
    for window in windows:
        end = start + len(window)
        can_join = batches and not batches[-1].has_images and not isinstance(window, MultimodalWindow)
        if can_join and batches[-1].tokens + len(window) <= max_tokens:
            last = batches[-1]
            batches[-1] = Batch([*last.windows, window], slice(last.rows.start, end))
        else:
            batches.append(Batch([window], slice(start, end)))
        start = end
    return batches


class _Reached(BaseException):
    """Ends a forward pass at a block, with the block's args and kwargs, or with none if the model skips it."""


class LayerwiseRunner:
    """Runs the model's own forward on the real tokens and images, as far as one block. Nothing is traced.

    The blocks before it are stubs that return the stored output of the last of them, so that the code between blocks
    runs too. Hidden states are [tokens, features]. A step is a block's index, unless the model is looped.
    """

    def __init__(self, loader: LazyLoader, windows: list[Window], image_store: BytesStore | None = None) -> None:
        self.loader = loader
        self.meta_model = loader.meta_model
        self.spec = self.meta_model.spec
        self.device = loader.device
        self.hidden_size = self.spec.hidden_size
        self.batches = batches_of(windows, max_tokens=batch_tokens(self.device) if self.spec.packs_windows else 0)
        self.tokens = sum(len(window) for window in windows)
        self.images = WindowImages(loader, {} if image_store is None else image_store)

        self._on_block: Callable[..., Any] = skip_block  # takes a step, and its block's args and kwargs
        self._batch: Batch | None = None
        self._is_sequential = self.spec.is_sequential
        self._num_calls = 0  # of blocks, in the present pass
        self._image_arguments: dict[str, Any] = {}
        self._cached_key: object = None  # most batches have the same lengths, and so the same arguments
        self._cached_arguments: Any = None
        self.model = loader.model_without_blocks()
        stubs = [Stub(partial(self._call_stub, index), block) for index, block in enumerate(self.meta_model.blocks)]
        self.model.set_submodule(self.meta_model.blocks_name, BlockList(stubs))
        if self.spec.vision_modules:
            language_model = language_model_of(self.model, self.meta_model)
            language_model.register_forward_pre_hook(self._add_images, with_kwargs=True)
        if self.spec.long_rope_threshold:
            switch_rope_per_sequence(self.model, self.spec.long_rope_threshold, self._spans)

    @cached_property
    def _first_step(self) -> int:
        return next(step for step in range(len(self.spec.steps)) if self._block_spec(step).runs_on_text)

    def _block_spec(self, step: int) -> BlockSpec:
        return self.spec.blocks[self.spec.steps[step]]

    def embed(self, into: Rows) -> None:
        """Stores the hidden states as they reach the first block."""
        for batch in self.batches:
            args, kwargs = self._arguments_at(self._first_step, batch, hidden=None, handover=Handover())
            into[batch.rows] = _to_rows(hidden_states_of(args, kwargs), batch.tokens).cpu()
        self.images.release_encoder()
        release(self.model)

    def run(
        self,
        block: nn.Module,
        step: int,
        batch: Batch,
        hidden: Tensor,
        round_cache: RoundCache | None = None,
        handovers: Handovers | None = None,
    ) -> Tensor:
        """Runs the block of `step` on the output of the step before. `handovers` matter if the model hands on."""
        hidden = hidden.to(self.device)
        handover = Handover()
        if handovers and step > 0:
            handover = self.read_handover(handovers.source, batch, like=hidden)
        hidden, handover = self.run_with_handover(block, step, batch, hidden, handover, round_cache)
        if handovers and handovers.target is not None and self.spec.hands_on:
            handovers.target[batch.rows.start] = handover.to_bytes()
        return hidden

    def read_handover(self, store: BytesStore, batch: Batch, like: Tensor) -> Handover:
        if not self.spec.hands_on:
            return Handover()
        return Handover.from_bytes(store[batch.rows.start], like)

    def run_with_handover(
        self,
        block: nn.Module,
        step: int,
        batch: Batch,
        hidden: Tensor,
        handover: Handover,
        round_cache: RoundCache | None = None,
    ) -> tuple[Tensor, Handover]:
        arguments = self._arguments(step, batch, hidden, handover)
        if not arguments:
            return hidden, handover
        args, kwargs = arguments
        visible = self.images.two_way_masks(batch.windows[0], batch.rows.start).get(step)
        for attention in self._block_spec(step).attentions:
            handler = WholeAttention(attention, batch.lengths, visible, round_cache)
            set_handler(block.get_submodule(attention.name), handler)
        output = block(*args, **kwargs)
        return _to_rows(first_output(output), batch.tokens), handover.after(step, self.spec, args, kwargs, output)

    def head_inputs(self, batch: Batch, hidden: Tensor, handovers: BytesStore) -> Tensor:
        """Runs the code between the last block, whose output `hidden` is, and the output layer."""
        hidden = hidden.to(self.device)
        return self.head_inputs_with_handover(batch, hidden, self.read_handover(handovers, batch, like=hidden))

    def head_inputs_with_handover(self, batch: Batch, hidden: Tensor, handover: Handover) -> Tensor:
        self._on_block = partial(self._replay, hidden, handover)
        args, _ = arguments_of(self.model, self.meta_model.head_name, lambda: self._forward(batch))
        return args[0].flatten(0, -2)

    def logits(self, head_inputs: Tensor) -> Tensor:
        """Runs the output layer on any rows, and the code after it. A pass on one token leads the model there."""
        name = self.meta_model.head_name
        head = self.model.get_submodule(name)
        self._on_block = lambda step, *args, **kwargs: skip_block(self._block_spec(step), *args, **kwargs)
        with replacing(self.model, {name: Stub(lambda _: head(head_inputs.to(self.device)[None]), head)}):
            return _logits_of(self._forward(Batch([[0]], slice(0, 1))))

    def stock_logits(self, tokens: list[int]) -> Tensor:
        """Runs transformers' whole forward, with its own attention and masks. A layerwise run must match this."""
        loader = replace(self.loader, is_stock=True)

        def load_and_run(index: int, /, *args: Any, **kwargs: Any) -> Any:
            return loader.block(index)(*args, **kwargs)

        model = loader.model_without_blocks()
        stubs = [Stub(partial(load_and_run, index), block) for index, block in enumerate(self.meta_model.blocks)]
        model.set_submodule(self.meta_model.blocks_name, BlockList(stubs))
        return _logits_of(model(input_ids=torch.tensor([tokens], device=self.device), use_cache=False))

    def _arguments(self, step: int, batch: Batch, hidden: Tensor, handover: Handover) -> Any:
        """The args and kwargs of the block of `step`, or nothing if the model skips it for this batch."""
        if not self.spec.is_chained or not self.images.are_only_embeddings(batch.windows[0], batch.rows.start):
            return self._arguments_at(step, batch, hidden, handover)
        key = (step, batch.lengths)
        if key != self._cached_key:
            as_text = Batch([[0] * length for length in batch.lengths], batch.rows)
            args, kwargs = self._arguments_at(step, as_text, hidden=None, handover=handover)
            like = hidden_states_of(args, kwargs).to("meta")
            self._cached_arguments = with_hidden_states(like, args, kwargs)
            self._cached_key = key
        args, kwargs = self._cached_arguments
        return with_hidden_states(_from_rows(hidden, like=hidden_states_of(args, kwargs)), args, kwargs)

    def _arguments_at(self, step: int, batch: Batch, hidden: Tensor | None, handover: Handover) -> Any:
        def on_block(called: int, /, *args: Any, **kwargs: Any) -> Any:
            if called == step:
                raise _Reached(args, kwargs)
            if called > step:
                raise _Reached
            if hidden is None:
                return skip_block(self._block_spec(called), *args, **kwargs)
            return self._replay(hidden, handover, called, *args, **kwargs)

        self._on_block = on_block
        try:
            self._forward(batch)
        except _Reached as reached:
            if reached.args and hidden is not None and step == self._first_step:
                return with_hidden_states(_from_rows(hidden, like=hidden_states_of(*reached.args)), *reached.args)
            return reached.args
        return ()

    def _replay(self, hidden: Tensor, handover: Handover, step: int, /, *args: Any, **kwargs: Any) -> Any:
        output = _from_rows(hidden, like=hidden_states_of(args, kwargs))
        if not self.spec.is_chained:  # the code between blocks may change it in place
            output = output.clone()
        return handover.replay(step, self._block_spec(step), output, args, kwargs)

    def _forward(self, batch: Batch) -> Any:
        self._batch = batch
        self._num_calls = 0
        self._image_arguments = self.images.arguments(batch.windows[0], batch.rows.start)
        inputs = {"input_ids": batch.ids(self.device)}
        if not self.spec.general_reason:
            positions = [torch.arange(length, device=self.device) for length in batch.lengths]
            inputs["position_ids"] = torch.cat(positions)[None]
        try:
            return self.model(**inputs, use_cache=False)
        finally:
            self._image_arguments = {}

    def _call_stub(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        step = index if self._is_sequential else self._num_calls
        self._num_calls += 1
        return self._on_block(step, *args, **kwargs)

    def _add_images(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args, kwargs | self._image_arguments

    def _spans(self) -> list[tuple[int, int]]:
        return [(length, length) for length in self._batch.lengths] if self._batch else []


def _logits_of(output: Any) -> Tensor:
    return (output.logits if hasattr(output, "logits") else first_output(output))[0]


def _to_rows(hidden: Tensor, num_tokens: int) -> Tensor:
    """A model with several residual streams has them all in a token's row."""
    return hidden.movedim(token_dim(hidden, num_tokens) or 0, 0).flatten(1)


def _from_rows(rows: Tensor, like: Tensor) -> Tensor:
    dim = token_dim(like, len(rows)) or 0
    return rows.view(like.movedim(dim, 0).shape).movedim(0, dim)
