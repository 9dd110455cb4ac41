"""`--bits`: a bit width and a group size for each layer, with the lowest loss for the size that is allowed."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from snugfit.checkpoint.header import DTYPE_BITS
from snugfit.compression.calibration.sensitivity import Sensitivity
from snugfit.compression.layers import Layers
from snugfit.config.gguf_types import GgufScheme
from snugfit.config.presets import ENGINE_GROUP_SIZES
from snugfit.config.scheme import Scheme
from snugfit.conversion.compatibility.targets import Target
from snugfit.formats.codecs.gguf_blocks import BLOCK_TYPES
from snugfit.formats.layouts.compressed_tensors import METHOD
from snugfit.formats.layouts.names import fused_set
from snugfit.utils.errors import InputError

_HEADER_BITS = 128  # a layer's weight_shape


class _Candidate(NamedTuple):
    """One scheme for a unit, which is a set of layers that engines need in the same scheme."""

    size: int  # in bits
    loss: float
    scheme: Scheme


class _Upgrade(NamedTuple):
    """A unit's move to a larger candidate. The best upgrade sorts first."""

    loss_per_bit: float  # it is negative if the upgrade helps
    unit: str
    candidate_index: int


@dataclass(frozen=True)
class MixedPrecision:
    layers: Layers
    options: dict[str, list[Scheme]]  # the schemes that each layer in the blocks may take
    budget: float  # the bits that those layers may take together

    @classmethod
    def of(cls, layers: Layers, bits: float, groups_are_stated: bool) -> "MixedPrecision":
        """Offers every bit width and group size that the format and the engine take."""
        target = layers.request.target
        if target.format != METHOD:
            raise InputError(f"--bits needs a bit width for each layer, which only {METHOD} and gguf hold.")
        options: dict[str, list[Scheme]] = {}
        budget = 0.0
        for name, task in layers.tasks.items():
            scheme = task.scheme
            if not scheme:
                continue
            budget += bits * prod(task.shape)
            if not name.startswith(layers.meta_model.blocks_name):  # it keeps its scheme
                budget -= size_in_bits(task.shape, scheme)
                continue
            group_sizes = [scheme.group_size] if groups_are_stated else _dividing_group_sizes(layers, name, target)
            options[name] = []
            allowed_bits = target.bits if scheme.symmetric else target.zero_point_bits
            for num_bits in allowed_bits:
                options[name] += [replace(scheme, bits=num_bits, group_size=size) for size in group_sizes]
        mixed_precision = cls(layers, options, budget)
        mixed_precision.require_enough(bits, layers.request.engine or METHOD)
        return mixed_precision

    @property
    def group_sizes(self) -> dict[str, set[int]]:
        """The group sizes at which each layer's sensitivity is measured."""
        sizes = {}
        for name, schemes in self.options.items():
            sizes[name] = {self._group_size(name, scheme) for scheme in schemes}
        return sizes

    @property
    def smallest(self) -> dict[str, Scheme]:
        return {name: self._smallest_of(name) for name in self.options}

    @property
    def spare_bits(self) -> float:
        """What is left of the budget when each layer has its smallest scheme."""
        return self.budget - self._size(self.smallest)

    def require_enough(self, bits: float, holder: str) -> None:
        if self.spare_bits < 0:
            num_weights = sum(prod(task.shape) for task in self.layers.tasks.values() if task.scheme)
            min_bits = bits - self.spare_bits / num_weights + 0.005  # so that it is printed rounded up
            raise InputError(f"--bits {bits}: the least that {holder} takes is {min_bits:.2f}, scales included.")

    def for_journal(self, scheme: Scheme) -> Any:
        return [scheme.bits, scheme.group_size]

    def from_journal(self, name: str, stored: Any) -> Scheme:
        bits, group_size = stored
        return replace(self.options[name][0], bits=bits, group_size=group_size)

    def choose(self, sensitivity: Sensitivity) -> dict[str, Scheme]:
        """Starts from the smallest schemes, and takes the upgrade that saves the most loss a bit, until none fits."""
        units: dict[str, list[str]] = defaultdict(list)
        for name in self.options:
            units[self._unit_of(name)].append(name)
        candidates = {unit: self._candidates(names, sensitivity) for unit, names in units.items()}
        chosen = {unit: candidates[unit][0] for unit in units}
        spare_bits = self.budget - sum(candidate.size for candidate in chosen.values())

        upgrades: list[_Upgrade] = []
        for unit in units:
            _push_best_upgrade(upgrades, unit, candidates[unit], chosen[unit], spare_bits)
        while upgrades:
            _, unit, index = heapq.heappop(upgrades)
            candidate = candidates[unit][index]
            extra_bits = candidate.size - chosen[unit].size
            if extra_bits <= spare_bits:  # other upgrades may have spent the bits since this one was pushed
                chosen[unit] = candidate
                spare_bits -= extra_bits
            _push_best_upgrade(upgrades, unit, candidates[unit], chosen[unit], spare_bits)
        return {name: chosen[unit].scheme for unit, names in units.items() for name in names}

    def _unit_of(self, name: str) -> str:
        if ".experts." not in name:
            return fused_set(name)
        if self.layers.request.engine == "transformers":  # it reads the experts of all blocks in one scheme
            return "experts"
        return name.partition(".experts.")[0] + ".experts"

    def _candidates(self, names: list[str], sensitivity: Sensitivity) -> list[_Candidate]:
        """The schemes that all these layers may take, smallest first."""
        candidates = []
        for scheme in self.options[names[0]]:
            if all(scheme in self.options[name] for name in names):
                unit_sensitivity = sum(sensitivity[name][self._group_size(name, scheme)] for name in names)
                loss = unit_sensitivity * self._relative_error(scheme)
                candidates.append(_Candidate(self._size(dict.fromkeys(names, scheme)), loss, scheme))
        return sorted(candidates, key=lambda candidate: (candidate.size, candidate.loss))

    def _relative_error(self, scheme: Scheme) -> float:
        return 1 / 4**scheme.bits  # each bit halves the error, and the loss is its square

    def _smallest_of(self, name: str) -> Scheme:
        shape = self.layers.tasks[name].shape
        return min(self.options[name], key=lambda scheme: size_in_bits(shape, scheme))

    def _group_size(self, name: str, scheme: Scheme) -> int:
        _, columns = self.layers.tasks[name].shape
        return scheme.group_size or columns

    def _size(self, schemes: dict[str, Scheme]) -> int:
        return sum(size_in_bits(self.layers.tasks[name].shape, scheme) for name, scheme in schemes.items())


