"""Makes a model's inventory: from its checkpoint's headers if there are any, or else from its config."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from snugfit.architectures.adapters.opening import planned_model
from snugfit.architectures.described import described_meta_model
from snugfit.architectures.dry_pass.activations import activations_by_itemsize
from snugfit.architectures.linears import linear_names
from snugfit.architectures.meta_model import MetaModel
from snugfit.architectures.mtp import has_mtp_layer, mtp_model
from snugfit.architectures.sampled import representative_experts, sampled_meta_model
from snugfit.checkpoint.adapters.config import ADAPTER_CONFIG
from snugfit.checkpoint.described import DescribedCheckpoint
from snugfit.checkpoint.header import FLOAT_DTYPES
from snugfit.checkpoint.locate import locate
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.config.engine_config import EngineConfig
from snugfit.config.presets import SCHEMES
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts import Catalog
from snugfit.formats.layouts.compressed_tensors import scheme_of
from snugfit.planner.adapters import with_adapters, with_tables_of
from snugfit.planner.inventory import (
    BUFFER,
    EXPERT,
    HEAD,
    LINEAR,
    OTHER,
    TABLE,
    VISION_ENCODER,
    Inventory,
    ParameterInfo,
    Part,
)
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

_TOKENIZER_BYTES_PER_TOKEN = 64  # assumed where there is no tokenizer.json


def inventory_of(model: str | os.PathLike[str], counts_mtp: bool = False) -> Inventory:
    """The inventory of a folder or a Hugging Face name. No weights are downloaded."""
    folder = locate(model, weights=False)
    if (folder / ADAPTER_CONFIG).is_file():  # the base is counted
        folder = DescribedCheckpoint(model, separate_vision_encoder=False).folder
    described = DescribedCheckpoint(folder, separate_vision_encoder=False)
    header_error = None
    if _has_weights(described):
        try:
            checkpoint = Checkpoint(folder, separate_vision_encoder=False)
            representatives = representative_experts(checkpoint)
            sampled = sampled_meta_model(checkpoint, representatives)
            inventory = built_inventory(sampled, representatives)
            return with_mtp(inventory, sampled, representatives) if counts_mtp else inventory
        except InputError as error:
            header_error = str(error)
    meta_model = described_meta_model(folder, trust_remote_code=False, only_experts={0})
    inventory = built_inventory(meta_model, representatives={})
    if header_error:  # a fault of the config itself has been raised again by now
        log.warning("%s The plan goes by %s alone.", header_error, CONFIG)
    try:
        catalog = Catalog(described)
        return inventory.in_scheme(_stated_scheme(catalog), only_experts=catalog.method == "mxfp4")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder}: the quantization config is malformed ({error!r}).") from None


def built_inventory(meta_model: MetaModel, representatives: Mapping[int, int] | None = None) -> Inventory:
    """If only some experts were built, `representatives` has the one that stands for each. The default is the first."""
    spec = meta_model.spec
    meta_model.require_runnable()
    parts: dict[int | str, Counter[ParameterInfo]] = defaultdict(Counter)
    for parameter in _parameters(meta_model):
        if spec.is_audio(parameter.name):
            continue
        part, name = _part_of(meta_model, parameter.name)
        moe = spec.blocks[part].moe if isinstance(part, int) else None
        match = re.fullmatch(rf"{re.escape(moe.name)}\.(\d+)(\..*)", name) if moe else None
        count = 1
        if moe and match:
            name = moe.name + match[2]
            if parameter.role == LINEAR:
                parameter = replace(parameter, role=EXPERT)
            if representatives is not None:
                count = [representatives.get(index, 0) for index in range(moe.num_experts)].count(int(match[1]))
        parts[part][replace(parameter, name=name)] += count

    distinct_blocks: dict[object, Part] = {}
    blocks = []
    for index, block in enumerate(spec.blocks):
        contents = (frozenset(parts[index].items()), block)
        blocks.append(distinct_blocks.setdefault(contents, Part(parts[index], block)))

    outer = parts[HEAD]
    by_name = {parameter.name: parameter for parameter in outer}
    embedding = by_name[f"{meta_model.embedding_name}.weight"]
    head = by_name[f"{meta_model.head_name}.weight"]
    tables = [parameter for parameter in outer if parameter.role == TABLE and parameter is not embedding]
    for parameter in (embedding, head, *tables):
        del outer[parameter]
    # A head that is stored as a copy of the embedding is tied too. One that differs has untied the config.
    is_tied = head.name in meta_model.model.all_tied_weights_keys and head.shape == embedding.shape
    is_tied |= meta_model.entries[embedding.name] is meta_model.entries[head.name]
    inventory = Inventory(
        spec=spec,
        dtype=meta_model.catalog.model_dtype,
        blocks=tuple(blocks),
        embedding=embedding,
        other_tables=tuple(tables),
        head=None if is_tied else head,
        outer=Part(outer),
        vision_encoder=Part(parts[VISION_ENCODER]) if spec.vision else None,
        activations=activations_by_itemsize(meta_model),
        tokenizer_bytes=tokenizer_bytes(meta_model.checkpoint, spec.vocab_size),
    )
    return with_adapters(inventory, meta_model)


def with_mtp(inventory: Inventory, main: MetaModel, representatives: Mapping[int, int] | None = None) -> Inventory:
    """Makes the checkpoint's multi-token prediction layer the draft, if it has one."""
    if not has_mtp_layer(main):
        return inventory
    only_experts = None if representatives is None else {0, *representatives.values()}
    try:
        layer = built_inventory(mtp_model(main, only_experts), representatives)
    except Exception as error:  # transformers may raise anything for such a model, and the main one runs without it
        return replace(inventory, mtp_obstacle=str(error).removesuffix("."))
    return replace(inventory, draft=replace(layer, is_mtp=True))


