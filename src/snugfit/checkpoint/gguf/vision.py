"""The config and image settings of a vision-language model, from an mmproj file beside the language model's."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from snugfit.checkpoint.gguf import vision_tensors
from snugfit.checkpoint.gguf.families.common import Config
from snugfit.checkpoint.gguf.metadata import Metadata
from snugfit.checkpoint.header import StoredTensor
from snugfit.utils.errors import InputError

log = logging.getLogger(__name__)

# The type of each model, and of its language model, by the architecture of the language model's file.
_QWEN_TYPES = {
    "qwen2vl": ("qwen2_5_vl", "qwen2_5_vl_text"),
    "qwen3vl": ("qwen3_vl", "qwen3_vl_text"),
    "qwen3vlmoe": ("qwen3_vl_moe", "qwen3_vl_moe_text"),
    "qwen35": ("qwen3_5", "qwen3_5_text"),
    "qwen35moe": ("qwen3_5_moe", "qwen3_5_moe_text"),
}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
# An mmproj does not state the least and the most pixels of an image. These are the published models'.
_QWEN2_PIXELS = {"shortest_edge": 56**2, "longest_edge": 3584**2}
_QWEN3_PIXELS = {"shortest_edge": 256**2, "longest_edge": 4096**2}
_BILINEAR = 2


@dataclass(frozen=True)
class VisionModel:
    config: Config
    tensors: dict[str, StoredTensor]
    named_tokens: dict[str, str]
    image_settings: dict[str, Any]
    processor_settings: dict[str, Any] = field(default_factory=dict)
    language_module: str = "language_model"

    def with_language_tensors(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        prefix = f"model.{self.language_module}."
        renamed = {name.replace("model.", prefix, 1): tensor for name, tensor in tensors.items()}
        return renamed | self.tensors


@dataclass(frozen=True)
class _Parts:
    projector: Metadata
    language: Metadata
    text_config: Config
    token_ids: Mapping[str, int]

    def get(self, key: str, default: Any = None) -> Any:
        return self.projector[f"vision.{key}"] if default is None else self.projector.get(f"vision.{key}", default)

    def id_of(self, token: str) -> int:
        if token not in self.token_ids:
            raise InputError(f"{self.language.path} has no token {token}, which {self.projector.path.name} needs.")
        return self.token_ids[token]

    def outer_config(self, model_type: str, vision_config: Config) -> Config:
        shared = {key: self.text_config[key] for key in ("dtype", "tie_word_embeddings", "pad_token_id")}
        return {"model_type": model_type, "text_config": self.text_config, "vision_config": vision_config, **shared}

    def encoder_config(self) -> Config:
        return {
            "hidden_size": self.get("embedding_length"),
            "intermediate_size": vision_tensors.intermediate_size(self.projector),
            "num_hidden_layers": self.get("block_count"),
            "num_attention_heads": self.get("attention.head_count"),
            "image_size": self.get("image_size"),
            "patch_size": self.get("patch_size"),
            "layer_norm_eps": self.get("attention.layer_norm_epsilon"),
        }

    def image_settings(self, processor_type: str) -> dict[str, Any]:
        return {
            "image_processor_type": processor_type,
            "image_mean": self.get("image_mean"),
            "image_std": self.get("image_std"),
        }


def vision_model(
    projector: Metadata, language: Metadata, text_config: Config, token_ids: Mapping[str, int]
) -> VisionModel | None:
    """None, with a warning, if the mmproj is not one that can be used."""
    kind = projector.get("vision.projector_type") or projector.get("projector_type")
    width = projector.get("vision.projection_dim")
    if kind not in _PROJECTORS:
        reason = f"its projector is {kind!r:.40}, and snugfit reads {', '.join(_PROJECTORS)}"
    elif language.architecture not in _PROJECTORS[kind][1] or width != text_config["hidden_size"]:
        reason = "it was made for another model"
    else:
        build, _ = _PROJECTORS[kind]
        return build(_Parts(projector, language, text_config, token_ids))
    log.warning("%s takes only text. %s is not used: %s.", language.path, projector.path.name, reason)
    return None


def _gemma3(parts: _Parts) -> VisionModel:
    # Most files lack the token that stands for an image's features. It is never embedded, so a spare one serves.
    spare = [token for token in parts.token_ids if token.startswith("<unused")]
    image_token = "<image_soft_token>" if "<image_soft_token>" in parts.token_ids or not spare else spare[-1]
    tokens = {"image_token": image_token, "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    size = parts.get("image_size")
    tokens_per_side = size // parts.get("patch_size") // parts.get("projector.scale_factor", 4)
    config = parts.outer_config("gemma3", parts.encoder_config() | {"vision_use_head": False})
    config |= {f"{name}_index": parts.id_of(token) for name, token in tokens.items()}
    config["mm_tokens_per_image"] = tokens_per_side**2
    settings = parts.image_settings("Gemma3ImageProcessor")
    settings |= {"size": {"height": size, "width": size}, "resample": _BILINEAR}
    tensors = vision_tensors.gemma3(parts.projector)
    return VisionModel(config, tensors, tokens, settings, {"image_seq_length": tokens_per_side**2})


def _gemma4(parts: _Parts) -> VisionModel:
    tokens = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    encoder = parts.encoder_config()
    head_dim = parts.projector.shape("attn_q_norm.weight")[0]
    pooling = parts.get("projector.scale_factor", 3)
    encoder |= {
        "head_dim": head_dim,
        "num_key_value_heads": parts.projector.shape("v.blk.0.attn_k.weight")[0] // head_dim,
        "rms_norm_eps": encoder.pop("layer_norm_eps"),
        "pooling_kernel_size": pooling,
        "position_embedding_size": parts.projector.shape("v.position_embd.weight")[1],
        "use_clipped_linears": parts.projector.has("v.blk.0.attn_q.input_max"),
        "standardize": parts.projector.has("v.std_scale"),
    }
    config = parts.outer_config("gemma4", encoder)
    config |= {f"{name}_id": parts.id_of(token) for name, token in tokens.items()}
    # No key says so, but the sizes without per-layer embeddings let an image's tokens see each other.
    text_config = parts.text_config | {"pad_token_id": parts.token_ids.get("<pad>", 0)}
    if not text_config["hidden_size_per_layer_input"]:
        text_config["use_bidirectional_attention"] = "vision"
    config["text_config"] = text_config
    settings = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": encoder["patch_size"]}
    settings["pooling_kernel_size"] = pooling
    audio_tokens = {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokens |= {name: token for name, token in audio_tokens.items() if token in parts.token_ids}
    return VisionModel(config, vision_tensors.gemma4(parts.projector), tokens, settings)


def _idefics3(parts: _Parts) -> VisionModel:
    config = parts.outer_config("idefics3", parts.encoder_config())
    config |= {"scale_factor": parts.get("projector.scale_factor"), "image_token_id": parts.id_of("<image>")}
    tile_size = parts.get("image_size")
    settings = parts.image_settings("Idefics3ImageProcessor")
    settings["max_image_size"] = {"longest_edge": tile_size}
    settings["size"] = {"longest_edge": parts.get("preproc_image_size", 4 * tile_size)}
    return VisionModel(config, vision_tensors.idefics3(parts.projector), {}, settings, language_module="text_model")


def _pixtral(parts: _Parts) -> VisionModel:
    encoder: Config = parts.encoder_config() | {"model_type": "pixtral"}
    encoder["head_dim"] = encoder["hidden_size"] // encoder["num_attention_heads"]
    encoder["hidden_act"] = "gelu" if parts.projector.get("use_gelu") else "silu"
    merge_size = parts.get("spatial_merge_size", 1)
    model_type = "mistral3" if parts.projector.has("mm.patch_merger.weight") else "llava"
    config = parts.outer_config(model_type, encoder) | {
        "image_token_index": parts.id_of("[IMG]"),
        "spatial_merge_size": merge_size,
        "multimodal_projector_bias": parts.projector.has("mm.1.bias"),
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
    }
    patch_size = encoder["patch_size"]
    settings = parts.image_settings("PixtralImageProcessor")
    settings |= {"size": {"longest_edge": encoder["image_size"]}, "patch_size": patch_size}
    processor = {"processor_class": "PixtralProcessor", "patch_size": patch_size, "spatial_merge_size": merge_size}
    return VisionModel(config, vision_tensors.pixtral(parts.projector), {}, settings, processor)


def _qwen(parts: _Parts) -> VisionModel:
    model_type, text_type = _QWEN_TYPES[parts.language.architecture]
    usual = parts.encoder_config()
    encoder = {key: usual[key] for key in ("hidden_size", "intermediate_size", "patch_size")}
    encoder["depth"] = usual["num_hidden_layers"]
    encoder["num_heads"] = usual["num_attention_heads"]
    encoder["out_hidden_size"] = parts.text_config["hidden_size"]
    encoder["spatial_merge_size"] = parts.get("spatial_merge_size", 2)
    rope = parts.text_config["rope_parameters"] | {"mrope_section": parts.language["rope.dimension_sections"][:3]}
    if model_type == "qwen2_5_vl":
        period = parts.get("n_wa_pattern")
        encoder["fullatt_block_indexes"] = list(range(period - 1, encoder["depth"], period))
        tensors = vision_tensors.qwen2_5(parts.projector)
        pixels = _QWEN2_PIXELS
    else:
        deepstack = [index for index, flag in enumerate(parts.get("is_deepstack_layers", [])) if flag]
        encoder["deepstack_visual_indexes"] = deepstack
        encoder["num_position_embeddings"] = parts.projector.shape("v.position_embd.weight")[0]
        rope["mrope_interleaved"] = True
        tensors = vision_tensors.qwen3(parts.projector, deepstack)
        pixels = _QWEN3_PIXELS
    config = parts.outer_config(model_type, encoder)
    config["text_config"] = parts.text_config | {"model_type": text_type, "rope_parameters": rope}
    config |= {f"{name}_id": parts.id_of(token) for name, token in _QWEN_TOKENS.items()}
    settings = parts.image_settings("Qwen2VLImageProcessor")
    settings |= {"size": pixels, "patch_size": encoder["patch_size"], "merge_size": encoder["spatial_merge_size"]}
    return VisionModel(config, tensors, _QWEN_TOKENS, settings)


# Each projector's builder, and the architectures that it goes with.
_PROJECTORS: dict[str, tuple[Callable[[_Parts], VisionModel], tuple[str, ...]]] = {
    "gemma3": (_gemma3, ("gemma3",)),
    "gemma4v": (_gemma4, ("gemma4",)),
    "idefics3": (_idefics3, ("llama",)),
    "pixtral": (_pixtral, ("llama", "mistral3")),
    "qwen2.5vl_merger": (_qwen, ("qwen2vl",)),
    "qwen3vl_merger": (_qwen, ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")),
}
