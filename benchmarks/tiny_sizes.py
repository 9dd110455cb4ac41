"""The values that make a config of transformers tiny. tiny_configs.py applies them."""

VOCABULARY = 320
PAD = 0
BOS = 1
EOS = 2
FIRST_BYTE = 3
FIRST_SPARE = FIRST_BYTE + 256  # image tokens and the like follow the bytes
HIDDEN = 128
WINDOW = 16
SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"
INDEXED = "indexed_attention"


def _by_key(*rows):
    return {key: value for value, keys in rows for key in keys.split()}


# These replace a number in any config that has the key. None and 0 mean that a feature is off, and stay.
SIZES = _by_key(
    (VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    (512, "max_position_embeddings n_positions n_ctx max_seq_len context_length max_target_positions"),
    (HIDDEN, "hidden_size d_model n_embd embed_dim emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width"),
    (HIDDEN, "out_hidden_size text_hidden_size encoder_hidden_size vision_hidden_size projection_dim output_dim"),
    (HIDDEN, "projector_hidden_size projection_hidden_size projection_hidden_dim projector_input_dim ple_embed_dim"),
    (HIDDEN, "projector_output_dim vision_output_dim image_token_embed_dim backbone_hidden_size pooler_output_size"),
    (HIDDEN, "adapter_in_dim adapter_input_size adapter_out_dim decoder_hidden_size hidden_size_global"),
    (HIDDEN, "input_embedding_size output_embedding_size image_text_hidden_size"),
    (192, "intermediate_size ffn_dim ffn_hidden_size d_ff dff d_inner dim_ff mlp_dim feed_forward_size"),
    (192, "decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp dense_intermediate_size decoder_intermediate_size"),
    (192, "first_dense_intermediate_size mlp_only_intermediate_size alignment_intermediate_size"),
    (192, "projection_intermediate_size merged_hidden_size"),
    (96, "moe_intermediate_size expert_ffn_hidden_size moe_hidden_size"),
    (64, "shared_expert_intermediate_size shared_intermediate_size shared_experts_intermediate_size share_expert_dim"),
    (64, "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank"),
    (32, "hidden_size_per_layer_input hc_lowrank laurel_rank adapter_rank loop_gate_rank router_hidden_size"),
    # Attention
    (4, "num_attention_heads num_heads n_head n_heads attention_heads decoder_attention_heads encoder_attention_heads"),
    (4, "num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads num_sliding_attention_heads"),
    (2, "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads num_query_groups o_groups"),
    (32, "head_dim d_head d_kv dim_head kv_channels attention_head_size swa_head_dim v_head_dim qk_nope_head_dim"),
    (16, "qk_rope_head_dim rotary_dim"),
    (48, "query_pre_attn_scalar"),
    (WINDOW, "sliding_window sliding_window_size attention_chunk_size attention_window_size keep_window_size"),
    (WINDOW, "local_attention_window_len rel_extent floor_scale log_scaling_n_floor"),
    (32, "local_attention original_max_position_embeddings"),
    (2, "sliding_window_pattern global_attn_every_n_layers global_attention_every_n_layers"),
    # Indexers. With few heads, many scores are exactly 0 and tie.
    (32, "index_head_dim indexer_head_dim index_topk indexer_budget"),
    (16, "index_n_heads indexer_n_heads"),
    (4, "index_block_size index_topk_blocks index_kpool index_compression"),
    # Experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts zero_expert_num"),
    (1, "first_k_dense_replace num_dense_layers topk_group"),
    # Recurrent layers
    (WINDOW, "chunk_size mamba_chunk_size block_size"),
    (16, "mamba_d_state ssm_state_size state_size"),
    (8, "mamba_n_heads mamba_num_heads time_step_rank mamba_dt_rank"),
    (32, "mamba_d_head mamba_head_dim mamba_headdim linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (256, "mamba_d_ssm"),
    (4, "linear_num_heads linear_num_value_heads"),
    (2, "linear_num_key_heads n_groups hc_count hc_mult"),
    # Tables of n-grams
    (97, "ngram_vocab_size_base encoder_hash_byte_group_vocab"),
    (2, "heads_per_ngram split_ngram_parts"),
    # Image and audio encoders
    (1, "depth num_blocks conf_num_hidden_layers num_global_layers resampler_depth decoder_num_layers num_res_blocks"),
    (32, "base_channels latent_channels codebook_dim output_channels downsample_hidden_size position_embedding_size"),
    (32, "codebook_size num_embeddings pronunciation_embed_dim shape_embed_dim shape_vocab_size"),
    (4, "num_filters"),
    (32, "post_conv_mid_channels post_conv_out_channels"),
    # Limits that tiny activations would never reach, and factors whose default is neutral or extreme
    (2.0, "attn_logit_softcapping swiglu_limit embedding_multiplier"),
    (8.0, "final_logit_softcapping"),
    (0.75, "logit_scale residual_multiplier"),
    (0.25, "attention_multiplier"),
    (1.25, "logits_scaling"),
)

LAYER_COUNTS = (
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "layers",
    "decoder_layers",
    "encoder_layers",
    "num_decoder_layers",
    "num_encoder_layers",
)

# Lists that hold the indices of some layers.
LAYER_INDICES = (
    "cross_attention_layers",
    "full_attn_idxs",
    "hybrid_layer_ids",
    "index_layers",
    "mlp_only_layers",
    "moe_layers",
    "rope_scaling_layers",
)

# What a config computes from other values.
DERIVED = ("qk_head_dim", "per_layer_config", "attention_head_dim", "attention_hidden_size")
