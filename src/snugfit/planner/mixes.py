"""A model as `compress` would leave it in one of GGUF's mixes, such as Q4_K_M."""

from collections import Counter
from dataclasses import replace

from snugfit.config.gguf_mixes import TensorRole, type_in_mix
from snugfit.config.gguf_types import GGUF_SCHEMES
from snugfit.planner.inventory import Inventory, ParameterInfo, Part

# The layers to which a mix may give a finer type, by the last part of their names in transformers.
_KINDS = {
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "qkv_proj": "attn_v",
    "o_proj": "attn_output",
    "down_proj": "ffn_down",
    "output_linear": "ffn_down",
}


def in_mix(inventory: Inventory, mix: str) -> Inventory:
    """Each layer has the type that llama.cpp gives it. Calibration chooses others, in no more bytes."""
    spec = inventory.spec
    num_experts = max((block.moe.num_experts for block in spec.blocks if block.moe), default=0)
    model_role = TensorRole("other", queries_per_key=spec.num_heads // spec.num_kv_heads, num_experts=num_experts)

    def typed(layer: ParameterInfo, kind: str, position: int = 0, count: int = 1) -> ParameterInfo:
        role = replace(model_role, kind=kind, position=position, count=count)
        return inventory.layer_in_scheme(layer, GGUF_SCHEMES[type_in_mix(mix, role)])

    kinds_by_block = [{_kind(layer) for layer in block.items if layer.is_linear} for block in inventory.blocks]
    counts = Counter(kind for kinds in kinds_by_block for kind in kinds)
    positions = Counter[str]()
    distinct_blocks: dict[object, Part] = {}
    blocks = []
    for block, kinds in zip(inventory.blocks, kinds_by_block, strict=True):
        items = Counter[ParameterInfo]()
        for layer, copies in block.items.items():
            kind = _kind(layer)
            is_layer = layer.is_linear and not layer.is_adapter
            items[typed(layer, kind, positions[kind], counts[kind]) if is_layer else layer] += copies
        positions.update(kinds)
        blocks.append(distinct_blocks.setdefault((frozenset(items.items()), block.block), Part(items, block.block)))

    return replace(
        inventory,
        blocks=tuple(blocks),
        embedding=typed(inventory.embedding, "embedding" if inventory.head else "output"),
        other_tables=tuple(typed(table, "embedding") for table in inventory.other_tables),
        head=typed(inventory.head, "output") if inventory.head else None,
    )


def _kind(layer: ParameterInfo) -> str:
    return _KINDS.get(layer.name.removesuffix(".weight").rpartition(".")[2], "other")
