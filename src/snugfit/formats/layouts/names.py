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
    result = {}
    for name, entry in _unstacked(entries).items():
        result[_published_name(name, model_type)] = entry
    for fused, pieces in _FUSED.get(model_type, {}).items():
        for prefix in [
            name.removesuffix(f"{pieces[0]}.weight") for name in result if name.endswith(f".{pieces[0]}.weight")
        ]:
            names = [f"{prefix}{piece}.weight" for piece in pieces]
            if all(name in result for name in names):
                result[f"{prefix}{fused}.weight"] = _joined(
                    f"{prefix}{fused}.weight", [result.pop(name) for name in names]
                )
    return result


def aliases(name: str, model_type: str) -> set[str]:
    """As stored, as published, and as transformers has called the module."""
    usual = _published_name(name, model_type)
    return {name, usual, *_module_names(usual), usual.replace("block_sparse_moe", "mlp")}


def with_module_names(stems: list[str]) -> list[str]:
    """A config's names must match transformers' modules, and other engines' stored names."""
    wrapped = [
        stem for stem in stems if stem.startswith(("language_model.", "vision_tower.", "multi_modal_projector."))
    ]
    return list(dict.fromkeys([*stems, *(name for stem in wrapped for name in _module_names(stem))]))


def _module_names(published_name: str) -> tuple[str, str]:
    module = re.sub(r"^(?=language_model|vision_tower|multi_modal)", "model.", published_name)
    module = module.replace("language_model.model.", "language_model.")
    return module, module.replace("vision_tower.vision_model.", "vision_tower.")


def _published_name(name: str, model_type: str) -> str:
    for old, new in _RENAMES.get(model_type, []):
        name = re.sub(old, new, name)
    return name


def _joined(name: str, parts: list[Entry]) -> Entry:
    shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
    scheme = next((part.scheme for part in parts if part.scheme), None)
    return Entry(
        name, shape, tuple(tensor for part in parts for tensor in part.tensors), scheme, "joined", tuple(parts)
    )


def _unstacked(entries: dict[str, Entry]) -> dict[str, Entry]:
    result = {}
    for name, entry in entries.items():
        if not (match := _STACKED_EXPERTS.fullmatch(name)) or len(entry.shape) != 3:
            result[name] = entry
            continue
        stacked = match[2] or _GRANITE_EXPERTS[match[3]]
        pieces = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else ("down_proj",)
        rows = entry.shape[1] // len(pieces)
        for index in range(entry.shape[0] * len(pieces)):
            own = f"{match[1]}.experts.{index // len(pieces)}.{pieces[index % len(pieces)]}.weight"
            result[own] = replace(entry, name=own, shape=(rows, entry.shape[2]), first_row=index * rows)
    return result


def fused_set(layer: str) -> str:
    """The same for the layers that engines fuse into one."""
    return _FUSED_BY_ENGINES.sub(lambda match: ".qkv" if match[1] else ".gate_up", layer)


def is_vision(name: str) -> bool:
    return "image_newline" in name or any(part in name for part in VISION_PARTS)


def is_router(name: str) -> bool:
    return name.endswith(_ROUTERS)


def is_block_linear(name: str) -> bool:
    return bool(_BLOCK_LINEAR.fullmatch(name)) and not is_vision(name)
