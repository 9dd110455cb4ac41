"""What the parts of a placed model know of the forward pass that is running. transformers' code does not carry it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from snugfit.architectures.mixers import MixerCache
from snugfit.config.constants import pages_for
from snugfit.kernels.interface import BatchMetadata, Span
from snugfit.model.adapters.selection import ActiveAdapters, Selection
from snugfit.model.devices import to_device
from snugfit.model.encoded_images import EncodedImages
from snugfit.utils.units import ceil_div


@dataclass
class ScheduledSequence:
    """The tokens of one sequence that a step computes. It is plain data, so that it can be sent to every rank."""

    tokens: list[int]
    start: int  # the position of tokens[0]
    seq_len: int  # of the whole sequence, which is more than `end` during chunked prefill
    # These are the sequence's page tables and not copies, so they gain the pages allocated for draft tokens.
    pages: list[int]
    sliding_pages: list[int]
    id: int = 0  # under which its state outside pages is kept
    # With M-RoPE, the tokens' position on each axis. Where a list is too short, it goes on in steps of one.
    position_ids: list[list[int]] | None = None
    images: EncodedImages | None = None  # where the tokens are those of images
    token_row: int | None = None  # if the last token is still on the device, its row among the last step's tokens
    adapter: int = 0  # its slot
    has_draft_tokens: bool = False  # if so, its state may have to be rewound

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def span(self, is_sliding: bool = False) -> Span:
        if not is_sliding:
            return Span(self.start, self.end, self.pages)
        # Sliding-window layers overwrite their few pages in turn.
        num_pages = pages_for(self.end)
        pages = self.sliding_pages * ceil_div(num_pages, len(self.sliding_pages))
        return Span(self.start, self.end, pages[:num_pages])

    def positions(self, axis: int) -> list[int]:
        if not self.position_ids:
            return list(range(self.start, self.end))
        given = self.position_ids[axis][: len(self.tokens)]
        return given + [given[-1] + step for step in range(1, len(self.tokens) - len(given) + 1)]

    def part(self, start: int, end: int) -> "ScheduledSequence":
        """The tokens from position `start` to position `end`."""
        rows = slice(start - self.start, end - self.start)
        position_ids = None
        if self.position_ids:
            position_ids = [self.positions(axis)[rows] for axis in range(len(self.position_ids))]
        images = self.images.part(range(rows.start, rows.stop)) if self.images else None
        token_row = self.token_row if end == self.end else None
        tokens = self.tokens[rows]
        return replace(self, tokens=tokens, start=start, position_ids=position_ids, images=images, token_row=token_row)


class ForwardContext:
    def __init__(self, config: Any) -> None:
        self.config = config
        self.caches: dict[int, Any] = {}  # each sequence's state outside pages, by its id
        self.adapters = ActiveAdapters()
        self.begin([])

    def begin(self, batch: list[ScheduledSequence], unfused: bool = False) -> None:
        """With no batch, the pass is only for the code after the output layer, and the blocks are skipped."""
        self.batch = batch
        self.unfused = unfused
        self.has_draft_tokens = any(scheduled.has_draft_tokens for scheduled in batch)
        images = batch[0].images if batch else None
        self.two_way_masks: dict[int, Tensor] = images.two_way_masks if images else {}
        self._attending = range(len(batch))  # the sequences that attention is given
        self._metadata: dict[tuple[torch.device, bool, range], BatchMetadata] = {}
        self._moved: dict[tuple[int, torch.device, torch.dtype], tuple[Any, Any]] = {}

    @property
    def lengths(self) -> list[int]:
        return [len(scheduled.tokens) for scheduled in self.batch]

    def metadata(self, device: torch.device, is_sliding: bool) -> BatchMetadata:
        """It is built once for each device and kind of page table."""
        key = (device, is_sliding, self._attending)
        metadata = self._metadata.get(key)
        if metadata is None:
            spans = [self.batch[index].span(is_sliding) for index in self._attending]
            metadata = BatchMetadata(spans, device)
            self._metadata[key] = metadata
        return metadata

    def set_metadata(self, device: torch.device, is_sliding: bool, metadata: BatchMetadata) -> None:
        """That of the whole batch, which has come with the step's upload."""
        self._metadata[device, is_sliding, range(len(self.batch))] = metadata

    def moved(self, value: Any, device: torch.device, dtype: torch.dtype) -> Any:
        """Moves an argument that many blocks get, such as RoPE's cos and sin, once to each device."""
        key = (id(value), device, dtype)
        if key not in self._moved:
            self._moved[key] = (value, to_device(value, device, dtype))  # holding `value` keeps its id unique
        return self._moved[key][1]

    def each_mixer_cache(self) -> Iterator[MixerCache]:
        """Yields each sequence's cache. Until the next is taken, attention is given that sequence alone."""
        selection = self.adapters.selection
        for index, scheduled in enumerate(self.batch):
            if scheduled.id not in self.caches:
                self.caches[scheduled.id] = MixerCache(config=self.config)
            cache = self.caches[scheduled.id]
            cache.start = scheduled.start
            self._attending = range(index, index + 1)
            if selection.is_mixed:
                self.adapters.selection = Selection((scheduled.adapter,))
            yield cache
        self._attending = range(len(self.batch))
        self.adapters.selection = selection
