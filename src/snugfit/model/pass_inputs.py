"""The tensors that one forward pass is given."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.kernels.interface import BatchMetadata
from snugfit.kernels.transfers import Upload
from snugfit.model.adapters.selection import Selection
from snugfit.model.forward_context import ScheduledSequence

ALL_ROWS = slice(None)


@dataclass(frozen=True)
class PassInputs:
    input_ids: Tensor  # [1, tokens]
    position_ids: Tensor  # [1, tokens], or with M-RoPE [axes, 1, tokens]
    metadata: dict[bool, BatchMetadata]  # by whether the page table is that of sliding windows
    rows: Tensor | slice | None  # that get logits
    adapters: Selection


def upload_inputs(
    batch: list[ScheduledSequence],
    rows: list[int] | slice | None,
    page_tables: Iterable[bool],
    image_id: int,
    upload: Upload,
    last_tokens: Tensor | None = None,
    has_adapters: bool = False,
) -> PassInputs:
    """Sends the upload. `last_tokens` are those that the last step sampled, which the host may not know yet."""
    tokens = [token if token >= 0 else image_id for scheduled in batch for token in scheduled.tokens]
    input_ids = upload.add_integers([tokens or [0]])
    position_ids = upload.add_integers(_position_ids(batch))
    metadata = {}
    for is_sliding in page_tables:
        spans = [scheduled.span(is_sliding) for scheduled in batch]
        metadata[is_sliding] = BatchMetadata(spans, upload.device, upload)
    staged_rows = upload.add_integers(rows) if isinstance(rows, list) else None
    sources = None
    if last_tokens is not None and any(scheduled.token_row is not None for scheduled in batch):
        sources = upload.add_integers([_token_sources(batch)])
    token_slots = None
    if has_adapters and batch:
        token_slots = upload.add_integers([scheduled.adapter for scheduled in batch for _ in scheduled.tokens])
    upload.send()

    ids = input_ids.tensor
    if sources and last_tokens is not None:
        ids = torch.where(sources.tensor >= 0, last_tokens[sources.tensor], ids)
    adapters = Selection()
    if token_slots:
        adapters = Selection.of((scheduled.adapter for scheduled in batch), token_slots.tensor)
    if staged_rows:
        return PassInputs(ids, position_ids.tensor, metadata, staged_rows.tensor, adapters)
    assert not isinstance(rows, list)
    return PassInputs(ids, position_ids.tensor, metadata, rows, adapters)


def _token_sources(batch: list[ScheduledSequence]) -> list[int]:
    """For each token, its row among the last step's, or -1."""
    sources: list[int] = []
    for scheduled in batch:
        sources += [-1] * len(scheduled.tokens)
        if scheduled.token_row is not None:
            sources[-1] = scheduled.token_row
    return sources


def _position_ids(batch: list[ScheduledSequence]) -> list[list[int]] | list[list[list[int]]]:
    num_axes = max((len(scheduled.position_ids or ()) for scheduled in batch), default=0)
    axes = []
    for axis in range(max(1, num_axes)):
        axes.append([position for scheduled in batch for position in scheduled.positions(axis)])
    return [[positions] for positions in axes] if num_axes > 1 else axes
