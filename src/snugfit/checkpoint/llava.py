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
_NON_TEXT_PREFIXES = ("mm_", "image_", "quantization_config", "architectures", "auto_map")
_TOP_LEVEL_KEYS = ("quantization_config", "torch_dtype", "dtype", "eos_token_id")
_BYTES_OF_ONE = {"F16": b"\x00\x3c", "BF16": b"\x80\x3f", "F32": b"\x00\x00\x80\x3f"}


def is_original(config: dict[str, Any]) -> bool:
    return "mm_vision_tower" in config and config.get("model_type") in ("llava", "llava_llama", "llava_mistral")


def has_projector(names: Iterable[str]) -> bool:
    return any(name.startswith("model.mm_projector.") for name in names)


def has_vision_encoder(names: Iterable[str]) -> bool:
    return any(name.startswith(_VISION_ENCODER) for name in names)


def vision_encoder_tensors(clip: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """CLIP's repository also holds a text encoder, which LLaVA does not use."""
    vision = {name: tensor for name, tensor in clip.items() if name.startswith("vision_model.")}
    if not vision:  # it was saved alone, without the prefix
        vision = clip
    return {_VISION_ENCODER + name: tensor for name, tensor in vision.items() if not name.endswith("position_ids")}


def renamed(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors under the names that transformers gives them."""
    result = {_transformers_name(name): tensor for name, tensor in tensors.items()}
    bias = tensors.get("model.mm_projector.bias")
    if bias is not None:  # this projector has one layer, and transformers' always has two
        result |= _identity_layer("multi_modal_projector.linear_2", bias)
    return result


def transformers_config(config: dict[str, Any], vision_encoder_config: Path, folder: Path) -> dict[str, Any]:
    """The config of the same model as transformers' LLaVA, or as its LLaVA-NeXT if images are tiled."""
    if not vision_encoder_config.is_file():
        raise InputError(f"{vision_encoder_config} is missing. It describes the vision encoder of {folder}.")
    clip_config = read_json(vision_encoder_config)
    is_tiled = config.get("image_aspect_ratio") == "anyres"
    projector = config.get("mm_projector_type", "linear")
    if projector not in _ACTIVATIONS or (is_tiled and config.get("mm_patch_merge_type") != "spatial_unpad"):
        raise InputError(f"{folder}: this mm_projector_type or mm_patch_merge_type is not supported.")

    text_config = {key: value for key, value in config.items() if not key.startswith(_NON_TEXT_PREFIXES)}
    text_config["model_type"] = "mistral" if config["model_type"] == "llava_mistral" else "llama"
    vision_config = clip_config.get("vision_config", clip_config) | {"model_type": "clip_vision_model"}
    keeps_class_token = config.get("mm_vision_select_feature") == "cls_patch"
    result = {
        "architectures": ["LlavaNextForConditionalGeneration" if is_tiled else "LlavaForConditionalGeneration"],
        "model_type": "llava_next" if is_tiled else "llava",
        "text_config": text_config,
        "vision_config": vision_config,
        "image_token_index": _image_token(folder, config.get("vocab_size", 32000)),
        "projector_hidden_act": _ACTIVATIONS[projector],
        "vision_feature_layer": config.get("mm_vision_select_layer", -2),
        "vision_feature_select_strategy": "full" if keeps_class_token else "default",
        "tie_word_embeddings": config.get("tie_word_embeddings", False),
    }
    result |= {key: config[key] for key in _TOP_LEVEL_KEYS if key in config}
    if is_tiled and "image_grid_pinpoints" in config:
        result["image_grid_pinpoints"] = config["image_grid_pinpoints"]
    return result


def _transformers_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        if re.match(pattern, name):
            return re.sub(pattern, replacement, name)
    return name


def _image_token(folder: Path, vocab_size: int) -> int:
    """The id of the image token, or the first id after the vocabulary.

    The original code marks an image with -200, so few of its tokenizers have such a token.
    """
    for file, key in (("tokenizer_config.json", "added_tokens_decoder"), ("tokenizer.json", "added_tokens")):
        if not (folder / file).is_file():
            continue
        added_tokens = read_json(folder / file).get(key, [])
        if not isinstance(added_tokens, dict):
            added_tokens = {token["id"]: token for token in added_tokens}
        for token_id, token in added_tokens.items():
            if token.get("content") == IMAGE_MARK:
                return int(token_id)
    return vocab_size


def _identity_layer(stem: str, like: StoredTensor) -> dict[str, StoredTensor]:
    """A linear layer that changes nothing, built from bytes so that torch is not needed."""
    one = _BYTES_OF_ONE[like.dtype]
    size = like.shape[0]
    # In row-major order, `size` zeros lie between two ones of the diagonal.
    zeros = bytes(len(one) * size)
    matrix = (one + zeros) * (size - 1) + one
    return {
        f"{stem}.weight": HeldTensor(like.dtype, (size, size), like.path, offset=0, data=memoryview(matrix)),
        f"{stem}.bias": HeldTensor(like.dtype, (size,), like.path, offset=0, data=memoryview(zeros)),
    }
