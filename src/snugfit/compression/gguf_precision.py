"""Mixed precision in GGUF's types: for `--bits`, and for the bytes that a named mix has beyond its main type."""

from dataclasses import dataclass
from math import prod
from typing import Any

from snugfit.compression.gguf_types import FLOAT_BITS, LayerTypes
from snugfit.compression.layers import Layers
from snugfit.compression.mixed_precision import MixedPrecision, size_in_bits
from snugfit.config.gguf_mixes import MIXES
from snugfit.config.gguf_types import GGUF_SCHEMES
from snugfit.config.scheme import Scheme
from snugfit.conversion.gguf.language_model import LanguageModel

_MEASURED_GROUP_SIZE = 32
_TYPES = ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")  # by rising size
# The mean squared error that the search leaves on normal weights, in thousandths of their variance.
_ERRORS = {
    "Q2_K": 69.0,
    "Q3_K": 21.0,
    "Q4_0": 6.6,
    "IQ4_XS": 5.5,
    "IQ4_NL": 5.4,
    "Q4_K": 4.9,
    "Q5_0": 1.6,
    "Q5_K": 1.2,
    "Q5_1": 1.1,
    "Q6_K": 0.28,
    "Q8_0": 0.025,
}


@dataclass(frozen=True)
class GgufPrecision(MixedPrecision):
    types: LayerTypes

    @classmethod
    def for_bits(cls, layers: Layers, bits: float) -> "GgufPrecision":
        budget = 0.0
        for name, task in layers.tasks.items():
            if task.scheme:
                budget += bits * prod(task.shape)
                if not name.startswith(layers.meta_model.blocks_name):  # it keeps its type
                    budget -= size_in_bits(task.shape, task.scheme)
        precision = cls._among(layers, LayerTypes(LanguageModel(layers.meta_model)), _TYPES, budget)
        precision.require_enough(bits, "GGUF")
        return precision

    @classmethod
    def for_mix(cls, layers: Layers, mix: str) -> "GgufPrecision | None":
        """The size of llama.cpp's mix, with no layer below the main type. None if that leaves little to choose."""
        if not mix.endswith(("_M", "_L")) and mix != "Q2_K":
            return None
        meta_model = layers.meta_model
        types = LayerTypes(LanguageModel(meta_model))
        budget = 0
        for index, block_name in enumerate(meta_model.block_names):
            for local_name, entry in meta_model.linears(index):
                name = f"{block_name}.{local_name}"
                if name in layers.tasks:
                    budget += types.bits_in_llama_cpp(mix, name)
                elif not layers.request.ignore:  # the others pay for a layer that snugfit leaves in float
                    budget += types.bits_in_llama_cpp(mix, name) - FLOAT_BITS * prod(entry.shape)
        precision = cls._among(layers, types, _TYPES[_TYPES.index(MIXES[mix]) :], budget)
        return precision if precision.spare_bits > 0 else None

    @classmethod
    def _among(cls, layers: Layers, types: LayerTypes, type_names: tuple[str, ...], budget: float) -> "GgufPrecision":
        options: dict[str, list[Scheme]] = {}
        for name, task in layers.tasks.items():
            if task.scheme and name.startswith(layers.meta_model.blocks_name):
                schemes = dict.fromkeys(types.nearest(name, type_name) for type_name in type_names)
                options[name] = [scheme for scheme in schemes if scheme]
        return cls(layers, options, budget, types)

    def for_journal(self, scheme: Scheme) -> Any:
        return str(scheme)

    def from_journal(self, name: str, stored: Any) -> Scheme:
        return GGUF_SCHEMES[stored]

    def _unit_of(self, name: str) -> str:
        return self.types.tensor_of(name)

    def _relative_error(self, scheme: Scheme) -> float:
        return _ERRORS[str(scheme)]

    def _group_size(self, name: str, scheme: Scheme) -> int:
        return _MEASURED_GROUP_SIZE  # the errors allow for each type's own
