"""Which adapter each token of a pass has."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from snugfit.architectures.tensors import token_dim
from snugfit.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class Selection:
    """An adapter is known by its slot. Slot 0 is the model itself."""

    slots: tuple[int, ...] = (0,)  # those that any token may have, ascending
    token_slots: Tensor | None = None  # [tokens]
    _on_device: dict[torch.device, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, slots: Iterable[int], token_slots: Tensor | None = None) -> "Selection":
        return cls(tuple(sorted(set(slots))) or (0,), token_slots)

    @property
    def is_mixed(self) -> bool:
        return len(self.slots) > 1

    def then(self, later: "Selection") -> "Selection":
        """For these tokens and then the later ones."""
        if self.token_slots is None or later.token_slots is None:
            return self
        return Selection.of((*self.slots, *later.slots), torch.cat([self.token_slots, later.token_slots]))

    def at(self, rows: Tensor | slice) -> "Selection":
        if self.token_slots is None or not self.is_mixed:
            return self
        return Selection(self.slots, self.token_slots[rows])

    def slots_beside(self, x: Tensor) -> Tensor:
        """Each token's slot, in a shape that broadcasts with all but the last dimension of `x`."""
        assert self.token_slots is not None
        if x.device not in self._on_device:
            self._on_device[x.device] = self.token_slots.to(x.device)
        token_slots = self._on_device[x.device]
        dim = token_dim(x, len(token_slots))
        if dim is None:
            raise InputError("An adapter changes a layer that does not take each token in turn. Give it as MODEL.")
        return token_slots.view(-1, *[1] * (x.ndim - dim - 2))


class ActiveAdapters:
    """The adapters of the tokens that are being computed. All adapted layers of a model share one of these."""

    def __init__(self) -> None:
        self.selection = Selection()
        self._swaps: list[tuple[nn.Module, str, dict[int, Tensor]]] = []
        self._swapped_slot = 0

    def __deepcopy__(self, memo: object) -> "ActiveAdapters":
        return self

    def add_swap(self, module: nn.Module, attribute: str, by_slot: dict[int, Tensor]) -> None:
        """The module is given another tensor for the passes of these slots, which no other slot shares."""
        self._swaps.append((module, attribute, {0: getattr(module, attribute), **by_slot}))

    def begin_pass(self, selection: Selection) -> None:
        self.selection = selection
        slot = selection.slots[0]
        if slot != self._swapped_slot:
            self._swapped_slot = -1  # Ctrl-C may leave the swap half done
            for module, attribute, by_slot in self._swaps:
                setattr(module, attribute, by_slot.get(slot, by_slot[0]))
            self._swapped_slot = slot
