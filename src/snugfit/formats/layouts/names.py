"""What a tensor's name alone tells about it. Where there is a MetaModel, the model's structure decides instead."""

import re
from collections.abc import Callable

from snugfit.formats.layouts.entry import Entry
from snugfit.formats.layouts.views import joined

CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale")
EXPERT_LAYERS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}

# The layers that some quantizers split, and their parts.
_SPLIT_LAYERS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# The layers that engines fuse, with a name for each set.
_FUSED_BY_ENGINES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"), "qkv"),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up"),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), "qkvz"),
    **dict.fromkeys(("in_proj_b", "in_proj_a"), "ba"),
}
_ENCODER = re.compile(
    r"vision|visual|image_|video_|audio|speech|projector|connector|merger|patch_merge|aligner|resampler"
    r"|^(vit|vte|mlp1|mlp_AR|sam_model|vqmodel|view_seperator)$"
)
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.(layer|proj|gate|wg|linear|classifier))?\.weight$")
_BLOCK_LINEAR = re.compile(r".*\.layers\.\d+\..*(_proj|_proj_with_mqa|\.in_proj_(qkv|z|qkvz)|\.w[123])\.weight")
_STACK = re.compile(r"(experts|moe)\.\D")
# The modules that only hold others. Models and versions of transformers differ in which of them a name has.
_WRAPPERS = frozenset(("model", "language_model", "text_model", "vision_model", "backbone", "transformer"))


def with_parts_joined(entries: dict[str, Entry], is_fused: Callable[[str], bool]) -> dict[str, Entry]:
    """Joins the parts of each layer that is stored split. `is_fused` takes the name of the whole."""
    result = dict(entries)
    for fused, parts in _SPLIT_LAYERS.items():
        for kind in ("weight", "bias"):
            first_part = f"{parts[0]}.{kind}"
            for prefix in [name.removesuffix(first_part) for name in entries if name.endswith(f".{first_part}")]:
                fused_name = f"{prefix}{fused}.{kind}"
                names = [f"{prefix}{part}.{kind}" for part in parts]
                if is_fused(fused_name) and all(name in result for name in names):
                    result[fused_name] = joined(fused_name, [result.pop(name) for name in names])
    return result


def layer_key(stem: str) -> str:
    """What a layer's stored name and the names of its module usually have in common."""
    names = [name for name in stem.split(".") if name not in _WRAPPERS]
    return ".".join(EXPERT_LAYERS.get(name, name) for name in names).replace("block_sparse_moe", "mlp")


def usual_names(stem: str) -> set[str]:
    """A layer's stored name, and the names that versions of transformers give its module in most models."""
    module = re.sub(r"^(?=language_model|vision_tower|multi_modal|visual)", "model.", stem)
    module = module.replace("language_model.model.", "language_model.")
    names = {stem, module, module.replace("vision_tower.vision_model.", "vision_tower.")}
    return names | {stem.replace("block_sparse_moe", "mlp")}


def fused_set(layer: str) -> str:
    """A name that is the same for all the layers that engines fuse into one, such as q, k and v."""
    parent, separator, name = layer.rpartition(".")
    if separator and name in _FUSED_BY_ENGINES:
        return f"{parent}.{_FUSED_BY_ENGINES[name]}"
    return layer


def vision_module(name: str) -> str | None:
    """The encoder or projector of images or audio that holds this tensor, such as `vision_tower`."""
    for module in name.split("."):
        if module.isdigit():  # a block of the language model may have layers for image tokens
            break
        if _ENCODER.search(module):
            return module
    return None


def is_vision(name: str) -> bool:
    return vision_module(name) is not None


def is_router(name: str) -> bool:
    return _ROUTER.search(name) is not None


def is_block_linear(name: str) -> bool:
    return bool(_BLOCK_LINEAR.fullmatch(name)) and not is_vision(name) and not is_router(name)


def is_stack_of_experts(entry: Entry) -> bool:
    return len(entry.shape) == 3 and "shared" not in entry.name and _STACK.search(entry.name) is not None