def with_planned_adapters(
    inventory: Inventory, model: str | os.PathLike[str], config: EngineConfig, will_compress: bool
) -> Inventory:
    """Adds to `inventory_of(model)` the adapters that will run unmerged. `compress` merges the model's own."""
    adapted = planned_model(model, config.lora_modules, is_merged=will_compress)
    return with_adapters(with_tables_of(inventory, adapted), adapted) if adapted else inventory


def _parameters(meta_model: MetaModel) -> Iterator[ParameterInfo]:
    """Everything that the loaded model holds, by its name in the model."""
    roles = dict.fromkeys((f"{name}.weight" for name in linear_names(meta_model.model)), LINEAR)
    roles |= dict.fromkeys((f"{name}.weight" for name in meta_model.tables), TABLE)
    for name, whole in meta_model.entries.items():
        role = roles.get(name, OTHER)
        is_split = role == LINEAR and bool(whole.parts) and name != f"{meta_model.head_name}.weight"
        keeps_dtype = role == OTHER and meta_model.stays_float32(name)
        for entry in whole.parts if is_split else [whole]:
            dtype = meta_model.checkpoint.tensors[entry.tensors[0]].dtype
            is_integer = role == OTHER and not entry.scheme and dtype not in FLOAT_DTYPES
            yield ParameterInfo(
                name, entry.shape, dtype, role, entry.scheme, keeps_dtype=keeps_dtype or is_integer, is_split=is_split
            )
    for name, buffer in meta_model.model.named_buffers(remove_duplicate=False):
        if name not in meta_model.entries:
            yield ParameterInfo(name, (buffer.nbytes,), "U8", BUFFER, keeps_dtype=True)


def _part_of(meta_model: MetaModel, name: str) -> tuple[int | str, str]:
    """The part that a parameter belongs to, and its name there."""
    if meta_model.spec.is_vision(name):
        return VISION_ENCODER, name
    if not name.startswith(f"{meta_model.blocks_name}."):
        return HEAD, name
    index, _, name_in_block = name.removeprefix(f"{meta_model.blocks_name}.").partition(".")
    return int(index), name_in_block


def tokenizer_bytes(checkpoint: Checkpoint, vocab_size: int) -> int:
    file = checkpoint.folder / "tokenizer.json"
    return file.stat().st_size if file.is_file() else _TOKENIZER_BYTES_PER_TOKEN * vocab_size


def _has_weights(checkpoint: Checkpoint) -> bool:
    if any(not file.endswith(".json") for file in checkpoint.weight_files):  # an index alone has no shapes
        return True
    return any(file.startswith("pytorch_model-") for file in checkpoint.files)


def _stated_scheme(catalog: Catalog) -> Scheme | None:
    """The scheme that the quantization config states, or the one with the most bits if it states several."""
    if catalog.stated_schemes:
        return max(catalog.stated_schemes, key=lambda scheme: scheme.bits)
    config = catalog.config
    if catalog.method == "bitsandbytes":
        if config.get("load_in_4bit"):
            return Scheme(4, 32, "nf4")  # as large as its float32 scale for each 64 weights
        return Scheme(8, None)
    if catalog.method == "mxfp4":
        return SCHEMES["MXFP4A16"]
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
