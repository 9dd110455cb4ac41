"""A model's dimensions, from its config."""

import tomllib
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from snugfit.architectures.families import MAX_LAYERS, Family, family_of, require_known, text_model_type
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.utils.errors import InputError
from snugfit.utils.units import ceil_div

_DEFAULTS = tomllib.loads(Path(__file__).with_name("defaults.toml").read_text())
_LLAVA_VISION_ENCODER = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "image_size": 336,
    "patch_size": 14,
}
_LLAVA_GRIDS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
_MAX_DIMENSION = 2**31


class ConfigWithDefaults(ChainMap[str, Any]):
    """A config that falls back to transformers' defaults for its model type."""

    @classmethod
    def of(cls, config: Mapping[str, Any], model_type: str) -> "ConfigWithDefaults":
        type_defaults = _DEFAULTS.get(model_type, {})
        inherited_defaults = _DEFAULTS.get(type_defaults.get("like"), {})
        return cls(dict(config), type_defaults, inherited_defaults, _DEFAULTS["default"])

    def size(self, *keys: str, default: int | None = None) -> int:
        """Returns the value of the first key that is set, which must be a positive integer."""
        key = next((key for key in keys if self.get(key)), keys[0])
        value = self.get(key)
        if not value and default is not None:
            return default
        if type(value) is not int or not 0 < value < _MAX_DIMENSION:
            raise ValueError(f"{key} is {value!r:.40}")
        return value


@dataclass(frozen=True)
class MLASpec:
    """DeepSeek's multi-head latent attention, whose KV cache holds one compressed vector for each token."""

    kv_lora_rank: int
    qk_rope_head_dim: int
    q_lora_rank: int
    v_head_dim: int


@dataclass(frozen=True)
class VisionSpec:
    hidden_size: int
    intermediate_size: int
    num_layers: int
    image_size: int  # of a tile, in pixels
    patch_size: int
    max_tiles: int  # of the largest image
    max_tokens: int  # that the largest image becomes in the prompt
    pooling: int  # patches that make one token; 0 where LLaVA's projector takes them singly

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2


@dataclass(frozen=True)
class ModelSpec:
    model_type: str  # of the language model
    family: Family
    hidden_size: int
    intermediate_size: int
    hidden_act: str
    vocab_size: int
    max_model_len: int
    num_heads: int
    num_kv_heads: int
    head_dim: int  # of queries and keys
    long_rope_threshold: int | None  # the length at which long RoPE changes its frequencies
    sliding_window: int
    is_sliding: tuple[bool, ...]  # for each block, whether it has sliding-window attention
    tie_word_embeddings: bool
    num_experts: int
    num_experts_per_token: int
    moe_intermediate_size: int
    shared_intermediate_size: int
    is_moe: tuple[bool, ...]  # for each block, whether it has experts
    biased: frozenset[str]  # the names of the linear layers that have a bias
    mla: MLASpec | None
    vision: VisionSpec | None

    @property
    def num_layers(self) -> int:
        return len(self.is_sliding)

    @property
    def image_tokens(self) -> int:
        return self.vision.max_tokens if self.vision else 0


def model_spec(checkpoint: Checkpoint, resolved: dict[str, Any] | None = None) -> ModelSpec:
    """`resolved` is the config as transformers has read it."""
    require_known(checkpoint)
    try:
        return _read_spec(checkpoint, resolved or checkpoint.config)
    except (ValueError, TypeError, AttributeError, KeyError, ZeroDivisionError) as error:
        raise InputError(f"{checkpoint.folder / CONFIG} does not describe a usable model: {error}.") from None


