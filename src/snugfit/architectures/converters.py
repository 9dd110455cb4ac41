"""Applies transformers' weight converters to entries.

Operations that only stack, join, split or reorder rows give entries that read just their rows, and stay packed.
The rest are run by transformers' own code, on floats, each time that the entry is read.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading

from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.formats.codecs.tensors import DTYPES, read_dense
from snugfit.formats.layouts import Entry
from snugfit.formats.layouts.views import joined, take_rows, transposed, unstacked
from snugfit.utils.errors import InputError

Shape = tuple[int, ...]
Sources = dict[str, list[Entry]]  # by the converter's source pattern that they match


@dataclass
class Conversion:
    """One use of a converter: stored entries, and the parameters of the stock model that they become."""

    converter: Any
    shapes: dict[str, Shape]  # of the parameters, by their names, in the converter's order
    model: Any
    checkpoint: Checkpoint
    sources: Sources = field(default_factory=dict)

    def entries(self) -> dict[str, Entry]:
        operands = [entry for pattern in self.converter.source_patterns for entry in self.sources.get(pattern, [])]
        results = self._by_rows(operands, list(self.shapes.values()), row_dim=0)
        return dict(zip(self.shapes, results or self._lazily(self.sources), strict=True))

    def slices(self) -> dict[str, list[Entry]]:
        """For parameters that are stacks of experts: each expert's slice of each."""
        if len(self.shapes) > 1 and not self._is_stored_apart:
            raise self._error("several stacks of experts are made from one, which snugfit cannot read")
        patterns = [pattern for pattern in self.converter.source_patterns if pattern in self.sources]
        by_pattern = {pattern: self._stored_slices(self.sources[pattern]) for pattern in patterns}
        result: dict[str, list[Entry]] = {}
        start = 0
        for name, (num_experts, *shape) in self.shapes.items():
            result[name] = []
            for index in range(start, start + num_experts):
                operands = {pattern: slices[index] for pattern, slices in by_pattern.items()}
                result[name].append(self._slice(operands, tuple(shape)))
            start += num_experts
        return result

    @property
    def _is_stored_apart(self) -> bool:
        return any("*" in pattern for pattern in self.sources)

    def _stored_slices(self, entries: list[Entry]) -> list[Entry]:
        slices = entries
        if not self._is_stored_apart:
            if len(entries[0].shape) < 2:
                raise self._error(f"{entries[0].name} is no stack of experts")
            slices = unstacked(entries[0])
        num_experts = sum(shape[0] for shape in self.shapes.values())
        if len(slices) != num_experts:
            raise InputError(
                f"{self.checkpoint.folder}: {CONFIG} calls for {num_experts} experts, and {len(slices)} are stored "
                f"like {entries[0].name}. A tensor is missing, or the config is wrong."
            )
        return slices

    def _slice(self, operands: dict[str, Entry], shape: Shape) -> Entry:
        results = self._by_rows(list(operands.values()), [shape], row_dim=1)
        if results:
            return results[0]
        # The operations are run on a stack of this one expert.
        stacks = {pattern: [entry] for pattern, entry in operands.items()}
        return self._lazily(stacks, is_slice=True)[0]

    def _by_rows(self, operands: list[Entry], shapes: list[Shape], row_dim: int) -> list[Entry] | None:
        """The results, or None if an operation does more than move rows. `row_dim` is the rows' dimension to them."""
        for operation in self.converter.operations:
            results = self._apply(operation, operands, shapes, row_dim)
            if results is None:
                return None
            operands = results
        return operands if len(operands) == len(shapes) else None

    def _apply(self, operation: Any, operands: list[Entry], shapes: list[Shape], row_dim: int) -> list[Entry] | None:
        first = operands[0]
        is_slice = row_dim == 1
        match operation:
            case loading.MergeModulelist(dim=0) if is_slice:
                return operands
            case loading.ErnieFuseAndSplitTextVisionExperts(stack_dim=0, concat_dim=1) if is_slice:
                return [self._joined(operands)]
            case loading.Concatenate(dim=dim) if dim == row_dim:
                return [self._joined(operands)]
        if len(operands) > 1 or not first.shape:
            return None
        rows = first.shape[0]
        match operation:
            case loading.Chunk(dim=dim) if dim == row_dim and rows % len(shapes) == 0:
                return _split(first, [rows // len(shapes)] * len(shapes))
            case loading.Split(dim=dim) if dim == row_dim and rows == sum(shape[0] for shape in shapes):
                return _split(first, [shape[0] for shape in shapes])
            case loading.Interleave(dim=dim, inverse=False) if dim == row_dim and rows % 2 == 0:
                return [joined(first.name, [take_rows(first, range(start, rows, 2)) for start in (0, 1)])]
            case loading.Transpose() if len(first.shape) == 2:
                if operation.check_dims and first.shape == shapes[0]:
                    return operands
                if {operation.dim0, operation.dim1} == {row_dim, row_dim + 1} and not first.scheme:
                    return [transposed(first)]
        return None

    def _joined(self, operands: list[Entry]) -> Entry:
        for operand in operands:
            if not operand.shape or operand.shape[1:] != operands[0].shape[1:]:
                raise self._error(f"{operand.name} has shape {list(operand.shape)}, which does not fit the other parts")
        return joined(next(iter(self.shapes)), operands)

    def _lazily(self, sources: Sources, is_slice: bool = False) -> list[Entry]:
        operands = [entry for entries in sources.values() for entry in entries]
        for operand in operands:
            if operand.scheme:
                raise self._error(f"{operand.name} is quantized, and these operations take only floats")

        def run(read: Callable[[Entry], Tensor], name: str) -> Tensor:
            if not is_slice:
                return self._run(sources, read)[name]
            return self._run(sources, lambda entry: read(entry)[None])[name][0]

        def compute(name: str) -> Tensor:
            return run(partial(read_dense, self.checkpoint), name)

        tensors = tuple(tensor for operand in operands for tensor in operand.tensors)
        entries = []
        for name in self.shapes:
            try:
                shape = tuple(run(self._on_meta_device, name).shape)
            except Exception as error:  # transformers raises many types for tensors that do not fit
                raise self._error(f"{operands[0].name} does not fit {CONFIG} ({error})") from error
            entries.append(Entry(name, shape, tensors, compute=partial(compute, name)))
        return entries

    def _run(self, sources: Sources, read: Callable[[Entry], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)  # it keeps the tensors that it is given
        first_target = next(iter(self.shapes))
        for pattern, entries in sources.items():
            for entry in entries:
                converter.add_tensor(first_target, entry.name, pattern, partial(read, entry))
        results = converter.convert(first_target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def _on_meta_device(self, entry: Entry) -> Tensor:
        return torch.empty(entry.shape, dtype=DTYPES[self.checkpoint.tensors[entry.tensors[0]].dtype], device="meta")

    def _error(self, cause: str) -> InputError:
        operations = " and ".join(type(operation).__name__ for operation in self.converter.operations)
        target = next(iter(self.shapes))
        return InputError(f"{self.checkpoint.folder}: transformers makes {target} by {operations}, but {cause}.")


def _split(entry: Entry, sizes: list[int]) -> list[Entry]:
    return [take_rows(entry, range(start, stop)) for start, stop in pairwise([0, *accumulate(sizes)])]
