"""What the tables of tiny_sizes.py cannot know: values that a default config lacks, and features that it leaves off.

The key is the `model_type` of a config, at any depth. A dict under the name of a sub-config applies to that,
and replaces it if the dict names a `model_type`.
"""

from tiny_sizes import EOS, FIRST_SPARE, FULL, HIDDEN, INDEXED, LINEAR, SLIDING, WINDOW

_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "global_head_dim": 64,
    "num_kv_shared_layers": 2,
}
_GEMMA4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
_INDEXER = {
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 32,
    "indexer_kv_heads": 1,
    "indexer_n_heads": 16,
}

_ASSISTANT_TEXT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_HEAD_DIM = {"head_dim": 32}
_WINDOWS = {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "sliding_window": WINDOW}
_NGRAMS = {"ple_layer_ids": [1], "eos_token_id": EOS}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_IMAGE_VOCABULARY = {"vocabulary_map": {"<image>": FIRST_SPARE}}
_VISION_START = {"vision_start_token_id": FIRST_SPARE + 32}
_TWO_FEATURE_LAYERS = {"adapter_config": {"vision_feature_layer": [1, 0]}}
# The default image encoder needs timm. Only text is compared, so another will do.
_SIGLIP = {"model_type": "siglip_vision_model"}

# Arguments without which a default config cannot be made.
REQUIRED = {"gemma4_assistant": {"text_config": _ASSISTANT_TEXT}}

# The mapping names only the decoder of these, which does not take their config.
CLASSES = {
    "musicgen": "MusicgenForConditionalGeneration",
    "musicgen_melody": "MusicgenMelodyForConditionalGeneration",
}

OVERRIDES = {
    "apertus1p5": {
        "image_token_offset": FIRST_SPARE + 16,
        "audio_token_offset": FIRST_SPARE + 32,
        "vision_config": {"codebook_size": 16},
        "audio_config": {"codebook_size": 16, "codebook_dim": HIDDEN},
    },
    "bailing_hybrid": {"n_group": 2, "num_experts": 6, "num_local_experts": 6, "num_experts_per_tok": 2},
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},  # its sparse attention is not causal
    "chameleon": _IMAGE_VOCABULARY,
    "cohere_compass_text": {
        **_WINDOWS,
        "rope_parameters": {SLIDING: {**_ROPE, "mrope_section": [6, 5, 5]}, FULL: None},
    },
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 2.0}, "ffn_config": {"moe_top_k": 2}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "deepseek_v4": {
        "head_dim": 64,
        "index_topk": 8,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": WINDOW},
    },
    "diffusion_gemma_text": {"global_head_dim": 64, **_GEMMA4_EXPERTS},
    "doge": {"keep_window_size": 512},  # equal tokens tie for a place in a shorter one
    "dory": {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, SLIDING, FULL, FULL],
        "n_input_layers": 1,
        "n_recurrent_layers": 2,
        "n_output_layers": 1,
        "initializer_range": 1.0,  # its learned scales are stored as multiples of this
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "dots3_note_text": {
        "head_dim": 48,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 64,
        "swa_kv_lora_rank": 96,
        "swa_head_dim": 64,
        "swa_qk_nope_head_dim": 48,
        "swa_v_head_dim": 32,
    },
    "emu3": _IMAGE_VOCABULARY,
    "fast_vlm": {"vision_config": _SIGLIP},
    "florence_vision": {"embed_dim": [32] * 4, "depths": [1] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "intermediate_size": 192,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    },
    "gemma4_assistant": {"text_config": {"enable_moe_block": False, "num_kv_shared_layers": 4}},
    "gemma4_text": {**_GEMMA4, **_GEMMA4_EXPERTS, "enable_moe_block": True},
    "gemma4_unified_assistant": {"text_config": {"num_kv_shared_layers": 4}},
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": WINDOW},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8", "spatial_target_layers": [1]},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL]},
    "hrm_text": {"num_layers_per_stack": None, "L_cycles": 1, "L_bp_cycles": [1], "embedding_scale": 1.5},
    "hunyuan_v1_dense": _HEAD_DIM,
    "hunyuan_v1_moe": _HEAD_DIM,
    "hunyuan_vl_text": {**_HEAD_DIM, "rope_parameters": {**_ROPE, "mrope_section": [4, 4, 4, 4]}},
    "inkling2_loop_text": {
        "num_hidden_layers": 4,
        "layer_types": ["hybrid_sliding", "hybrid_sliding", "hybrid", "hybrid"],
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "loop_num_passes": 2,
    },
    "inkling2_text": {"n_layers_per_attn_res_block": 2},
    "inkling_vision": {"patch_size": 4, "num_hidden_layers": 2, "n_layers": 2},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "kolibri1_1": {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, INDEXED, INDEXED, INDEXED],
        "index_layers": [1, 3],
        "kv_source_layers": [0, 1, 1, 3],
        "mlp_only_layers": [0],
        "index_num_heads": 2,
        "index_num_local_tokens": 8,
        "index_num_sink_tokens": 2,
        "index_pool_size": 48,
    },
    "laguna": {
        **_WINDOWS,
        "mlp_layer_types": ["dense", "sparse"],
        "num_attention_heads_per_layer": [6, 4],
    },
    "lfm2": {"layer_types": ["conv", FULL], "full_attn_idxs": [1], "block_multiple_of": 32},
    "lfm2_moe": {"layer_types": ["conv", FULL, "conv"], "num_hidden_layers": 3},
    "mamba2": {"num_heads": 8},
    "mellum": _WINDOWS,
    "minimax_m3_vl_text": {"layer_types": [FULL, INDEXED], "mlp_layer_types": ["dense", "sparse"], "index_n_heads": 2},
    "ministral": {**_HEAD_DIM, **_WINDOWS},
    "mistral_large4_text": {
        "num_hidden_layers": 4,
        "layer_types": None,
        "mlp_layer_types": None,
        "no_rope_layers": None,
        "indexer_types": ["full", "full", "shared", "full"],
        "kv_source_layers": [0, 1, 1, 3],
    },
    "molmo2": _TWO_FEATURE_LAYERS,
    "molmo3": _TWO_FEATURE_LAYERS,
    "muse_spark_audio": {"num_hidden_layers": 2, "patch_sizes": [4, 4], "hidden_sizes": [32, 32], "depths": [1, 1]},
    "nemotron": {"num_key_value_heads": 2},
    "perception_lm": {"vision_config": {**_SIGLIP, "model_args": {"embed_dim": HIDDEN}}},
    "phi4_multimodal": {"original_max_position_embeddings": 512},  # `generate` drops its cache there
    "qwen2": {**_WINDOWS, "use_sliding_window": True},
    "qwen2_5_omni_thinker": _VISION_START,
    "qwen3_omni_moe_thinker": _VISION_START,
    "qwen4_exp_text": _INDEXER | _NGRAMS,
    "qwen4_moe_text": _NGRAMS,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [64, 64], "attn_layers": ["local"] * 2, "local_attn_chunk_length": WINDOW},
    "shieldgemma2": {"tie_word_embeddings": False, "text_config": {"tie_word_embeddings": False}},
    "starcoder2": {"sliding_window": WINDOW},
    "step3p5": {**_WINDOWS, "mlp_layer_types": ["dense", "sparse"], "rope_parameters": None},
    "unlimited_ocr_text": {"num_key_value_heads": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": [LINEAR, "hybrid"] * 2, "num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1, "layer_types": ["hybrid_sliding", "hybrid"], "sliding_window": WINDOW},
}
