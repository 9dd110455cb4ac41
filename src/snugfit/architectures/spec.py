"""A model's dimensions, from its config."""

import tomllib
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.architectures.families import MAX_LAYERS, Family, family_of, require_known, text_model_type
from snugfit.checkpoint.jsonfile import read_json
from snugfit.checkpoint.reader import CONFIG, Checkpoint
from snugfit.utils.errors import InputError
from snugfit.utils.units import ceil_div

_DEFAULTS = tomllib.loads(Path(__file__).with_name("defaults.toml").read_text())
_LLAVA_VISION_ENCODER = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "image_size": 336}
_LLAVA_GRIDS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
_MOST = 2**31  # of any one dimension


class ConfigWithDefaults(ChainMap[str, Any]):
    @classmethod
    def of(cls, stated: Mapping[str, Any], model_type: str) -> "ConfigWithDefaults":
        own = _DEFAULTS.get(model_type, {})
        return cls(dict(stated), own, _DEFAULTS.get(own.get("like"), {}), _DEFAULTS["usual"])

    def size(self, *keys: str, otherwise: int | None = None) -> int:
        """The first of these that is set."""
        key = next((key for key in keys if self.get(key)), keys[0])
        if not self.get(key) and otherwise is not None:
            return otherwise
        if type(value := self.get(key)) is not int or not 0 < value < _MOST:
            raise ValueError(f"{key} is {value!r:.40}")
        return value


@dataclass(frozen=True)
class MLASpec:
    """DeepSeek's attention, whose cache holds one compressed vector a token."""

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
    max_tiles: int  # of the largest picture
    max_tokens: int  # that it becomes in the prompt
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
    is_sliding: tuple[bool, ...]  # for each block, whether it sees only the window
    tie_word_embeddings: bool
    num_experts: int
    num_experts_per_token: int
    moe_intermediate_size: int
    shared_intermediate_size: int
    is_moe: tuple[bool, ...]  # for each block, whether it has experts
    biased: frozenset[str]  # layers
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
        return _shape(checkpoint, resolved or checkpoint.config)
    except (ValueError, TypeError, AttributeError, KeyError, ZeroDivisionError) as error:
        raise InputError(f"{checkpoint.folder / CONFIG} does not describe a usable model: {error}.") from None


