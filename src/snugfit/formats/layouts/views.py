"""Makes entries out of others by joining, selecting and transposing rows. Nothing is read."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from snugfit.formats.layouts import gguf, mxfp4
from snugfit.formats.layouts.entry import Entry, View

ADDRESSABLE_ROWS = (mxfp4.LAYOUT, gguf.LAYOUT)  # the quantized layouts whose readers take a `first_row`


def joined(name: str, parts: Sequence[Entry]) -> Entry:
    """The rows of all the parts, one part below another."""
    if len(parts) == 1:
        return parts[0]
    rows = sum(part.shape[0] for part in parts)
    return Entry(
        name=name,
        shape=(rows, *parts[0].shape[1:]),
        tensors=tuple(dict.fromkeys(tensor for part in parts for tensor in part.tensors)),
        scheme=next((part.scheme for part in parts if part.scheme), None),
        layout="joined",
        parts=tuple(parts),
    )


def take_rows(entry: Entry, rows: range) -> Entry:
    if rows == range(entry.shape[0]):
        return entry
    if entry.parts:
        return joined(entry.name, _parts_within(entry, rows))
    shape = (len(rows), *entry.shape[1:])
    if entry.view:
        selected = entry.view.rows[rows.start : rows.stop : rows.step]
        return replace(entry, shape=shape, view=replace(entry.view, rows=selected))
    has_addressable_rows = entry.scheme is None or entry.layout in ADDRESSABLE_ROWS
    if entry.is_contiguous and has_addressable_rows and rows.step == 1:
        return replace(entry, shape=shape, first_row=entry.first_row + rows.start)
    return _viewed(entry, shape, View(entry, rows))


def transposed(matrix: Entry) -> Entry:
    """A quantized matrix can be read only once it has been transposed back."""
    rows, columns = matrix.shape
    view = matrix.view
    if view and view.is_transposed and view.base.shape == (columns, rows):
        return view.base
    return _viewed(matrix, (columns, rows), View(matrix, range(columns), is_transposed=True))


def unstacked(stack: Entry) -> list[Entry]:
    """An entry for each index of a stored tensor's first dimension."""
    if stack.layout == mxfp4.LAYOUT:
        return [transposed(expert) for expert in mxfp4.experts_of(stack)]
    count, *shape = stack.shape
    return [replace(stack, shape=tuple(shape), first_row=index * shape[0]) for index in range(count)]


def _viewed(base: Entry, shape: tuple[int, ...], view: View) -> Entry:
    return Entry(base.name, shape, base.tensors, base.scheme, base.layout, view=view)


def _parts_within(entry: Entry, rows: range) -> list[Entry]:
    parts = []
    start = 0
    for part in entry.parts:
        stop = start + part.shape[0]
        if start <= rows[-1] and stop > rows[0]:
            inside = rows[bisect_left(rows, start) : bisect_left(rows, stop)]
            if inside:
                parts.append(take_rows(part, range(inside[0] - start, inside[-1] - start + 1, rows.step)))
        start = stop
    return parts
