"""Everything that a model would load, part by part: from the headers if there are any, and else from the config."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import prod
from typing import TYPE_CHECKING, Any

from snugfit.architectures.parameters import Parameter, block_parameters, vision_encoder_parameters
from snugfit.architectures.spec import ModelSpec, model_spec
from snugfit.checkpoint.described import DescribedCheckpoint
from snugfit.checkpoint.locate import locate
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.config.constants import scheme_on_loading
from snugfit.config.presets import SCALE_DTYPES, with_dividing_groups
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts import Catalog
from snugfit.formats.layouts.compressed_tensors import scheme_of
from snugfit.formats.layouts.names import is_router, is_vision, published
from snugfit.formats.layouts.twins import expert_of, without_twin_experts
from snugfit.utils.errors import InputError

if TYPE_CHECKING:
    from snugfit.architectures.meta_model import MetaModel

log = logging.getLogger(__name__)

EMBEDDING, HEAD, VISION_ENCODER = "embed_tokens", "lm_head", "tower"
_IN_BLOCK = re.compile(r".*?\blayers\.(\d+)\.(.*)")


@dataclass(frozen=True)
class ParameterInfo:
    name: str  # from its block, and without an expert's number
    shape: tuple[int, ...]
    dtype: str
    scheme: Scheme | None = None
    mean_bits: float | None = None  # where its width is yet to be chosen

    @property
    def is_linear(self) -> bool:
        return len(self.shape) == 2 and not is_router(f".{self.name}") and "position" not in self.name


@dataclass(frozen=True, eq=False)
class Part:
    """What is placed as one. Blocks that are alike are the same object, and so are sized once."""

    items: Counter[ParameterInfo]


@dataclass(frozen=True, eq=False)
class Inventory:
    spec: ModelSpec
    dtype: str  # that a GPU runs it in
    blocks: tuple[Part, ...]
    embedding: ParameterInfo
    head: ParameterInfo | None  # None where it is the embedding
    vision_encoder: Part | None
    tokenizer_bytes: int  # of its file
    draft: "Inventory | None" = None  # it lies with the output layer

    @cached_property
    def parameters(self) -> int:
        parts = Counter([*self.blocks, *filter(None, [self.vision_encoder])])
        inside = sum(prod(item.shape) * n * times for part, times in parts.items() for item, n in part.items.items())
        return inside + self.spec.hidden_size + prod(self.embedding.shape) * (2 if self.head else 1)

    @cached_property
    def schemes(self) -> set[Scheme]:
        return {item.scheme for block in set(self.blocks) for item in block.items if item.scheme}

    def in_scheme(self, scheme: Scheme | None, mean_bits: float | None = None) -> "Inventory":
        """As `compress` would leave it."""
        if scheme:
            widths = [item.shape[1] for item in self.blocks[-1].items.elements() if item.is_linear]
            scheme = replace(
                with_dividing_groups(scheme, widths), scale_dtype=SCALE_DTYPES.get(scheme.kind, self.dtype)
            )

        def changed(item: ParameterInfo) -> ParameterInfo:
            if scheme and item.shape[1] % (scheme.group_size or 1) == 0:
                return replace(item, scheme=scheme, mean_bits=mean_bits)
            return ParameterInfo(item.name, item.shape, self.dtype if item.scheme else item.dtype)

        return self._with_linears(changed)

    def rounded_on_loading(self, bits: int) -> "Inventory":
        return self._with_linears(
            lambda item: replace(item, scheme=item.scheme or scheme_on_loading(bits, item.shape[1]))
        )

    def _with_linears(self, change: Callable[[ParameterInfo], ParameterInfo]) -> "Inventory":
        @cache
        def changed(block: Part) -> Part:
            return _part((change(item) if item.is_linear else item, count) for item, count in block.items.items())

        return replace(self, blocks=tuple(map(changed, self.blocks)))


def inventory_of(model: str | os.PathLike[str]) -> Inventory:
    """No weights are downloaded."""
    folder = locate(model, weights=False)
    described = DescribedCheckpoint(folder, separate_vision_encoder=False)
    if any(not file.endswith(".json") for file in described.weight_files) or _has_pickled_shards(described):
        try:
            return stored_inventory(Checkpoint(folder, separate_vision_encoder=False))
        except InputError as error:
            log.warning("%s The plan goes by %s alone.", error, CONFIG)
    return described_inventory(described)


def built_inventory(meta_model: "MetaModel") -> Inventory:
    """By the config as transformers has read it."""
    return stored_inventory(meta_model.checkpoint, meta_model.model.config.to_dict())


def stored_inventory(checkpoint: Checkpoint, resolved_config: dict[str, Any] | None = None) -> Inventory:
    shape, (sample, twins) = model_spec(checkpoint, resolved_config), without_twin_experts(checkpoint)
    catalog = Catalog(sample)
    parts: dict[int | str, Counter[ParameterInfo]] = defaultdict(Counter)
    for name, whole in published({entry.name: entry for entry in catalog.parameters}, shape.model_type).items():
        for entry in whole.parts or [whole]:
            own, place = entry.name if whole.parts else name, name.rpartition(".")[0].rpartition(".")[2]
            dtype = checkpoint.tensors[entry.tensors[0]].dtype
            match = None if is_vision(name) else _IN_BLOCK.fullmatch(own)
            item = ParameterInfo(
                re.sub(r"experts\.\d+", "experts", match[2]) if match else own, entry.shape, dtype, entry.scheme
            )
            key = int(match[1]) if match else VISION_ENCODER if is_vision(name) else place
            parts[key][item] += 1 + twins[expert_of(entry.tensors[0])]
    if missing := [key for key in (EMBEDDING, *range(shape.num_layers)) if key not in parts]:
        raise InputError(f"{checkpoint.folder}: {CONFIG} calls for the layer {missing[0]}, which is not stored.")
    alike: dict[object, Part] = {}
    blocks = tuple(alike.setdefault(frozenset(parts[i].items()), Part(parts[i])) for i in range(shape.num_layers))
    embedding, head = (next((item for item in parts[key] if item.is_linear), None) for key in (EMBEDDING, HEAD))
    vision_encoder = Part(parts[VISION_ENCODER]) if shape.vision else None
    if shape.vision and not any(VISION_ENCODER in item.name or "vision" in item.name for item in parts[VISION_ENCODER]):
        vision_encoder = _listed(
            vision_encoder_parameters(shape.vision, shape.hidden_size), "F32"
        )  # it lies in a repository of its own
    embedding = embedding or ParameterInfo(EMBEDDING, (shape.vocab_size, shape.hidden_size), catalog.model_dtype)
    return Inventory(
        shape,
        catalog.model_dtype,
        blocks,
        embedding,
        head,
        vision_encoder,
        tokenizer_bytes(checkpoint, shape.vocab_size),
    )


def described_inventory(checkpoint: Checkpoint) -> Inventory:
    shape, catalog = model_spec(checkpoint), Catalog(checkpoint)
    dtype, ends = catalog.model_dtype, (shape.vocab_size, shape.hidden_size)
    kinds = {routes: _listed(block_parameters(shape, routes), dtype) for routes in set(shape.is_moe)}
    inventory = Inventory(
        shape,
        dtype,
        blocks=tuple(kinds[routes] for routes in shape.is_moe),
        embedding=ParameterInfo(EMBEDDING, ends, dtype),
        head=None if shape.tie_word_embeddings else ParameterInfo(HEAD, ends, dtype),
        vision_encoder=_listed(vision_encoder_parameters(shape.vision, shape.hidden_size), dtype)
        if shape.vision
        else None,
        tokenizer_bytes=tokenizer_bytes(checkpoint, shape.vocab_size),
    )
    try:
        return inventory.in_scheme(_stated_scheme(catalog))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{checkpoint.folder}: the quantization config is malformed ({error!r}).") from None


def _stated_scheme(catalog: Catalog) -> Scheme | None:
    config = catalog.config
    if catalog.method == "bitsandbytes":
        return Scheme(4, 32, "nf4") if config.get("load_in_4bit") else Scheme(8, None)  # float32 scales for each 64
    if catalog.method == "fp8":
        rows, columns = config.get("weight_block_size") or (None, None)
        return Scheme(8, columns, "fp8", block_rows=rows)
    if groups := [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]:
        return max(map(scheme_of, groups), key=lambda scheme: scheme.bits)
    if not (bits := config.get("bits") or config.get("w_bit")):
        return None
    size = int(config.get("group_size") or config.get("q_group_size") or -1)
    symmetric, shuffled = bool(config.get("sym")), bool(config.get("desc_act"))
    return Scheme(int(bits), size if size > 0 else None, symmetric=symmetric, shuffled=shuffled)


def _has_pickled_shards(checkpoint: Checkpoint) -> bool:
    return any(file.startswith("pytorch_model-") for file in checkpoint.files)


def tokenizer_bytes(checkpoint: Checkpoint, vocabulary: int) -> int:
    file = checkpoint.folder / "tokenizer.json"
    return file.stat().st_size if file.is_file() else 64 * vocabulary


def _listed(parameters: Iterable[Parameter], dtype: str) -> Part:
    return _part((ParameterInfo(name, shape, dtype), count) for name, shape, count in parameters)


def _part(counts: Iterable[tuple[ParameterInfo, int]]) -> Part:
    items = Counter[ParameterInfo]()
    for item, count in counts:
        items[item] += count
    return Part(items)
