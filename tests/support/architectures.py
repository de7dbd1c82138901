"""Options for a tiny random model of each architecture, with all that sets it apart turned on."""

from hybrids import EXPERTS, SIZES

WINDOW = {"sliding_window": 5}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 10.0}  # which must not reach the update
GRANITE = {"logits_scaling": 4.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0, "residual_multiplier": 0.5}
GEMMA4 = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 3.0,
    "initializer_range": 0.05,  # its scores are not scaled down, so larger weights amplify rounding
}
GEMMA4_INPUTS = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 4}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
GLM_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}

PACKED = {
    "llama": {},
    "smollm3": ALTERNATING | {"use_sliding_window": True},
    "phi3": WINDOW,
    "olmo2": {},
    "olmo3": ALTERNATING,
    "cohere2": ALTERNATING | {"logit_scale": 0.5},
    "gpt_oss": ALTERNATING | LOCAL_EXPERTS | ROUTER_LOSS,
    "glm4": {},
    "glm4_moe": GLM_EXPERTS,
    "mistral": WINDOW,
    "ministral": ALTERNATING,
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}, "max_position_embeddings": 32},
    "mixtral": WINDOW | LOCAL_EXPERTS | ROUTER_LOSS,
    "qwen2": ALTERNATING | {"use_sliding_window": True},
    "qwen3": ALTERNATING | {"use_sliding_window": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8} | ROUTER_LOSS,
    "qwen3_5_text": SIZES,
    "qwen3_5_moe_text": SIZES | EXPERTS,
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8},
    "gemma3_text": ALTERNATING | {"query_pre_attn_scalar": 8},
    "gemma4_text": GEMMA4 | GEMMA4_INPUTS | GEMMA4_EXPERTS,
    "gemma4_unified_text": GEMMA4,
    "granite": GRANITE,
    "granitemoe": GRANITE | LOCAL_EXPERTS,
    "granitemoehybrid": GRANITE
    | MAMBA
    | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"},
}

UNPACKED = {  # their layers do more than the tree mask knows of
    "lfm2": {"full_attn_idxs": [1]},  # a convolution, then attention
    "granitemoehybrid": GRANITE | MAMBA | LOCAL_EXPERTS | {"layer_types": ["mamba", "attention"]},
    "llama4_text": LOCAL_EXPERTS | {"intermediate_size_mlp": 32, "attention_chunk_size": 8},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "mlp"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 4,
        "n_groups": 1,
        "chunk_size": 8,
    },
}
