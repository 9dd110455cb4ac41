"""The parameters of a model, part by part: from the checkpoint's headers if there are any, or else from its config."""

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
from snugfit.formats.layouts.duplicate_experts import expert_of, without_duplicate_experts
from snugfit.formats.layouts.names import is_router, is_vision, published
from snugfit.utils.errors import InputError

if TYPE_CHECKING:
    from snugfit.architectures.meta_model import MetaModel

log = logging.getLogger(__name__)

# The parts around the blocks. These values appear in a plan's JSON.
EMBEDDING = "embed_tokens"
HEAD = "lm_head"
VISION_ENCODER = "tower"

_TOKENIZER_BYTES_PER_TOKEN = 64  # assumed where there is no tokenizer.json
_IN_BLOCK = re.compile(r".*?\blayers\.(\d+)\.(.*)")


@dataclass(frozen=True)
class ParameterInfo:
    name: str  # relative to its block, and without an expert's number
    shape: tuple[int, ...]
    dtype: str
    scheme: Scheme | None = None
    mean_bits: float | None = None  # for mixed precision, where its own bits are yet to be chosen

    @property
    def is_linear(self) -> bool:
        return len(self.shape) == 2 and not is_router(f".{self.name}") and "position" not in self.name


@dataclass(frozen=True, eq=False)
class Part:
    """Parameters that go to one device together. Identical blocks are the same object, and so are sized once."""

    items: Counter[ParameterInfo]


@dataclass(frozen=True, eq=False)
class Inventory:
    spec: ModelSpec
    dtype: str  # what a GPU computes it in
    blocks: tuple[Part, ...]
    embedding: ParameterInfo
    head: ParameterInfo | None  # None where it is tied to the embedding
    vision_encoder: Part | None
    tokenizer_bytes: int  # the size of its file
    draft: "Inventory | None" = None  # the draft model, which lies on the device of the head

    @cached_property
    def parameters(self) -> int:
        parts = Counter(self.blocks)
        if self.vision_encoder:
            parts[self.vision_encoder] += 1
        total = self.spec.hidden_size  # the final norm
        for part, num_copies in parts.items():
            total += num_copies * sum(prod(parameter.shape) * count for parameter, count in part.items.items())
        total += prod(self.embedding.shape)
        if self.head:
            total += prod(self.embedding.shape)
        return total

    @cached_property
    def schemes(self) -> set[Scheme]:
        return {parameter.scheme for block in set(self.blocks) for parameter in block.items if parameter.scheme}

    def in_scheme(self, scheme: Scheme | None, mean_bits: float | None = None) -> "Inventory":
        """The model as `compress` would leave it. With no scheme, its layers are float."""
        if scheme:
            last_block = self.blocks[-1].items.elements()
            in_features = [parameter.shape[1] for parameter in last_block if parameter.is_linear]
            scale_dtype = SCALE_DTYPES.get(scheme.kind, self.dtype)
            scheme = replace(with_dividing_groups(scheme, in_features), scale_dtype=scale_dtype)

        def compressed(layer: ParameterInfo) -> ParameterInfo:
            if scheme and layer.shape[1] % (scheme.group_size or 1) == 0:
                return replace(layer, scheme=scheme, mean_bits=mean_bits)
            float_dtype = self.dtype if layer.scheme else layer.dtype
            return ParameterInfo(layer.name, layer.shape, float_dtype)

        return self._map_linears(compressed)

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
                counts[change(parameter) if parameter.is_linear else parameter] += count
            return Part(counts)

        return replace(self, blocks=tuple(changed(block) for block in self.blocks))


def inventory_of(model: str | os.PathLike[str]) -> Inventory:
    """The inventory of a folder or a Hugging Face name. No weights are downloaded."""
    folder = locate(model, weights=False)
    described = DescribedCheckpoint(folder, separate_vision_encoder=False)
    if _has_weights(described):
        try:
            return stored_inventory(Checkpoint(folder, separate_vision_encoder=False))
        except InputError as error:
            log.warning("%s The plan goes by %s alone.", error, CONFIG)
    return described_inventory(described)


def built_inventory(meta_model: "MetaModel") -> Inventory:
    """The inventory of a model that transformers has built, by the config as transformers has read it."""
    return stored_inventory(meta_model.checkpoint, meta_model.model.config.to_dict())


def stored_inventory(checkpoint: Checkpoint, resolved_config: dict[str, Any] | None = None) -> Inventory:
    """The inventory that the headers of the weight files give."""
    spec = model_spec(checkpoint, resolved_config)
    sample, num_duplicates = without_duplicate_experts(checkpoint)
    catalog = Catalog(sample)
    parts = _stored_parts(checkpoint, catalog, spec, num_duplicates)
    for key in [EMBEDDING, *range(spec.num_layers)]:
        if key not in parts:
            raise InputError(f"{checkpoint.folder}: {CONFIG} calls for the layer {key}, which is not stored.")

    distinct_blocks: dict[object, Part] = {}
    blocks = []
    for index in range(spec.num_layers):
        contents = frozenset(parts[index].items())
        blocks.append(distinct_blocks.setdefault(contents, Part(parts[index])))

    embedding = _first_matrix(parts[EMBEDDING])
    if embedding is None:
        embedding = ParameterInfo(EMBEDDING, (spec.vocab_size, spec.hidden_size), catalog.model_dtype)
    return Inventory(
        spec=spec,
        dtype=catalog.model_dtype,
        blocks=tuple(blocks),
        embedding=embedding,
        head=_first_matrix(parts[HEAD]),
        vision_encoder=_stored_vision_encoder(spec, parts[VISION_ENCODER]),
        tokenizer_bytes=tokenizer_bytes(checkpoint, spec.vocab_size),
    )


