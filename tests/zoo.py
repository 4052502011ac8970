"""A tiny random model of every decoder-only text type in the installed transformers."""

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.models.auto import modeling_auto

DEPTH = 4
# Listed as causal language models, but they are halves of other models.
_NOT_ALONE = {"bert-generation", "trocr", "gemma4_assistant"}
_TEXT_PARTS = {"attn_config", "ffn_config"}


def _each(names, value):
    return dict.fromkeys(names.split(), value)


# Each is set where a type's config has it. No two widths that could be confused are equal, and
# windows are shorter than the prompt.
_SMALL = {
    **_each("num_hidden_layers n_layer n_layers num_layers num_blocks", DEPTH),
    **_each("hidden_size n_embd d_model embedding_dim word_embed_proj_dim lru_width", 32),
    **_each("intermediate_size ffn_dim ffn_hidden_size dff dim_ff d_inner", 48),
    **_each("dense_intermediate_size first_dense_intermediate_size intermediate_size_mlp", 56),
    **_each("mlp_only_intermediate_size prefix_dense_intermediate_size", 56),
    **_each("moe_intermediate_size expert_ffn_hidden_size", 24),
    **_each("shared_expert_intermediate_size shared_experts_intermediate_size", 40),
    **_each("shared_intermediate_size moe_shared_expert_intermediate_size", 40),
    **_each("num_experts num_local_experts n_routed_experts moe_num_experts", 4),
    **_each("num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts", 2),
    **_each("n_group topk_group num_expert_group n_groups first_k_dense_replace", 1),
    **_each("num_dense_layers", 1),
    **_each("num_attention_heads n_head n_heads num_heads attention_heads", 4),
    **_each("swa_num_attention_heads linear_num_heads linear_num_value_heads", 4),
    **_each("num_key_value_heads num_kv_heads swa_num_key_value_heads linear_num_key_heads", 2),
    **_each("head_dim d_head dim_head kv_channels swa_head_dim global_head_dim", 8),
    **_each("linear_head_dim linear_key_head_dim linear_value_head_dim", 8),
    **_each("qk_nope_head_dim qk_rope_head_dim v_head_dim query_pre_attn_scalar", 8),
    **_each("rotary_dim", 4),
    **_each("kv_lora_rank q_lora_rank o_lora_rank index_head_dim indexer_head_dim", 16),
    **_each("index_n_heads index_num_heads indexer_n_heads o_groups", 2),
    **_each("adapter_rank laurel_rank gated_norm_rank hc_lowrank loop_gate_rank", 6),
    **_each("hidden_size_per_layer_input router_hidden_size", 12),
    **_each("mamba_d_state state_size ssm_state_size mamba_dt_rank time_step_rank", 4),
    **_each("mamba_n_heads mamba_num_heads", 4),
    **_each("mamba_d_head mamba_head_dim mamba_headdim", 16),
    **_each("mamba_chunk_size chunk_size", 32),
    **_each("sliding_window sliding_window_size window_size attention_window_size", 12),
    **_each("attention_chunk_size local_attention", 24),
    **_each("vocab_size vocab_size_per_layer_input unpadded_vocab_size", 448),
    **_each("max_position_embeddings n_positions n_ctx max_seq_len", 256),
    **_each("initializer_range init_std", 0.2),
    **{"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1},
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_BLT_PART = {"hidden_size": 32, "hidden_size_global": 32, "intermediate_size": 48}
_BLT_PART |= {"num_attention_heads": 4, "num_hidden_layers": 1}
# What else a type needs to be valid, or to have the structure of its published models.
_OWN = {
    "blt": {"encoder_hash_byte_group_vocab": 16, "patch_in_forward": False}
    | dict.fromkeys(["encoder_config", "decoder_config", "global_config"], _BLT_PART),
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 1, 1]}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 24},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "kv_source_layers": [0, 1, 2, 1]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "nemotron_h": {"layers_block_type": ["mamba", "moe", "attention", "mlp"]},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_budget": 2048, "indexer_compress_ratio": 4},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "n_mamba_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def types():
    """Every causal LM type but encoders, encoder-decoders and models of images or sound."""
    found = []
    for kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or kind in _NOT_ALONE:
            continue
        # BLT's parts are all text: it reads bytes.
        text_only = kind == "blt" or set(CONFIG_MAPPING[kind].sub_configs) <= _TEXT_PARTS
        if text_only and not AutoConfig.for_model(kind).is_encoder_decoder:
            found.append(kind)
    return found


def config(kind, **changes):
    default = AutoConfig.for_model(kind)
    values = default.to_dict()
    small = {name: _SMALL[name] for name in values if name in _SMALL}
    if "kv_lora_rank" in small:  # latent attention has a key for each head
        small["num_key_value_heads"] = 4
    if values.get("sliding_window", 0) is None:
        del small["sliding_window"]
    for name, value in values.items():
        if name.endswith("_types") and isinstance(value, list) and len(value) > DEPTH:
            small[name] = (list(dict.fromkeys(value)) * DEPTH)[:DEPTH]
    return AutoConfig.for_model(kind, **small | _OWN.get(kind, {}) | changes)


def network(kind, seed=0, **changes):
    """Weights that start as all zeros or all ones get noise, so that every part matters."""
    torch.manual_seed(seed)
    built = AutoModelForCausalLM.from_config(config(kind, **changes), attn_implementation="eager")
    for weight in built.parameters():
        if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
            weight.data += 0.2 * torch.randn_like(weight)
    return built.eval()
