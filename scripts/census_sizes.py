"""What the census puts in a config to make it tiny, by the name of the entry."""

VOCABULARY = 160
HIDDEN = 64
LAYERS = 4
HEADS = 4
HEAD_DIM = HIDDEN // HEADS
# Shorter than the census's prompts, so that it binds.
WINDOW = 5

_BY_VALUE = [
    (
        VOCABULARY,
        "vocab_size decoder_vocab_size vocab_size_per_layer_input shape_vocab_size "
        "unpadded_vocab_size pronunciation_vocab_size encoder_hash_byte_group_vocab "
        "ngram_vocab_size_base",
    ),
    (
        HIDDEN,
        "hidden_size d_model n_embd emb_dim embed_dim backbone_hidden_size dim_model_base "
        "mamba_d_ssm out_hidden_size hidden_size_global adapter_in_dim adapter_out_dim "
        "adapter_input_size ext_pw_out_channel depthwise_separable_out_channel",
    ),
    (
        LAYERS,
        "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
        "num_decoder_layers num_encoder_layers",
    ),
    (
        HEADS,
        "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
        "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads "
        "swa_num_attention_heads linear_num_heads linear_num_value_heads mamba_n_heads "
        "mamba_num_heads index_n_heads indexer_n_heads",
    ),
    (
        2,
        "num_key_value_heads swa_num_key_value_heads kv_n_heads linear_num_key_heads n_mamba_heads",
    ),
    (
        HEAD_DIM,
        "head_dim swa_head_dim dim_head d_kv kv_channels attention_head_size v_head_dim "
        "qk_nope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim "
        "mamba_head_dim index_head_dim",
    ),
    (HEAD_DIM // 2, "rotary_dim qk_rope_head_dim mamba_d_state state_size ssm_state_size"),
    (
        96,
        "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff dim_ff d_inner "
        "ffn_hidden_size feed_forward_size intermediate_size_mlp dense_intermediate_size "
        "first_dense_intermediate_size mlp_only_intermediate_size mlp_dim",
    ),
    (
        32,
        "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size "
        "shared_expert_intermediate_size shared_experts_intermediate_size q_lora_rank "
        "moe_shared_expert_intermediate_size kv_lora_rank o_lora_rank adapter_rank laurel_rank "
        "hc_lowrank router_hidden_size hidden_size_per_layer_input embedding_size "
        "input_embedding_size output_embedding_size shape_embed_dim pronunciation_embed_dim "
        "block_multiple_of loop_gate_rank output_channels nemo_conv_channels "
        "downsample_hidden_size",
    ),
    (256, "max_position_embeddings n_positions n_ctx max_seq_len context_length"),
    (
        WINDOW,
        "sliding_window sliding_window_size attention_window_size window_size "
        "attention_chunk_size local_attention_window_len keep_window_size",
    ),
    (2 * WINDOW, "local_attention"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts zero_expert_num"),
    (2, "n_group n_groups o_groups index_num_heads indexer_compress_ratio"),
    (2 * HEAD_DIM, "indexer_head_dim"),
    (1, "topk_group first_k_dense_replace num_dense_layers max_window_layers"),
    # Periods, so that a few layers hold every kind.
    (
        2,
        "sliding_window_pattern global_attn_every_n_layers global_attention_every_n_layers "
        "no_rope_layer_interval attn_layer_period layer_group_size n_layers_per_attn_res_block",
    ),
    (1, "attn_layer_offset n_shared_experts indexer_kv_heads"),
    (4, "chunk_size mamba_chunk_size floor_scale log_scaling_n_floor index_topk indexer_budget"),
    (0, "num_kv_shared_layers"),
    # Multipliers and caps that change the result.
    (1.5, "embedding_multiplier scale_emb logits_scaling routed_scaling_factor route_scale"),
    (0.7, "residual_multiplier logit_scale lm_head_multiplier key_multiplier"),
    (0.2, "attention_multiplier"),
    (24, "query_pre_attn_scalar"),
    (
        2.0,
        "attn_logit_softcapping final_logit_softcapping logits_soft_cap output_logit_soft_cap "
        "swiglu_limit clip_qkv",
    ),
    (True, "is_decoder use_cache use_sliding_window"),
]
SIZES = {name: value for value, names in _BY_VALUE for name in names.split()}
# Entries that default to None, and still need a value. For any other, None is a choice.
NEVER_NONE = {
    "num_key_value_heads",
    "num_experts",
    "num_local_experts",
    "n_routed_experts",
    "num_experts_per_tok",
    "top_k_experts",
    "moe_intermediate_size",
    "n_group",
    "topk_group",
    "n_shared_experts",
    "indexer_n_heads",
    "indexer_kv_heads",
    "indexer_head_dim",
    "indexer_budget",
    "indexer_compress_ratio",
}
# A vision or audio tower needs no more than this.
TOWER_SIZES = {
    "num_hidden_layers": 1,
    "depth": 1,
    "num_blocks": 1,
    "image_size": 16,
    "patch_size": 4,
}

# What the rules above get wrong. A dict for a sub-config is merged into its own tiny entries.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"num_hidden_layers": LAYERS},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [4, 2, 2],
            }
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 2.0}},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots3_note_text": {"per_layer_config": {}, "sliding_window": WINDOW, "head_dim": 24},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "enable_moe_block": True, "global_head_dim": 32},
    "gemma4_unified_text": {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], LAYERS // 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": HEAD_DIM},
    "hunyuan_v1_moe": {"head_dim": HEAD_DIM},
    # With a choice of experts, its loop turns any rounding into other logits, in stock too.
    "inkling2_loop_text": {
        "num_experts_per_tok": 8,
        "loop_num_passes": 2,
        "num_hidden_layers": 6,
        "loop_layer_index_start": 2,
        "loop_layer_index_end": 4,
    },
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": HEAD_DIM // 2, "num_layers": LAYERS // 2},
    "mamba2": {"head_dim": 2 * HEAD_DIM},
    "ministral": {"head_dim": HEAD_DIM},
    "reformer": {
        "attn_layers": ["local", "lsh"],
        "axial_pos_embds_dim": [HIDDEN // 2] * 2,
        "axial_pos_shape": [16, 16],
    },
    "xlstm": {"hidden_size": 2 * HIDDEN},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