def described_inventory(checkpoint: Checkpoint) -> Inventory:
    """The inventory that config.json alone gives."""
    spec = model_spec(checkpoint)
    catalog = Catalog(checkpoint)
    dtype = catalog.model_dtype
    embedding_shape = (spec.vocab_size, spec.hidden_size)
    distinct_blocks = {is_moe: _float_part(block_parameters(spec, is_moe), dtype) for is_moe in set(spec.is_moe)}
    vision_encoder = None
    if spec.vision:
        vision_encoder = _float_part(vision_encoder_parameters(spec.vision, spec.hidden_size), dtype)
    inventory = Inventory(
        spec=spec,
        dtype=dtype,
        blocks=tuple(distinct_blocks[is_moe] for is_moe in spec.is_moe),
        embedding=ParameterInfo(EMBEDDING, embedding_shape, dtype),
        head=None if spec.tie_word_embeddings else ParameterInfo(HEAD, embedding_shape, dtype),
        vision_encoder=vision_encoder,
        tokenizer_bytes=tokenizer_bytes(checkpoint, spec.vocab_size),
    )
    try:
        return inventory.in_scheme(_stated_scheme(catalog))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{checkpoint.folder}: the quantization config is malformed ({error!r}).") from None


def tokenizer_bytes(checkpoint: Checkpoint, vocab_size: int) -> int:
    file = checkpoint.folder / "tokenizer.json"
    return file.stat().st_size if file.is_file() else _TOKENIZER_BYTES_PER_TOKEN * vocab_size


def _has_weights(checkpoint: Checkpoint) -> bool:
    if any(not file.endswith(".json") for file in checkpoint.weight_files):  # an index alone has no shapes
        return True
    return any(file.startswith("pytorch_model-") for file in checkpoint.files)


def _stored_parts(
    checkpoint: Checkpoint, catalog: Catalog, spec: ModelSpec, num_duplicates: Counter[str]
) -> dict[int | str, Counter[ParameterInfo]]:
    """Counts the parameters of each part. The catalog lists one of identical experts, which stands for them all."""
    parts: dict[int | str, Counter[ParameterInfo]] = defaultdict(Counter)
    entries = {entry.name: entry for entry in catalog.parameters}
    for name, whole in published(entries, spec.model_type).items():
        for entry in whole.parts or [whole]:
            key, name_in_part = _part_of(name, entry.name if whole.parts else name)
            tensor_name = entry.tensors[0]
            parameter = ParameterInfo(name_in_part, entry.shape, checkpoint.tensors[tensor_name].dtype, entry.scheme)
            parts[key][parameter] += 1 + num_duplicates[expert_of(tensor_name)]
    return parts


def _part_of(name: str, entry_name: str) -> tuple[int | str, str]:
    """The part that a parameter belongs to, and its name there. The names differ if a fused layer is stored split."""
    if is_vision(name):
        return VISION_ENCODER, entry_name
    match = _IN_BLOCK.fullmatch(entry_name)
    if match:
        index, name_in_block = match.groups()
        return int(index), re.sub(r"experts\.\d+", "experts", name_in_block)
    module = name.rpartition(".")[0]
    return module.rpartition(".")[2], entry_name


def _first_matrix(parameters: Iterable[ParameterInfo]) -> ParameterInfo | None:
    return next((parameter for parameter in parameters if parameter.is_linear), None)


def _stored_vision_encoder(spec: ModelSpec, stored: Counter[ParameterInfo]) -> Part | None:
    if not spec.vision:
        return None
    if any(VISION_ENCODER in parameter.name or "vision" in parameter.name for parameter in stored):
        return Part(stored)
    # Only the projector is stored. The vision encoder lies in a repository of its own.
    return _float_part(vision_encoder_parameters(spec.vision, spec.hidden_size), "F32")


def _stated_scheme(catalog: Catalog) -> Scheme | None:
    """The scheme that the quantization config states, or the one with the most bits if it states several."""
    config = catalog.config
    if catalog.method == "bitsandbytes":
        if config.get("load_in_4bit"):
            return Scheme(4, 32, "nf4")  # as large as its float32 scale for each 64 weights
        return Scheme(8, None)
    if catalog.method == "fp8":
        block_rows, block_columns = config.get("weight_block_size") or (None, None)
        return Scheme(8, block_columns, "fp8", block_rows=block_rows)

    config_groups = config.get("config_groups") or {}
    quantized_groups = [group for group in config_groups.values() if group.get("weights")]
    if quantized_groups:
        return max(map(scheme_of, quantized_groups), key=lambda scheme: scheme.bits)

    # What is left is GPTQ or AWQ, whose configs have two names for some keys.
    bits = config.get("bits") or config.get("w_bit")
    if not bits:
        return None
    group_size = int(config.get("group_size") or config.get("q_group_size") or -1)
    return Scheme(
        bits=int(bits),
        group_size=group_size if group_size > 0 else None,
        symmetric=bool(config.get("sym")),
        shuffled=bool(config.get("desc_act")),
    )


def _float_part(parameters: Iterable[Parameter], dtype: str) -> Part:
    counts = Counter[ParameterInfo]()
    for name, shape, count in parameters:
        counts[ParameterInfo(name, shape, dtype)] += count
    return Part(counts)
