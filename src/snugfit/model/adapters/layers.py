"""Layers with adapters beside their weights. However many a batch has, a layer takes two more products."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from snugfit.model.adapters.selection import ActiveAdapters, Selection


@dataclass
class LayerChange:
    """What one adapter does to a layer `y = x @ weight.T + bias`, in this order. All are on the layer's device."""

    weight: Tensor | None = None  # takes the place of the layer's
    down: Tensor | None = None  # [rank, inputs]
    up: Tensor | None = None  # [rank, outputs]
    gain: Tensor | None = None  # multiplies y
    shift: Tensor | None = None  # is added to y


class LowRankStack:
    """The factors of all adapters, one below another. Each token keeps only the ranks of its own adapter."""

    def __init__(self, changes: dict[int, LayerChange], active: ActiveAdapters) -> None:
        self.active = active
        downs = {slot: change.down for slot, change in changes.items() if change.down is not None}
        ups = [change.up for change in changes.values() if change.up is not None]
        ends = accumulate(map(len, ups))
        self._ranks = {slot: range(end - len(down), end) for (slot, down), end in zip(downs.items(), ends, strict=True)}
        if ups:
            self.down = torch.cat(list(downs.values()))
            self.up = torch.cat(ups)
            owners = [slot for slot, ranks in self._ranks.items() for _ in ranks]
            self._owners = torch.tensor(owners, device=self.up.device)

    def span(self) -> slice | None:
        """The ranks that the active adapters need, with any that lie between them."""
        used = [self._ranks[slot] for slot in self.active.selection.slots if slot in self._ranks]
        return slice(used[0].start, used[-1].stop) if used else None

    def masked(self, hidden: Tensor, span: slice) -> Tensor:
        """It fills and does not multiply, since another adapter's ranks may have overflowed."""
        selection = self.active.selection
        if not selection.is_mixed:
            return hidden
        return hidden.masked_fill(selection.slots_beside(hidden)[..., None] != self._owners[span], 0)


class AdaptedLinear(nn.Module):
    def __init__(
        self, layer: nn.Module, bias: Tensor | None, changes: dict[int, LayerChange], active: ActiveAdapters
    ) -> None:
        super().__init__()
        self.layer = layer
        self.active = active
        self.layer_bias = bias
        self.stack = LowRankStack(changes, active)
        self.weights = {slot: change.weight for slot, change in changes.items() if change.weight is not None}
        self.gains = _BySlot({slot: change.gain for slot, change in changes.items()}, default=1)
        self.shifts = _BySlot({slot: change.shift for slot, change in changes.items()}, default=0)

    def forward(self, x: Tensor) -> Tensor:
        selection = self.active.selection
        out = self._product(x, selection).contiguous()
        span = self.stack.span()
        if span:
            hidden = self.stack.masked(linear(x, self.stack.down[span]), span)
            out.view(-1, out.shape[-1]).addmm_(hidden.reshape(-1, hidden.shape[-1]), self.stack.up[span])
        gain = self.gains.select(selection, out)
        if gain is not None:
            out *= gain
        shift = self.shifts.select(selection, out)
        return out if shift is None else out.add_(shift)

    def _product(self, x: Tensor, selection: Selection) -> Tensor:
        replaced = [slot for slot in selection.slots if slot in self.weights]
        if replaced and not selection.is_mixed:
            return linear(x, self.weights[replaced[0]], self.layer_bias)
        out = self.layer(x)
        for slot in replaced:  # only the output layer, which takes the rows of all passes at once
            is_own = selection.slots_beside(out)[..., None] == slot
            out = torch.where(is_own, linear(x, self.weights[slot], self.layer_bias), out)
        return out


class _BySlot:
    """A vector for each slot that has one."""

    def __init__(self, vectors: dict[int, Tensor | None], default: float) -> None:
        present = {slot: vector for slot, vector in vectors.items() if vector is not None}
        self._rows = {slot: row for row, slot in enumerate(present, 1)}
        if present:
            first = next(iter(present.values()))
            self._table = torch.stack([torch.full_like(first, default), *present.values()])
            # One more than the highest slot stands for all above it.
            rows = [self._rows.get(slot, 0) for slot in range(max(present) + 2)]
            self._row_of_slot = torch.tensor(rows, device=first.device)

    def select(self, selection: Selection, out: Tensor) -> Tensor | None:
        if not self._rows or self._rows.keys().isdisjoint(selection.slots):
            return None
        if not selection.is_mixed:
            return self._table[self._rows[selection.slots[0]]]
        slots = selection.slots_beside(out).clamp(max=len(self._row_of_slot) - 1)
        return self._table[self._row_of_slot[slots]]


@dataclass(frozen=True)
class AdaptedTable:
    """A table's look-up. In its stack, `down` is [rank, tokens of the vocabulary]."""

    look_up: Callable[[Tensor], Tensor]
    stack: LowRankStack
    saved: dict[int, Callable[[Tensor], Tensor]]  # the look-ups of adapters' own tables

    def __call__(self, ids: Tensor) -> Tensor:
        selection = self.stack.active.selection
        rows = self.look_up(ids)  # always, since other ranks take part in it
        if selection.slots[0] in self.saved:
            rows = self.saved[selection.slots[0]](ids)
        span = self.stack.span()
        if not span:
            return rows
        down = self.stack.down[span]
        ids = ids.to(down.device).clamp(max=down.shape[1] - 1)  # an image's token may have no row
        hidden = self.stack.masked(down.T[ids], span)
        return rows.to(down.device) + hidden @ self.stack.up[span]