def _shape(checkpoint: Checkpoint, outer: dict[str, Any]) -> ModelSpec:
    family, model_type = family_of(checkpoint), text_model_type(checkpoint)
    text = ConfigWithDefaults.of((outer.get("text_config") or {}) if family.has_vision_encoder else outer, model_type)
    hidden, heads, layers = (text.size(key) for key in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    kv_heads, latent = text.size("num_key_value_heads", otherwise=heads), None
    head_dim = text.size("head_dim", otherwise=hidden // heads)
    if layers > MAX_LAYERS or heads % kv_heads or not head_dim:
        raise ValueError(f"it has {layers} layers, and {heads} heads of {head_dim} that share {kv_heads}")
    if model_type.startswith("deepseek"):
        rope, queries = text.size("qk_rope_head_dim"), text.size("q_lora_rank", otherwise=0)
        latent = MLASpec(text.size("kv_lora_rank"), rope, queries, text.size("v_head_dim"))
        head_dim, kv_heads = text.size("qk_nope_head_dim") + rope, heads
    has_experts = model_type in ("mixtral", "granitemoe", "qwen3_moe") or bool(latent)
    experts = text.size("n_routed_experts", "num_experts", "num_local_experts", otherwise=0) * has_experts
    expert_inner, window = text.size("moe_intermediate_size", "intermediate_size"), _window(text, model_type)
    rope_parameters = text.get("rope_scaling") or text.get("rope_parameters")
    return ModelSpec(
        model_type=model_type,
        family=family,
        hidden_size=hidden,
        intermediate_size=text.size("intermediate_size"),
        hidden_act=str(text.get("hidden_act", "silu")),
        vocab_size=text.size("vocab_size"),
        max_model_len=extended_context(text.size("max_position_embeddings"), rope_parameters),
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        long_rope_threshold=_long_rope_threshold(text, rope_parameters),
        sliding_window=window,
        is_sliding=tuple(bool(window) and _slides(text, model_type, index) for index in range(layers)),
        tie_word_embeddings=bool(outer.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
        num_experts=experts,
        num_experts_per_token=text.size("num_experts_per_tok", otherwise=1),
        moe_intermediate_size=expert_inner,
        shared_intermediate_size=text.size("n_shared_experts", otherwise=0) * expert_inner,
        is_moe=tuple(bool(experts) and _routes(text, index) for index in range(layers)),
        biased=_biased(text, model_type),
        mla=latent,
        vision=_vision_encoder(outer, checkpoint.folder) if family.takes_images else None,
    )


def extended_context(positions: int, rope: Mapping[str, Any] | None) -> int:
    """Users turn YaRN on by adding it to a config, and leave max_position_embeddings as it was."""
    if not rope or rope.get("rope_type", rope.get("type")) != "yarn" or not rope.get("factor"):
        return positions
    original = rope.get("original_max_position_embeddings") or positions
    extended = min(float(original) * float(rope["factor"]), _MOST)
    return max(positions, int(extended))


def _long_rope_threshold(text: ConfigWithDefaults, rope: Mapping[str, Any] | None) -> int | None:
    if not rope or rope.get("rope_type", rope.get("type")) not in ("longrope", "su"):
        return None
    return ConfigWithDefaults(dict(rope), text).size("original_max_position_embeddings", "max_position_embeddings")


def _window(text: ConfigWithDefaults, model_type: str) -> int:
    if model_type.startswith("qwen"):
        slides = bool(text.get("use_sliding_window"))
    else:
        slides = model_type in ("mistral", "ministral", "mixtral", "phi3", "gemma2", "gemma3_text")
    return text.size("sliding_window", otherwise=0) if slides else 0


def _slides(text: ConfigWithDefaults, model_type: str, index: int) -> bool:
    if model_type in ("mixtral", "phi3", "qwen3_moe"):
        return True
    if kinds := text.get("layer_types"):
        return kinds[index % len(kinds)] == "sliding_attention"
    if model_type.startswith("gemma"):
        return bool((index + 1) % text.size("sliding_window_pattern"))
    return index >= text.size("max_window_layers", otherwise=0)


def _routes(text: ConfigWithDefaults, index: int) -> bool:
    is_dense = index < text.size("first_k_dense_replace", otherwise=0) or index in (text.get("mlp_only_layers") or ())
    return not is_dense and (index + 1) % text.size("decoder_sparse_step", otherwise=1) == 0


def _biased(text: ConfigWithDefaults, model_type: str) -> frozenset[str]:
    qkv = ["q_proj", "k_proj", "v_proj"]
    attention = ["q_a_proj", "kv_a_proj_with_mqa"] if model_type.startswith("deepseek") else qkv
    layers = qkv if model_type == "qwen2" else [*attention, "o_proj"] * bool(text.get("attention_bias"))
    return frozenset(layers + ["gate_proj", "up_proj", "down_proj"] * bool(text.get("mlp_bias")))


def _vision_encoder(outer: dict[str, Any], folder: Path) -> VisionSpec:
    is_llava = outer["model_type"].startswith("llava")
    stated: Any = outer.get("vision_config") or (_LLAVA_VISION_ENCODER | {"patch_size": 14} if is_llava else {})
    own = ConfigWithDefaults.of(
        stated, stated.get("model_type", "clip_vision_model") if is_llava else "idefics3_vision"
    )
    side, patch = own.size("image_size"), own.size("patch_size")
    across, pooling = side // patch, 0
    tiles, tokens = 1, across**2 + (outer.get("vision_feature_select_strategy") == "full")
    if outer["model_type"] == "llava_next":  # a thumbnail, the tiles, and a mark at the end of each row of patches
        grids = [(height // side, width // side) for height, width in outer.get("image_grid_pinpoints") or _LLAVA_GRIDS]
        tiles += max(rows * columns for rows, columns in grids)
        tokens += max(rows * across * (columns * across + 1) for rows, columns in grids)
    elif not is_llava:  # the tiles and a thumbnail, each between marks
        settings = image_settings(folder) or {}
        longest = ConfigWithDefaults(settings.get("size") or {}).size("longest_edge", otherwise=4 * side)
        rows = ceil_div(longest, side) * (longest > side and settings.get("do_image_splitting", True))
        tiles, pooling = rows**2 + 1, ConfigWithDefaults(outer).size("scale_factor", otherwise=2) ** 2
        tokens = tiles * (across**2 // pooling + 2) + rows + 2
    sizes = (own.size(key) for key in ("hidden_size", "intermediate_size", "num_hidden_layers"))
    return VisionSpec(next(sizes), next(sizes), next(sizes), side, patch, tiles, tokens, pooling)


def image_settings(folder: Path) -> dict[str, Any] | None:
    own, shared = folder / "preprocessor_config.json", folder / "processor_config.json"
    return read_json(own) if own.is_file() else read_json(shared).get("image_processor") if shared.is_file() else None
