"""Makes a checkpoint read as the float model that its adapter is merged into. Each tensor keeps its name and layout."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from snugfit.architectures.adapters.changes import Change
from snugfit.architectures.adapters.computed import ComputedTensor, dequantized
from snugfit.architectures.adapters.matching import changes_of
from snugfit.architectures.adapters.values import ChangedParameter, changed_config
from snugfit.checkpoint.header import FLOAT_DTYPES, StoredTensor
from snugfit.checkpoint.reader import Checkpoint
from snugfit.formats.codecs.tensors import DTYPES, bytes_of
from snugfit.formats.layouts import Entry
from snugfit.utils.errors import InputError

if TYPE_CHECKING:
    from snugfit.architectures.meta_model import MetaModel

# Changes a window of a parameter in place, given the window's rows and columns.
_Edit = Callable[[Tensor, range, range], None]


@dataclass(frozen=True)
class _Patch:
    """An edit to those rows of a parameter that lie in one matrix of a stored tensor."""

    edit: _Edit
    first_row: int  # of the parameter
    matrix: Entry
    places: range  # where the parameter's rows are among the matrix's rows, or if transposed among its columns
    is_transposed: bool

    def apply(self, values: Tensor, stored_rows: range) -> None:
        first = max(stored_rows.start, self.matrix.first_row)
        stop = min(stored_rows.stop, self.matrix.first_row + self.matrix.shape[0])
        if first >= stop:
            return
        window = values[first - stored_rows.start : stop - stored_rows.start]
        rows = range(first - self.matrix.first_row, stop - self.matrix.first_row)
        columns = range(values.shape[1])
        if self.is_transposed:
            window = window.T
            rows, columns = columns, rows
        num_before = len(range(self.places.start, rows.start, self.places.step))
        places = range(self.places.start, min(self.places.stop, rows.stop), self.places.step)[num_before:]
        if places:
            window = window[places.start - rows.start : places.stop - rows.start : places.step]
            first_row = self.first_row + num_before
            self.edit(window, range(first_row, first_row + len(places)), columns)


def merge_adapter(checkpoint: Checkpoint, open_model: Callable[[Checkpoint], "MetaModel"]) -> None:
    """Replaces the checkpoint's `config` and `tensors`. A quantized base is dequantized, in all its layers."""
    assert checkpoint.adapter and checkpoint.base
    base = open_model(checkpoint.base)
    if base.catalog.quantized:
        base = open_model(dequantized(base))
    changes = changes_of(checkpoint.adapter, base)
    config = changed_config(base, changes, is_merged=True)
    merger = _Merger(checkpoint, base)
    merger.place_head(changes, is_tied=config.get("tie_word_embeddings") is not False)
    for name, change in changes.items():
        merger.add(name, change)
    checkpoint.config = config
    checkpoint.files = base.checkpoint.files
    checkpoint.tensors = merger.merged_tensors()


class _Merger:
    def __init__(self, checkpoint: Checkpoint, base: "MetaModel") -> None:
        assert checkpoint.adapter
        self.folder = checkpoint.adapter.folder
        self.base = base
        self.entries = dict(base.entries)
        self.tensors = dict(base.checkpoint.tensors)
        self.dtypes: dict[str, str] = {}  # of the tensors that a saved one has replaced
        self.patches: dict[str, list[_Patch]] = defaultdict(list)

    def place_head(self, changes: dict[str, Change], is_tied: bool) -> None:
        """A head that is stored as the embedding either goes on to be, or gets a tensor of its own."""
        head = f"{self.base.head_name}.weight"
        entry = self.entries[head]
        if entry is not self.entries[f"{self.base.embedding_name}.weight"]:
            return
        if is_tied:
            changes.pop(head, None)
            return
        self.tensors[head] = self.tensors[self._whole_tensor(head)]
        self.entries[head] = Entry(head, entry.shape, (head,))

    def add(self, name: str, change: Change) -> None:
        if change.saved:
            stored_name = self._whole_tensor(name)
            self.dtypes[stored_name] = self.tensors[stored_name].dtype
            self.tensors[stored_name] = change.saved
            if not change.is_transposed:
                self.entries[name] = Entry(name, change.saved.shape, (stored_name,))
        if change.token_rows or change.low_rank:
            self._patch(name, ChangedParameter(self.base, name, change).apply)
        if change.low_rank and change.low_rank.read_bias:
            bias = name.removesuffix("weight") + "bias"
            if bias not in self.entries:
                raise InputError(f"{self.folder}: lora_bias cannot be merged, since the model has no {bias}.")
            self._patch(bias, partial(_add_bias, change.low_rank.read_bias))

    def merged_tensors(self) -> dict[str, StoredTensor]:
        tensors = dict(self.tensors)
        for name in self.dtypes.keys() | self.patches.keys():
            start = tensors[name]
            dtype = self.dtypes.get(name, start.dtype)
            patches = self.patches[name]
            if patches or (dtype != start.dtype and dtype in FLOAT_DTYPES):
                row_size = prod(patches[0].matrix.shape[1:]) if patches else 1
                compute = partial(_merged_rows, start, row_size, patches)
                tensors[name] = ComputedTensor(dtype, start.shape, self.folder, 0, row_size, compute)
        return tensors

    def _patch(self, name: str, edit: _Edit) -> None:
        first_row = 0
        for matrix, places, is_transposed in self._pieces(name, self.entries[name]):
            self.patches[matrix.tensors[0]].append(_Patch(edit, first_row, matrix, places, is_transposed))
            first_row += len(places)

    def _pieces(self, name: str, entry: Entry) -> Iterator[tuple[Entry, range, bool]]:
        if entry.parts:
            for part in entry.parts:
                yield from self._pieces(name, part)
        elif entry.is_contiguous:
            yield entry, range(entry.shape[0]), False
        elif entry.view and entry.view.base.is_contiguous:
            yield entry.view.base, entry.view.rows, entry.view.is_transposed
        else:
            raise InputError(f"{self.folder}: {name} cannot be merged, since transformers converts it as it loads.")

    def _whole_tensor(self, name: str) -> str:
        entry = self.entries[name]
        if entry.view and name in self.base.name_map.transposed:
            entry = entry.view.base
        if not entry.is_contiguous or entry.shape != self.tensors[entry.tensors[0]].shape:
            raise InputError(f"{self.folder}: the saved {name} cannot be merged, since the base stores it otherwise.")
        return entry.tensors[0]


def _merged_rows(start: StoredTensor, row_size: int, patches: list[_Patch], rows: range) -> Tensor:
    stored = torch.empty(len(rows), row_size, dtype=DTYPES[start.dtype], device="cpu")
    start.read_into(bytes_of(stored), rows.start * row_size * stored.itemsize)
    values = stored.float()
    for patch in patches:
        patch.apply(values, rows)
    return values


def _add_bias(read_bias: Callable[[], Tensor], window: Tensor, rows: range, columns: range) -> None:
    window += read_bias()[rows.start : rows.stop, None]
