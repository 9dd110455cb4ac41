"""A model's config as llama.cpp's keys. Sizes are taken from the tensors, since configs name them in many ways."""

from typing import Any

from gguf import ExpertGatingFuncType, GGUFValue, GGUFValueType, GGUFWriter, Keys

from snugfit.conversion.gguf.assumptions import check_assumptions
from snugfit.conversion.gguf.language_model import LanguageModel
from snugfit.conversion.gguf.rope import Rope
from snugfit.model.generation_config import generation_config

Values = dict[str, Any]  # by key, with {arch} in it. A key whose value is None is left out.

_RECURRENT_LAYERS = "{arch}.attention.recurrent_layers"
_WITH_SLIDING_WINDOWS = ("gemma2", "gemma3", "gemma4", "gpt-oss")
# Floats that are written as the config has them.
_FACTORS = {
    "rms_norm_eps": Keys.Attention.LAYERNORM_RMS_EPS,
    "norm_eps": Keys.Attention.LAYERNORM_RMS_EPS,
    "attn_logit_softcapping": Keys.LLM.ATTN_LOGIT_SOFTCAPPING,
    "final_logit_softcapping": Keys.LLM.FINAL_LOGIT_SOFTCAPPING,
    "attention_multiplier": Keys.Attention.SCALE,
    "embedding_multiplier": Keys.LLM.EMBEDDING_SCALE,
    "residual_multiplier": Keys.LLM.RESIDUAL_SCALE,
    "logits_scaling": Keys.LLM.LOGIT_SCALE,
    "routed_scaling_factor": Keys.LLM.EXPERT_WEIGHTS_SCALE,
}
_SAMPLING = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


