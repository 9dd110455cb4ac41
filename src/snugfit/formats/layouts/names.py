"""The names that models are published under, which engines expect and some quantizers change."""

import re
from dataclasses import replace

from snugfit.formats.layouts.entry import Entry

_LLAVA = [
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^(model\.)?vision_tower\.(vision_model\.)?", "vision_tower.vision_model."),
    (r"^model\.(multi_modal_projector|image_newline)", r"\1"),
]
_MIXTRAL = [
    (r"\.mlp\.", ".block_sparse_moe."),
    (r"(experts\.\d+)\.gate_proj", r"\1.w1"),
    (r"(experts\.\d+)\.down_proj", r"\1.w2"),
    (r"(experts\.\d+)\.up_proj", r"\1.w3"),
]
_RENAMES = {"llava": _LLAVA, "llava_next": _LLAVA, "gemma3": _LLAVA, "mixtral": _MIXTRAL}
_GRANITE_EXPERTS = {"input_linear.weight": "gate_up_proj", "output_linear.weight": "down_proj"}
_FUSED = {"phi3": {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}}
VISION_PARTS = ("vision_tower", "multi_modal_projector", "model.vision_model", "model.connector")
CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale")
_ROUTERS = (".gate.weight", ".router.weight", ".router.layer.weight", ".shared_expert_gate.weight")
_FUSED_BY_ENGINES = re.compile(r"\.(?:([qkv]_proj|q_a_proj|kv_a_proj_with_mqa)|gate_proj|up_proj|w[13])$")
_BLOCK_LINEAR = re.compile(r".*\.layers\.\d+\..*(_proj|_proj_with_mqa|\.w[123])\.weight")
_STACKED_EXPERTS = re.compile(r"(.*)\.(?:experts\.(gate_up_proj|down_proj)|((?:in|out)put_linear\.weight))")


def published(entries: dict[str, Entry], model_type: str) -> dict[str, Entry]:
    """The entries by their published names, with split layers joined and stacked experts taken apart."""
    result = {_published_name(name, model_type): entry for name, entry in _unstacked(entries).items()}
    for fused, pieces in _FUSED.get(model_type, {}).items():
        first_piece = f"{pieces[0]}.weight"
        prefixes = [name.removesuffix(first_piece) for name in result if name.endswith(f".{first_piece}")]
        for prefix in prefixes:
            names = [f"{prefix}{piece}.weight" for piece in pieces]
            if all(name in result for name in names):
                fused_name = f"{prefix}{fused}.weight"
                result[fused_name] = _joined(fused_name, [result.pop(name) for name in names])
    return result


def aliases(name: str, model_type: str) -> set[str]:
    """A layer's name as stored, as published, and as versions of transformers have called its module."""
    published_name = _published_name(name, model_type)
    names = {name, published_name, published_name.replace("block_sparse_moe", "mlp")}
    names.update(_module_names(published_name))
    return names


def with_module_names(stems: list[str]) -> list[str]:
    """Adds transformers' names for a vision model's modules. A config must list both those and the stored names."""
    names = list(stems)
    for stem in stems:
        if stem.startswith(("language_model.", "vision_tower.", "multi_modal_projector.")):
            names.extend(_module_names(stem))
    return list(dict.fromkeys(names))


def _module_names(published_name: str) -> tuple[str, str]:
    """The module's name in transformers, with and without the vision encoder's `vision_model` level."""
    module = re.sub(r"^(?=language_model|vision_tower|multi_modal)", "model.", published_name)
    module = module.replace("language_model.model.", "language_model.")
    return module, module.replace("vision_tower.vision_model.", "vision_tower.")


def _published_name(name: str, model_type: str) -> str:
    for old, new in _RENAMES.get(model_type, []):
        name = re.sub(old, new, name)
    return name


def _joined(name: str, parts: list[Entry]) -> Entry:
    rows = sum(part.shape[0] for part in parts)
    return Entry(
        name=name,
        shape=(rows, parts[0].shape[1]),
        tensors=tuple(tensor for part in parts for tensor in part.tensors),
        scheme=next((part.scheme for part in parts if part.scheme), None),
        layout="joined",
        parts=tuple(parts),
    )


def _unstacked(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Replaces each tensor of [experts, rows, columns] by an entry for each expert's layer."""
    result = {}
    for name, entry in entries.items():
        match = _STACKED_EXPERTS.fullmatch(name)
        if match is None or len(entry.shape) != 3:
            result[name] = entry
            continue
        moe_name, stacked_name, granite_name = match.groups()
        if granite_name:
            stacked_name = _GRANITE_EXPERTS[granite_name]
        pieces = ("gate_proj", "up_proj") if stacked_name == "gate_up_proj" else ("down_proj",)
        num_experts, stacked_rows, columns = entry.shape
        rows = stacked_rows // len(pieces)
        first_row = 0
        for expert in range(num_experts):
            for piece in pieces:
                piece_name = f"{moe_name}.experts.{expert}.{piece}.weight"
                result[piece_name] = replace(entry, name=piece_name, shape=(rows, columns), first_row=first_row)
                first_row += rows
    return result


def fused_set(layer: str) -> str:
    """A name that is the same for all the layers that engines fuse into one, such as q, k and v."""
    return _FUSED_BY_ENGINES.sub(lambda match: ".qkv" if match[1] else ".gate_up", layer)


def is_vision(name: str) -> bool:
    return "image_newline" in name or any(part in name for part in VISION_PARTS)


def is_router(name: str) -> bool:
    return name.endswith(_ROUTERS)


def is_block_linear(name: str) -> bool:
    return bool(_BLOCK_LINEAR.fullmatch(name)) and not is_vision(name)
