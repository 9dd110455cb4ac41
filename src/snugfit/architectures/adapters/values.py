"""The values that a parameter has once an adapter's change is applied to it."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from snugfit.architectures.adapters.changes import Change, have_same_values, read_values
from snugfit.architectures.adapters.matching import is_head_tied
from snugfit.checkpoint import ties
from snugfit.config.constants import chunk_elements
from snugfit.formats.codecs import read_weight
from snugfit.weights import DenseWeight, Weight

if TYPE_CHECKING:
    from snugfit.architectures.meta_model import MetaModel


class ChangedParameter:
    def __init__(self, base: "MetaModel", name: str, change: Change) -> None:
        self.base = base
        self.name = name
        self.change = change

    def start(self) -> Weight:
        """What the new token rows and the low-rank product apply to."""
        if self.change.saved:
            return DenseWeight(self.change.saved_values())
        return read_weight(self.base.checkpoint, self.base.entries[self.name])

    def merged(self) -> Tensor:
        """The whole parameter, in float32."""
        values = self.start().dequantize().clone()
        if self.change.token_rows or self.change.low_rank:
            self.apply(values, range(values.shape[0]), range(values.shape[1]))
        return values

    def apply(self, window: Tensor, rows: range, columns: range) -> None:
        """Changes, in place, a float32 window of the matrix that `start` gives."""
        self._add(window, rows, columns)
        if self.gains is not None:
            window *= self.gains[rows.start : rows.stop, None]

    @cached_property
    def gains(self) -> Tensor | None:
        """DoRA multiplies each row by its magnitude over its length."""
        low_rank = self.change.low_rank
        if not (low_rank and low_rank.magnitude):
            return None
        lengths: list[Tensor] = []
        first_row = 0
        for chunk in self.start().row_chunks(chunk_elements(on_gpu=False)):
            values = chunk.dequantize().clone()
            self._add(values, range(first_row, first_row + len(values)), range(values.shape[1]))
            lengths.append(values.norm(dim=1))
            first_row += len(values)
        return read_values(low_rank.magnitude).float() / torch.cat(lengths)

    def _add(self, window: Tensor, rows: range, columns: range) -> None:
        token_rows = self.change.token_rows
        if token_rows:
            for index, token in enumerate(token_rows.tokens):
                if token in rows:
                    values = read_values(token_rows.values, range(index, index + 1))
                    window[token - rows.start] = values[0, columns.start : columns.stop]
        if self.change.low_rank:
            up, down = self.change.low_rank.read()
            window += up[rows.start : rows.stop] @ down[:, columns.start : columns.stop]


def changed_config(base: "MetaModel", changes: dict[str, Change], is_merged: bool) -> dict[str, Any]:
    """The base's config, with the adapter's vocabulary. It is untied if the embedding and the head come to differ."""
    config = base.checkpoint.config
    embedding = changes.get(f"{base.embedding_name}.weight", Change())
    head = changes.get(f"{base.head_name}.weight", Change())
    if is_head_tied(base):
        is_alike = have_same_values(embedding.saved, head.saved)
        if is_merged and (embedding.low_rank or head.low_rank or embedding.token_rows is not head.token_rows):
            is_alike = False
        if not is_alike:
            config = ties.untied(config)
    if embedding.saved:
        growth = embedding.saved.shape[0] - base.entries[f"{base.embedding_name}.weight"].shape[0]
        if growth:
            config = _with_vocab_size(config, base.config.vocab_size + growth)
    return config


def _with_vocab_size(config: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    text_config = config.get("text_config")
    if not isinstance(text_config, dict):
        return config | {"vocab_size": vocab_size}
    outer = {"vocab_size": vocab_size} if "vocab_size" in config else {}
    return config | outer | {"text_config": text_config | {"vocab_size": vocab_size}}