class Metadata:
    """`shapes` has the file's tensors by their names there. What llama.cpp would compute otherwise is refused."""

    def __init__(self, model: LanguageModel, shapes: dict[str, tuple[int, ...]]) -> None:
        check_assumptions(model, shapes.keys())
        self.config = model.config
        self.architecture = model.architecture
        self.shapes = shapes
        self.num_blocks = len(model.source.blocks)
        self.layer_types: list[str] = self.config.get("layer_types") or []
        rope = Rope(model, self._head_dim())
        self.tensors = rope.tensors
        self.notes = rope.notes
        self.values = self._sizes() | rope.values | self._sliding_window() | self._experts()
        self.values |= self._latent_attention() | self._recurrent_layers() | self._per_layer_settings()
        self.values |= _sampling(generation_config(model.source))
        if self.architecture.startswith("qwen3vl"):
            vision_config = model.source.model.config.vision_config
            self.values[Keys.LLM.NUM_DEEPSTACK_LAYERS] = len(vision_config.deepstack_visual_indexes)
        for name, key in _FACTORS.items():
            if self.config.get(name) is not None:
                self.values[key] = float(self.config[name])

    def add_to(self, writer: GGUFWriter) -> None:
        for key, value in self.values.items():
            if value is None:
                continue
            if not isinstance(value, GGUFValue):
                is_count = type(value) is int
                value = GGUFValue(value, GGUFValueType.UINT32 if is_count else GGUFValueType.get_type(value))
            writer.add_key_value(key.format(arch=self.architecture), value.value, value.type)

    def _sizes(self) -> Values:
        config = self.config
        num_kv_heads = config.get("num_key_value_heads") or config["num_attention_heads"]
        kv_heads = [num_kv_heads] * self.num_blocks
        if self.architecture in ("granitehybrid", "lfm2", "lfm2moe"):  # a block with none is taken to be recurrent
            kv_heads = [num_kv_heads if shape else 0 for shape in self._in_each_block("attn_q")]
        intermediate_sizes: list[int | None] = [shape[-1] for shape in self._in_each_block("ffn_down") if shape]
        if len(intermediate_sizes) < self.num_blocks:
            intermediate_sizes = intermediate_sizes[:1] or [config.get("intermediate_size")]
        return {
            Keys.LLM.VOCAB_SIZE: config["vocab_size"],
            Keys.LLM.BLOCK_COUNT: self.num_blocks,
            Keys.LLM.CONTEXT_LENGTH: config["max_position_embeddings"],
            Keys.LLM.EMBEDDING_LENGTH: config["hidden_size"],
            Keys.LLM.FEED_FORWARD_LENGTH: _one_or_each(intermediate_sizes),
            Keys.Attention.HEAD_COUNT: config["num_attention_heads"],
            Keys.Attention.HEAD_COUNT_KV: _one_or_each(kv_heads),
            Keys.Attention.KEY_LENGTH: self._head_dim(),
            Keys.Attention.VALUE_LENGTH: self._head_dim(),
        }

    def _head_dim(self, layer_type: str = "full_attention") -> int:
        config = self.config
        if self.architecture == "gemma4" and layer_type in self.layer_types:
            return self.shapes[f"blk.{self.layer_types.index(layer_type)}.attn_q_norm.weight"][0]
        stated = config.get("qk_rope_head_dim") or config.get("head_dim")
        return stated or config["hidden_size"] // config["num_attention_heads"]

    def _sliding_window(self) -> Values:
        window = self.config.get("sliding_window")
        slides = [kind == "sliding_attention" for kind in self.layer_types]
        values = {Keys.Attention.SLIDING_WINDOW: window, Keys.Attention.SLIDING_WINDOW_PATTERN: slides or None}
        if self.architecture in _WITH_SLIDING_WINDOWS:
            return values
        if not window or window >= self.config["max_position_embeddings"] or (slides and not any(slides)):
            return {}
        self.notes.append(f"llama.cpp's {self.architecture} has no sliding window, so the context is cut to {window}.")
        return values | {Keys.LLM.CONTEXT_LENGTH: window}

    def _experts(self) -> Values:
        config = self.config
        stacks = self._in_each_block("ffn_down_exps")
        stack = next(filter(None, stacks), None)
        if stack is None:
            return {}
        shared = next(filter(None, self._in_each_block("ffn_down_shexp")), None)
        values: Values = {
            Keys.LLM.EXPERT_COUNT: stack[0],
            Keys.LLM.EXPERT_USED_COUNT: config.get("num_experts_per_tok") or config["top_k_experts"],
            Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: stack[-1],
            Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: shared[-1] if shared else None,
            Keys.LLM.EXPERT_SHARED_COUNT: config.get("n_shared_experts"),
            Keys.LLM.EXPERT_WEIGHTS_NORM: config.get("norm_topk_prob"),
        }
        if config.get("topk_method") != "greedy":
            values[Keys.LLM.EXPERT_GROUP_COUNT] = config.get("n_group")
            values[Keys.LLM.EXPERT_GROUP_USED_COUNT] = config.get("topk_group")
        if self.architecture in ("deepseek2", "glm4moe", "lfm2moe"):
            values[Keys.LLM.LEADING_DENSE_BLOCK_COUNT] = stacks.index(stack)
            is_softmax = config["model_type"] == "deepseek_v2"
            gating = ExpertGatingFuncType.SOFTMAX if is_softmax else ExpertGatingFuncType.SIGMOID
            values[Keys.LLM.EXPERT_GATING_FUNC] = int(gating)
        return values

    def _latent_attention(self) -> Values:
        """llama.cpp caches MLA's latent as the key and the value of a single head."""
        config = self.config
        if "kv_lora_rank" not in config:
            return {}
        return {
            Keys.Attention.HEAD_COUNT_KV: 1,
            Keys.Attention.Q_LORA_RANK: config["q_lora_rank"] or 0,
            Keys.Attention.KV_LORA_RANK: config["kv_lora_rank"],
            Keys.Attention.KEY_LENGTH: config["kv_lora_rank"] + config["qk_rope_head_dim"],
            Keys.Attention.VALUE_LENGTH: config["kv_lora_rank"],
            Keys.Attention.KEY_LENGTH_MLA: config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
            Keys.Attention.VALUE_LENGTH_MLA: config["v_head_dim"],
        }

    def _recurrent_layers(self) -> Values:
        config = self.config
        if "conv_L_cache" in config:
            return {Keys.ShortConv.L_CACHE: config["conv_L_cache"]}
        if self.architecture == "granitehybrid":
            return {
                Keys.SSM.CONV_KERNEL: config["mamba_d_conv"],
                Keys.SSM.STATE_SIZE: config["mamba_d_state"],
                Keys.SSM.GROUP_COUNT: config["mamba_n_groups"],
                Keys.SSM.TIME_STEP_RANK: config["mamba_n_heads"],
                Keys.SSM.INNER_SIZE: config["mamba_n_heads"] * config["mamba_d_head"],
            }
        if "linear_conv_kernel_dim" not in config:
            return {}
        is_recurrent = [kind == "linear_attention" for kind in self.layer_types]
        return {
            Keys.SSM.CONV_KERNEL: config["linear_conv_kernel_dim"],
            Keys.SSM.STATE_SIZE: config["linear_key_head_dim"],
            Keys.SSM.GROUP_COUNT: config["linear_num_key_heads"],
            Keys.SSM.TIME_STEP_RANK: config["linear_num_value_heads"],
            Keys.SSM.INNER_SIZE: config["linear_num_value_heads"] * config["linear_value_head_dim"],
            Keys.LLM.FULL_ATTENTION_INTERVAL: [*is_recurrent, False].index(False) + 1,
            _RECURRENT_LAYERS: is_recurrent,
        }

    def _per_layer_settings(self) -> Values:
        """Gemma 4's two kinds of attention have different heads, and its last blocks may share an earlier cache."""
        if self.architecture != "gemma4":
            return {}
        kv_heads = {}
        for kind, shape in zip(self.layer_types, self._in_each_block("attn_k"), strict=True):
            if shape:
                kv_heads[kind] = shape[0] // self._head_dim(kind)
        sliding_head_dim = self._head_dim("sliding_attention")
        return {
            Keys.Attention.HEAD_COUNT_KV: _one_or_each([kv_heads[kind] for kind in self.layer_types]),
            Keys.Attention.KEY_LENGTH_SWA: sliding_head_dim,
            Keys.Attention.VALUE_LENGTH_SWA: sliding_head_dim,
            Keys.Rope.DIMENSION_COUNT_SWA: sliding_head_dim,
            Keys.Attention.SHARED_KV_LAYERS: self.config["num_kv_shared_layers"],
            Keys.LLM.EMBD_LENGTH_PER_LAYER_INP: self.config["hidden_size_per_layer_input"] or 0,
        }

    def _in_each_block(self, layer: str) -> list[tuple[int, ...] | None]:
        return [self.shapes.get(f"blk.{index}.{layer}.weight") for index in range(self.num_blocks)]


def _sampling(generation: dict[str, Any]) -> Values:
    """The defaults of generation_config.json, which llama.cpp's programs take too."""
    values: Values = {}
    for name, key in _SAMPLING.items():
        if isinstance(generation.get(name), int | float):
            values[key] = float(generation[name])
    if isinstance(generation.get("top_k"), int):
        values["general.sampling.top_k"] = GGUFValue(generation["top_k"], GGUFValueType.INT32)
    return values


def _one_or_each(values: list[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else values
