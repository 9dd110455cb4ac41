"""Makes a model's inventory: from its checkpoint's headers if there are any, or else from its config."""

import logging
import os
import re
from collections import Counter, defaultdict

from snugfit.architectures.described import described_meta_model
from snugfit.architectures.linears import linear_names
from snugfit.architectures.meta_model import MetaModel
from snugfit.checkpoint.described import DescribedCheckpoint
from snugfit.checkpoint.locate import locate
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.config.scheme import Scheme
from snugfit.formats.layouts import Catalog
from snugfit.formats.layouts.compressed_tensors import scheme_of
from snugfit.planner.inventory import (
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


def inventory_of(model: str | os.PathLike[str]) -> Inventory:
    """The inventory of a folder or a Hugging Face name. No weights are downloaded."""
    folder = locate(model, weights=False)
    described = DescribedCheckpoint(folder, separate_vision_encoder=False)
    if _has_weights(described):
        try:
            return built_inventory(MetaModel(Checkpoint(folder, separate_vision_encoder=False)))
        except InputError as error:
            log.warning("%s The plan goes by %s alone.", error, CONFIG)
    inventory = built_inventory(described_meta_model(folder, trust_remote_code=False))
    try:
        return inventory.in_scheme(_stated_scheme(Catalog(described)))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{folder}: the quantization config is malformed ({error!r}).") from None


def built_inventory(meta_model: MetaModel) -> Inventory:
    spec = meta_model.spec
    meta_model.require_runnable()
    roles = dict.fromkeys((f"{name}.weight" for name in linear_names(meta_model.model)), LINEAR)
    roles |= dict.fromkeys((f"{name}.weight" for name in meta_model.tables), TABLE)
    parts: dict[int | str, Counter[ParameterInfo]] = defaultdict(Counter)
    for name, whole in meta_model.entries.items():
        part, name_in_part = _part_of(meta_model, name)
        role = roles.get(name, OTHER)
        if role == LINEAR and isinstance(part, int) and name_in_part != name.split(f".{part}.", 1)[1]:
            role = EXPERT
        dtype = meta_model.checkpoint.tensors[whole.tensors[0]].dtype
        parts[part][ParameterInfo(name_in_part, whole.shape, dtype, role, whole.scheme)] += 1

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
    is_tied = meta_model.entries[embedding.name] is meta_model.entries[head.name]
    return Inventory(
        spec=spec,
        dtype=meta_model.catalog.model_dtype,
        blocks=tuple(blocks),
        embedding=embedding,
        other_tables=tuple(tables),
        head=None if is_tied else head,
        outer=Part(outer),
        vision_encoder=Part(parts[VISION_ENCODER]) if spec.vision else None,
        tokenizer_bytes=tokenizer_bytes(meta_model.checkpoint, spec.vocab_size),
    )


def _part_of(meta_model: MetaModel, name: str) -> tuple[int | str, str]:
    """The part that a parameter belongs to, and its name there."""
    if meta_model.spec.is_vision(name):
        return VISION_ENCODER, name
    if not name.startswith(f"{meta_model.blocks_name}."):
        return HEAD, name
    index, _, name_in_block = name.removeprefix(f"{meta_model.blocks_name}.").partition(".")
    return int(index), re.sub(r"experts\.\d+", "experts", name_in_block)


def tokenizer_bytes(checkpoint: Checkpoint, vocab_size: int) -> int:
    file = checkpoint.folder / "tokenizer.json"
    return file.stat().st_size if file.is_file() else _TOKENIZER_BYTES_PER_TOKEN * vocab_size


def _has_weights(checkpoint: Checkpoint) -> bool:
    if any(not file.endswith(".json") for file in checkpoint.weight_files):  # an index alone has no shapes
        return True
    return any(file.startswith("pytorch_model-") for file in checkpoint.files)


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
