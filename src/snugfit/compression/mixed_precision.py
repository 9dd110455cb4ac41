"""`--bits`: a width and group size for each layer, with the least harm for the size that is allowed."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, replace
from math import prod

from snugfit.checkpoint.header import DTYPE_BITS
from snugfit.compression.calibration.sensitivity import Sensitivity
from snugfit.compression.layers import Layers
from snugfit.config.presets import ENGINE_GROUP_SIZES
from snugfit.config.scheme import Scheme
from snugfit.conversion.compatibility.targets import FORMATS, Target
from snugfit.data.windows import MultimodalWindow, Window, take_tokens
from snugfit.formats.layouts.compressed_tensors import METHOD
from snugfit.formats.layouts.names import fused_set
from snugfit.utils.errors import InputError

SENSITIVITY_TOKENS, SENSITIVITY_SEQ_LEN = 4096, 1024  # for each rank
_HEADER_BITS = 128  # a layer's weight_shape
# What engines have their fastest kernels for, such as vLLM's Marlin.
_USUAL = replace(FORMATS[METHOD], bits=(4, 8), zero_point_bits=(4,))


@dataclass(frozen=True)
class MixedPrecision:
    layers: Layers
    options: dict[str, list[Scheme]]  # by layer
    budget: float  # in bits, for those layers

    @classmethod
    def allowed(cls, layers: Layers, bits: float, groups_are_stated: bool) -> "MixedPrecision":
        """4 and 8 bits if those are small enough, and otherwise all that the format and the engine take."""
        request = layers.request
        if request.target.format != METHOD:
            raise InputError(f"--bits needs a width for each layer, which only the format {METHOD} holds.")
        for target in (_USUAL, request.target):
            widths = cls._for_target(layers, bits, target, groups_are_stated)
            if (spare := widths.budget - widths._size(widths.smallest)) >= 0:
                return widths
        least = bits - spare / sum(prod(task.shape) for task in layers.tasks.values() if task.scheme)
        raise InputError(
            f"--bits {bits}: the least that {request.engine or METHOD} takes is {least + 0.005:.2f}, scales included."
        )

    @classmethod
    def _for_target(cls, layers: Layers, bits: float, target: Target, groups_are_stated: bool) -> "MixedPrecision":
        options, budget = {}, 0.0
        for name, task in layers.tasks.items():
            if not (scheme := task.scheme):
                continue
            budget += bits * prod(task.shape)
            if not name.startswith(layers.meta_model.blocks_name):
                budget -= _bits_of(task.shape, scheme)
                continue
            whole, cut = task.shape[1], layers.request.columns_on_a_rank(name, task.shape[1])
            sizes = [size for size in target.group_sizes or ENGINE_GROUP_SIZES if size > 0 and whole % size == 0]
            sizes = [size for size in sizes if cut % size == 0] or sizes
            options[name] = [
                replace(scheme, bits=width, group_size=size)
                for width in (target.bits if scheme.symmetric else target.zero_point_bits)
                for size in ([scheme.group_size] if groups_are_stated else sizes)
            ]
        return cls(layers, options, budget)

    @property
    def group_sizes(self) -> dict[str, set[int]]:
        tasks = self.layers.tasks
        return {name: {s.group_size or tasks[name].shape[1] for s in some} for name, some in self.options.items()}

    @property
    def smallest(self) -> dict[str, Scheme]:
        return {
            name: min(some, key=lambda scheme: _bits_of(self.layers.tasks[name].shape, scheme))
            for name, some in self.options.items()
        }

    def choose(self, sensitivity: Sensitivity) -> dict[str, Scheme]:
        """Starts from the smallest, and takes the step that saves most harm for each bit until none fits."""
        units: dict[str, list[str]] = defaultdict(list)  # layers that engines want alike
        for name in self.options:
            units[self._unit_of(name)].append(name)
        menus = {unit: self._menu(names, sensitivity) for unit, names in units.items()}
        chosen = {unit: menu[0] for unit, menu in menus.items()}
        spare = self.budget - sum(size for size, _, _ in chosen.values())
        steps: list[tuple[float, str, int]] = []

        def offer(unit: str) -> None:
            size, harm, _ = chosen[unit]
            gains = [
                ((other_harm - harm) / (other_size - size), unit, place)
                for place, (other_size, other_harm, _) in enumerate(menus[unit])
                if 0 < other_size - size <= spare
            ]
            if gains and min(gains)[0] <= 0:
                heapq.heappush(steps, min(gains))

        for unit in units:
            offer(unit)
        while steps:
            _, unit, place = heapq.heappop(steps)
            if (growth := menus[unit][place][0] - chosen[unit][0]) <= spare:
                chosen[unit], spare = menus[unit][place], spare - growth
            offer(unit)
        return {name: chosen[unit][2] for unit, names in units.items() for name in names}

    def _unit_of(self, name: str) -> str:
        if ".experts." not in name:
            return fused_set(name)
        return (
            "experts" if self.layers.request.engine == "transformers" else name.partition(".experts.")[0] + ".experts"
        )

    def _menu(self, names: list[str], sensitivity: Sensitivity) -> list[tuple[int, float, Scheme]]:
        """The size and harm of each scheme that all these layers may take, smallest first."""
        tasks, menu = self.layers.tasks, []
        for scheme in self.options[names[0]]:
            if all(scheme in self.options[name] for name in names):
                harm = sum(sensitivity[name][scheme.group_size or tasks[name].shape[1]] for name in names)
                menu.append((self._size(dict.fromkeys(names, scheme)), harm / 4**scheme.bits, scheme))
        return sorted(menu, key=lambda option: option[:2])

    def _size(self, schemes: dict[str, Scheme]) -> int:
        return sum(_bits_of(self.layers.tasks[name].shape, scheme) for name, scheme in schemes.items())


def sensitivity_windows(windows: list[Window]) -> list[Window]:
    cut = (window if isinstance(window, MultimodalWindow) else window[:SENSITIVITY_SEQ_LEN] for window in windows)
    return take_tokens(cut, SENSITIVITY_TOKENS)


def _bits_of(shape: tuple[int, int], scheme: Scheme) -> int:
    beside = DTYPE_BITS[scheme.scale_dtype] + (0 if scheme.symmetric else scheme.bits)
    return prod(shape) * scheme.bits + prod(scheme.scale_shape(*shape)) * beside + _HEADER_BITS
