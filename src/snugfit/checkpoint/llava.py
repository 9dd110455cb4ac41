"""The layout of the original LLaVA repository, translated to that of transformers."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snugfit.checkpoint.header import HeldTensor, StoredTensor
from snugfit.checkpoint.jsonfile import read_json
from snugfit.utils.errors import InputError

PROJECTOR_FILE = "mm_projector.bin"
IMAGE_MARK = "<image>"
_VISION_ENCODER = "model.vision_tower.vision_tower."
_RENAMES = [
    (r"^model\.vision_tower\.vision_tower\.(vision_model\.)?", "vision_tower.vision_model."),
    (r"^model\.mm_projector\.2\.", "multi_modal_projector.linear_2."),
    (r"^model\.mm_projector\.(0\.)?", "multi_modal_projector.linear_1."),
    (r"^model\.image_newline$", "image_newline"),
    (r"^(model\.|lm_head\.)", r"language_model.\1"),
]
_ACTIVATIONS = {"mlp2x_gelu": "gelu", "linear": "linear"}
_NOT_FOR_TEXT = ("mm_", "image_", "quantization_config", "architectures", "auto_map")


def is_original(config: dict[str, Any]) -> bool:
    return "mm_vision_tower" in config and config.get("model_type") in ("llava", "llava_llama", "llava_mistral")


def has_projector(names: Iterable[str]) -> bool:
    return any(name.startswith("model.mm_projector.") for name in names)


def has_vision_encoder(names: Iterable[str]) -> bool:
    return any(name.startswith(_VISION_ENCODER) for name in names)


def vision_encoder_tensors(clip: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """CLIP's repository also holds a text encoder, which LLaVA does not use."""
    vision = {name: tensor for name, tensor in clip.items() if name.startswith("vision_model.")} or clip
    return {_VISION_ENCODER + name: tensor for name, tensor in vision.items() if not name.endswith("position_ids")}


def renamed(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    def rename(name: str) -> str:
        return next((re.sub(old, new, name) for old, new in _RENAMES if re.match(old, name)), name)

    result = {rename(name): tensor for name, tensor in tensors.items()}
    if bias := tensors.get("model.mm_projector.bias"):  # a one-layer projector; transformers' has two
        result |= _identity_layer("multi_modal_projector.linear_2", bias)
    return result


def transformers_config(config: dict[str, Any], vision_encoder_config: Path, folder: Path) -> dict[str, Any]:
    if not vision_encoder_config.is_file():
        raise InputError(f"{vision_encoder_config} is missing. It describes the vision tower of {folder}.")
    vision_encoder = read_json(vision_encoder_config)
    tiled = config.get("image_aspect_ratio") == "anyres"
    projector = config.get("mm_projector_type", "linear")
    if projector not in _ACTIVATIONS or (tiled and config.get("mm_patch_merge_type") != "spatial_unpad"):
        raise InputError(f"{folder}: this mm_projector_type or mm_patch_merge_type is not supported.")
    text = {key: value for key, value in config.items() if not key.startswith(_NOT_FOR_TEXT)}
    kept = ("quantization_config", "torch_dtype", "dtype", "eos_token_id", *(["image_grid_pinpoints"] if tiled else []))
    return {
        "architectures": ["LlavaNextForConditionalGeneration" if tiled else "LlavaForConditionalGeneration"],
        "model_type": "llava_next" if tiled else "llava",
        "text_config": text | {"model_type": "mistral" if config["model_type"] == "llava_mistral" else "llama"},
        "vision_config": vision_encoder.get("vision_config", vision_encoder) | {"model_type": "clip_vision_model"},
        "image_token_index": _image_token(folder, config.get("vocab_size", 32000)),
        "projector_hidden_act": _ACTIVATIONS[projector],
        "vision_feature_layer": config.get("mm_vision_select_layer", -2),
        "vision_feature_select_strategy": "full"
        if config.get("mm_vision_select_feature") == "cls_patch"
        else "default",
        "tie_word_embeddings": config.get("tie_word_embeddings", False),
    } | {key: config[key] for key in kept if key in config}


def _image_token(folder: Path, vocabulary: int) -> int:
    """The original marks an image with -200. Few of its tokenizers have a token for one."""
    for file, key in (("tokenizer_config.json", "added_tokens_decoder"), ("tokenizer.json", "added_tokens")):
        added = read_json(folder / file).get(key, []) if (folder / file).is_file() else []
        for index, token in added.items() if isinstance(added, dict) else ((t["id"], t) for t in added):
            if token.get("content") == IMAGE_MARK:
                return int(index)
    return vocabulary


def _identity_layer(stem: str, like: StoredTensor) -> dict[str, StoredTensor]:
    one = {"F16": b"\x00\x3c", "BF16": b"\x80\x3f", "F32": b"\x00\x00\x80\x3f"}[like.dtype]
    size = like.shape[0]
    matrix = (one + bytes(len(one) * size)) * (size - 1) + one
    return {
        f"{stem}.weight": HeldTensor(like.dtype, (size, size), like.path, 0, memoryview(matrix)),
        f"{stem}.bias": HeldTensor(like.dtype, (size,), like.path, 0, memoryview(bytes(like.nbytes))),
    }
