"""transformers' class for each type of model that a GGUF can hold. Engines choose their code by that name."""

_CAUSAL = {
    "deepseek_v2": "DeepseekV2",
    "deepseek_v3": "DeepseekV3",
    "gemma": "Gemma",
    "gemma2": "Gemma2",
    "gemma3_text": "Gemma3",
    "gemma4_text": "Gemma4",
    "glm4": "Glm4",
    "glm4_moe": "Glm4Moe",
    "gpt_oss": "GptOss",
    "granite": "Granite",
    "granitemoe": "GraniteMoe",
    "granitemoehybrid": "GraniteMoeHybrid",
    "granitemoeshared": "GraniteMoeShared",
    "lfm2": "Lfm2",
    "lfm2_moe": "Lfm2Moe",
    "llama": "Llama",
    "ministral3": "Ministral3",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "phi3": "Phi3",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_5_moe_text": "Qwen3_5Moe",
    "qwen3_5_text": "Qwen3_5",
    "qwen3_moe": "Qwen3Moe",
    "qwen3_next": "Qwen3Next",
    "smollm3": "SmolLM3",
}
_IMAGE_TEXT = {
    "gemma3": "Gemma3",
    "gemma4": "Gemma4",
    "idefics3": "Idefics3",
    "llava": "Llava",
    "mistral3": "Mistral3",
    "qwen2_5_vl": "Qwen2_5_VL",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5Moe",
    "qwen3_vl": "Qwen3VL",
    "qwen3_vl_moe": "Qwen3VLMoe",
}


def class_name(model_type: str) -> str:
    if model_type in _CAUSAL:
        return f"{_CAUSAL[model_type]}ForCausalLM"
    return f"{_IMAGE_TEXT[model_type]}ForConditionalGeneration"
