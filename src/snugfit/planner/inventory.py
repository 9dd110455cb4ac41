"""The parameters of a model, part by part."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import prod

from snugfit.architectures.spec import ActivationSpec, BlockSpec, ModelSpec
from snugfit.config.constants import scheme_on_loading
from snugfit.config.gguf_mixes import FALLBACKS
from snugfit.config.gguf_types import GGUF_SCHEMES, GgufScheme
from snugfit.config.presets import SCALE_DTYPES, with_dividing_groups
from snugfit.config.scheme import Scheme

# The parts around the blocks. These values appear in a plan's JSON.
EMBEDDING = "embed_tokens"
HEAD = "lm_head"
VISION_ENCODER = "tower"

# What a parameter is for.
LINEAR = "linear"
EXPERT = "expert"  # a linear layer of a routed expert
TABLE = "table"  # an embedding that is only looked up
BUFFER = "buffer"  # the model computes it, and no checkpoint holds it
OTHER = "other"


@dataclass(frozen=True)
class ParameterInfo:
    name: str  # relative to its block, and without an expert's number
    shape: tuple[int, ...]
    dtype: str
    role: str
    scheme: Scheme | None = None
    mean_bits: float | None = None  # for mixed precision, where its own bits are yet to be chosen
    keeps_dtype: bool = False  # whatever dtype the model is computed in
    is_split: bool = False  # whether it is one piece of a fused layer that is stored split
    is_adapter: bool = False  # whether it stands for all that unmerged adapters hold for one parameter

    @property
    def is_linear(self) -> bool:
        return self.role in (LINEAR, EXPERT)

    @property
    def is_quantized(self) -> bool:
        return self.scheme is not None and self.scheme.kind != "float"


@dataclass(frozen=True, eq=False)
class Part:
    """Parameters that go to one device together. Identical blocks are the same object, and so are sized once."""

    items: Counter[ParameterInfo]
    block: BlockSpec | None = None  # if it is one

    @cached_property
    def has_experts(self) -> bool:
        return any(parameter.role == EXPERT for parameter in self.items)


@dataclass(frozen=True, eq=False)
class Inventory:
    spec: ModelSpec
    dtype: str  # what a GPU computes it in
    blocks: tuple[Part, ...]
    embedding: ParameterInfo
    other_tables: tuple[ParameterInfo, ...]  # outside the blocks, such as per-layer embeddings
    head: ParameterInfo | None  # None where it is tied to the embedding
    outer: Part  # the final norm and all else around the blocks, which every pipeline stage holds
    vision_encoder: Part | None
    activations: dict[int, ActivationSpec]  # by the bytes of one number. Empty where only formulas count them.
    tokenizer_bytes: int  # the size of its file
    draft: "Inventory | None" = None  # the draft model, which lies on the device of the head
    is_mtp: bool = False  # whether this is a draft that is its model's multi-token prediction layer
    mtp_obstacle: str | None = None  # why the checkpoint's is not the draft

    @cached_property
    def parameters(self) -> int:
        parts = Counter([*self.blocks, self.outer])
        if self.vision_encoder:
            parts[self.vision_encoder] += 1
        matrices = [self.embedding, *self.other_tables, self.head]
        total = sum(prod(matrix.shape) for matrix in matrices if matrix)
        for part, num_copies in parts.items():
            for parameter, count in part.items.items():
                if parameter.role != BUFFER and not parameter.is_adapter:
                    total += num_copies * count * prod(parameter.shape)
        return total

    @cached_property
    def schemes(self) -> set[Scheme]:
        return {parameter.scheme for block in set(self.blocks) for parameter in block.items if parameter.scheme}

    def in_scheme(
        self, scheme: Scheme | None, mean_bits: float | None = None, only_experts: bool = False
    ) -> "Inventory":
        """The model as `compress` would leave it. With no scheme, its layers are float."""
        if scheme and not isinstance(scheme, GgufScheme):
            in_features = []
            for block, num_copies in Counter(self.blocks).items():
                for layer, count in block.items.items():
                    if layer.is_linear:
                        in_features += [layer.shape[1]] * (num_copies * count)
            scale_dtype = SCALE_DTYPES.get(scheme.kind, self.dtype)
            scheme = replace(with_dividing_groups(scheme, in_features), scale_dtype=scale_dtype)

        def compressed(layer: ParameterInfo) -> ParameterInfo:
            if only_experts and layer.role != EXPERT:
                return layer
            return self.layer_in_scheme(layer, scheme, mean_bits)

        return self._map_linears(compressed)

    def layer_in_scheme(
        self, layer: ParameterInfo, scheme: Scheme | None, mean_bits: float | None = None
    ) -> ParameterInfo:
        """A layer whose rows are not whole groups is float, and one without whole superblocks has a plainer type."""
        columns = layer.shape[1]
        if isinstance(scheme, GgufScheme) and columns % (scheme.superblock_size or 1):
            scheme = GGUF_SCHEMES[FALLBACKS.get(scheme.type_name, scheme.type_name)]
        if scheme and columns % (scheme.group_size or 1) == 0:
            return replace(layer, scheme=scheme, mean_bits=mean_bits)
        float_dtype = self.dtype if layer.scheme else layer.dtype
        return replace(layer, dtype=float_dtype, scheme=None, mean_bits=None)

    def rounded_on_loading(self, bits: int) -> "Inventory":
        """The model as --load-in-4bit or --load-in-8bit would load it."""

        def rounded(layer: ParameterInfo) -> ParameterInfo:
            return replace(layer, scheme=layer.scheme or scheme_on_loading(bits, layer.shape[1]))

        return self._map_linears(rounded)

    def _map_linears(self, change: Callable[[ParameterInfo], ParameterInfo]) -> "Inventory":
        """Applies `change` to each linear layer of the blocks."""

        @cache  # so that identical blocks stay one object
        def changed(block: Part) -> Part:
            counts = Counter[ParameterInfo]()
            for parameter, count in block.items.items():
                is_layer = parameter.is_linear and not parameter.is_adapter
                counts[change(parameter) if is_layer else parameter] += count
            return replace(block, items=counts)

        return replace(self, blocks=tuple(changed(block) for block in self.blocks))