def _read_spec(checkpoint: Checkpoint, config: dict[str, Any]) -> ModelSpec:
    family = family_of(checkpoint)
    model_type = text_model_type(checkpoint)
    text_config = (config.get("text_config") or {}) if family.has_vision_encoder else config
    text = ConfigWithDefaults.of(text_config, model_type)

    hidden_size = text.size("hidden_size")
    num_heads = text.size("num_attention_heads")
    num_layers = text.size("num_hidden_layers")
    num_kv_heads = text.size("num_key_value_heads", default=num_heads)
    head_dim = text.size("head_dim", default=hidden_size // num_heads)
    if num_layers > MAX_LAYERS or num_heads % num_kv_heads or not head_dim:
        raise ValueError(f"it has {num_layers} layers, and {num_heads} heads of {head_dim} that share {num_kv_heads}")

    mla = None
    if model_type.startswith("deepseek"):
        mla = MLASpec(
            qk_rope_head_dim=text.size("qk_rope_head_dim"),
            q_lora_rank=text.size("q_lora_rank", default=0),
            kv_lora_rank=text.size("kv_lora_rank"),
            v_head_dim=text.size("v_head_dim"),
        )
        head_dim = text.size("qk_nope_head_dim") + mla.qk_rope_head_dim
        num_kv_heads = num_heads

    num_experts = text.size("n_routed_experts", "num_experts", "num_local_experts", default=0)
    if not mla and model_type not in ("mixtral", "granitemoe", "qwen3_moe"):
        num_experts = 0
    moe_intermediate_size = text.size("moe_intermediate_size", "intermediate_size")
    window = _sliding_window(text, model_type)
    rope_parameters = text.get("rope_scaling") or text.get("rope_parameters")
    return ModelSpec(
        model_type=model_type,
        family=family,
        hidden_size=hidden_size,
        intermediate_size=text.size("intermediate_size"),
        hidden_act=str(text.get("hidden_act", "silu")),
        vocab_size=text.size("vocab_size"),
        max_model_len=extended_context(text.size("max_position_embeddings"), rope_parameters),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        long_rope_threshold=_long_rope_threshold(text, rope_parameters),
        sliding_window=window,
        is_sliding=tuple(window > 0 and _is_sliding(text, model_type, index) for index in range(num_layers)),
        tie_word_embeddings=bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
        num_experts=num_experts,
        num_experts_per_token=text.size("num_experts_per_tok", default=1),
        moe_intermediate_size=moe_intermediate_size,
        shared_intermediate_size=text.size("n_shared_experts", default=0) * moe_intermediate_size,
        is_moe=tuple(num_experts > 0 and _is_moe(text, index) for index in range(num_layers)),
        biased=_biased_layers(text, model_type),
        mla=mla,
        vision=_vision_spec(config, checkpoint.folder) if family.takes_images else None,
    )


def extended_context(positions: int, rope: Mapping[str, Any] | None) -> int:
    """Users turn YaRN on by adding it to a config, and leave max_position_embeddings as it was."""
    if not rope or rope.get("rope_type", rope.get("type")) != "yarn" or not rope.get("factor"):
        return positions
    original = rope.get("original_max_position_embeddings") or positions
    extended = min(float(original) * float(rope["factor"]), _MAX_DIMENSION)
    return max(positions, int(extended))


def _long_rope_threshold(text: ConfigWithDefaults, rope: Mapping[str, Any] | None) -> int | None:
    if not rope or rope.get("rope_type", rope.get("type")) not in ("longrope", "su"):
        return None
    return ConfigWithDefaults(dict(rope), text).size("original_max_position_embeddings", "max_position_embeddings")


def _sliding_window(text: ConfigWithDefaults, model_type: str) -> int:
    if model_type.startswith("qwen"):
        has_window = bool(text.get("use_sliding_window"))
    else:
        has_window = model_type in ("mistral", "ministral", "mixtral", "phi3", "gemma2", "gemma3_text")
    return text.size("sliding_window", default=0) if has_window else 0


def _is_sliding(text: ConfigWithDefaults, model_type: str, index: int) -> bool:
    if model_type in ("mixtral", "phi3", "qwen3_moe"):
        return True
    layer_types = text.get("layer_types")
    if layer_types:
        return layer_types[index % len(layer_types)] == "sliding_attention"
    if model_type.startswith("gemma"):
        return (index + 1) % text.size("sliding_window_pattern") != 0
    return index >= text.size("max_window_layers", default=0)


def _is_moe(text: ConfigWithDefaults, index: int) -> bool:
    if index < text.size("first_k_dense_replace", default=0):
        return False
    if index in (text.get("mlp_only_layers") or ()):
        return False
    return (index + 1) % text.size("decoder_sparse_step", default=1) == 0


def _biased_layers(text: ConfigWithDefaults, model_type: str) -> frozenset[str]:
    layers = []
    if model_type == "qwen2":
        layers += ["q_proj", "k_proj", "v_proj"]
    elif text.get("attention_bias") and model_type.startswith("deepseek"):
        layers += ["q_a_proj", "kv_a_proj_with_mqa", "o_proj"]
    elif text.get("attention_bias"):
        layers += ["q_proj", "k_proj", "v_proj", "o_proj"]
    if text.get("mlp_bias"):
        layers += ["gate_proj", "up_proj", "down_proj"]
    return frozenset(layers)


class _Tiling(NamedTuple):
    max_tiles: int
    max_tokens: int
    pooling: int = 0


def _vision_spec(config: dict[str, Any], folder: Path) -> VisionSpec:
    is_llava = config["model_type"].startswith("llava")
    if is_llava:
        vision_config: Any = config.get("vision_config") or _LLAVA_VISION_ENCODER
        vision = ConfigWithDefaults.of(vision_config, vision_config.get("model_type", "clip_vision_model"))
    else:
        vision = ConfigWithDefaults.of(config.get("vision_config") or {}, "idefics3_vision")
    image_size = vision.size("image_size")
    patch_size = vision.size("patch_size")
    if is_llava:
        tiling = _llava_tiling(config, image_size, patches_per_side=image_size // patch_size)
    else:
        tiling = _idefics_tiling(config, folder, image_size, patches_per_side=image_size // patch_size)
    return VisionSpec(
        hidden_size=vision.size("hidden_size"),
        intermediate_size=vision.size("intermediate_size"),
        num_layers=vision.size("num_hidden_layers"),
        image_size=image_size,
        patch_size=patch_size,
        max_tiles=tiling.max_tiles,
        max_tokens=tiling.max_tokens,
        pooling=tiling.pooling,
    )


def _llava_tiling(config: dict[str, Any], image_size: int, patches_per_side: int) -> _Tiling:
    max_tiles = 1
    max_tokens = patches_per_side**2
    if config.get("vision_feature_select_strategy") == "full":  # CLIP's class token is kept
        max_tokens += 1
    if config["model_type"] == "llava_next":  # a thumbnail, the tiles, and a token at the end of each row of patches
        pinpoints = config.get("image_grid_pinpoints") or _LLAVA_GRIDS
        grids = [(height // image_size, width // image_size) for height, width in pinpoints]
        max_tiles += max(rows * columns for rows, columns in grids)
        max_tokens += max(rows * patches_per_side * (columns * patches_per_side + 1) for rows, columns in grids)
    return _Tiling(max_tiles, max_tokens)


def _idefics_tiling(config: dict[str, Any], folder: Path, image_size: int, patches_per_side: int) -> _Tiling:
    """An image becomes its tiles and a thumbnail, each between special tokens."""
    processor_config = image_settings(folder) or {}
    longest_edge = ConfigWithDefaults(processor_config.get("size") or {}).size("longest_edge", default=4 * image_size)
    rows = 0
    if longest_edge > image_size and processor_config.get("do_image_splitting", True):
        rows = ceil_div(longest_edge, image_size)
    max_tiles = rows**2 + 1
    pooling = ConfigWithDefaults(config).size("scale_factor", default=2) ** 2
    max_tokens = max_tiles * (patches_per_side**2 // pooling + 2) + rows + 2
    return _Tiling(max_tiles, max_tokens, pooling)


def image_settings(folder: Path) -> dict[str, Any] | None:
    """Returns the image processor's config, from either of the two files that may hold it."""
    preprocessor_file = folder / "preprocessor_config.json"
    if preprocessor_file.is_file():
        return read_json(preprocessor_file)
    processor_file = folder / "processor_config.json"
    if processor_file.is_file():
        return read_json(processor_file).get("image_processor")
    return None