def _dividing_group_sizes(layers: Layers, name: str, target: Target) -> list[int]:
    """The target's group sizes that divide the layer's rows, and if possible also their tensor-parallel shards."""
    _, columns = layers.tasks[name].shape
    local_columns = layers.request.columns_per_rank(name, columns)
    allowed = target.group_sizes or ENGINE_GROUP_SIZES
    dividing = [size for size in allowed if size > 0 and columns % size == 0]
    dividing_shards = [size for size in dividing if local_columns % size == 0]
    return dividing_shards or dividing


def _push_best_upgrade(
    heap: list[_Upgrade], unit: str, candidates: list[_Candidate], current: _Candidate, spare_bits: float
) -> None:
    affordable = []
    for index, candidate in enumerate(candidates):
        extra_bits = candidate.size - current.size
        if 0 < extra_bits <= spare_bits:
            affordable.append(_Upgrade((candidate.loss - current.loss) / extra_bits, unit, index))
    best = min(affordable, default=None)
    if best and best.loss_per_bit <= 0:
        heapq.heappush(heap, best)


def size_in_bits(shape: tuple[int, int], scheme: Scheme) -> int:
    if isinstance(scheme, GgufScheme):
        block_type = BLOCK_TYPES[scheme.type_name]
        return prod(shape) // block_type.size * block_type.nbytes * 8
    bits_per_group = DTYPE_BITS[scheme.scale_dtype]
    if not scheme.symmetric:
        bits_per_group += scheme.bits  # its zero point
    num_groups = prod(scheme.scale_shape(*shape))
    return prod(shape) * scheme.bits + num_groups * bits_per_group + _HEADER_BITS
