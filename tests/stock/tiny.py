"""Builds any of transformers' language models tiny, from its default config."""

import copy
import inspect
from dataclasses import fields
from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedConfig

DEPTH = 4
SMALL = {
    97: "vocab_size vocab_size_per_layer_input unpadded_vocab_size encoder_hash_byte_group_vocab num_embeddings",
    32: "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim lru_width emb_dim mamba_d_ssm "
    "out_hidden_size text_hidden_size projection_dim output_dim hidden_size_global base_channels latent_channels",
    24: "intermediate_size ffn_dim d_ff n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size dff intermediate_size_mlp expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size dense_intermediate_size block_ff_dim prefix_dense_intermediate_size "
    "projector_hidden_size mlp_dim",
    DEPTH: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head "
    "n_heads decoder_attention_heads encoder_attention_heads attention_heads num_heads linear_num_value_heads "
    "rotary_dim zero_expert_num altup_num_inputs linear_num_heads depth",
    2: "num_key_value_heads moe_k moe_topk linear_num_key_heads num_global_key_value_heads",
    8: "kv_channels kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size mamba_n_heads mamba_num_heads "
    "mamba_d_head mamba_head_dim mamba_chunk_size chunk_size hidden_size_per_layer_input laurel_rank mamba_dt_rank "
    "linear_head_dim",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups num_dense_layers",
    11: "sliding_window attention_window_size",
    128: "max_position_embeddings n_positions original_max_position_embeddings max_target_positions",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
# These are set even where the default is None.
REQUIRED = {"head_dim": 8, "num_experts_per_tok": 2, "n_shared_experts": 1, "is_decoder": True}
REQUIRED |= dict.fromkeys(["num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts"], DEPTH)
MIXED = ["linear_attention", "full_attention"] * 2
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64, "partial_rotary_factor": 0.5}
SPECIAL = {
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "chameleon": {"vocabulary_map": {"<image>": 96}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 11},
    "granitemoehybrid": {"layer_types": MIXED, "position_embedding_type": "rope"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mistral4": {"head_dim": 16, "rope_parameters": {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1, **YARN}},
    "mllama_text_model": {"cross_attention_layers": [2]},
    "moshi": {"sliding_window": 128},  # as long as any input, as in its checkpoints
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 95},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 95},
    "step3p5": {"sliding_window": 11},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_head_dim": 16, "layers_block_type": ["mamba", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def has_multimodal_rope(config):
    files = Path(inspect.getfile(type(config))).parent.glob("modeling_*.py")
    is_decoder = "rope_theta" in (vars(config).get("rope_parameters") or ()) and hasattr(config, "vocab_size")
    return is_decoder and any("mrope_section" in file.read_text(encoding="utf-8") for file in files)


def shrunk(default):
    """Keywords for a tiny config of the same class."""
    declared = {field.name for field in fields(default)} | vars(default).keys()
    sizes = {name: size for name in declared & SIZES.keys() if (size := vars(default).get(name))}
    small = {
        name: [SIZES[name]] * min(len(x), DEPTH) if isinstance(x, list) else SIZES[name] for name, x in sizes.items()
    }
    small |= {name: REQUIRED[name] for name in declared & REQUIRED.keys()}
    depth = vars(default).get("num_hidden_layers") or len(vars(default).get("layer_types") or ())
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = DEPTH
    if has_multimodal_rope(default):
        small["rope_parameters"] = default.rope_parameters | {"mrope_section": [1, 1, 2], "partial_rotary_factor": 1.0}
    for name, value in vars(default).items():
        if isinstance(value, PreTrainedConfig):
            small[name] = shrunk_config(value)
        elif name == "vision_feature_layer" and isinstance(value, list):
            small[name] = [1] * len(value)
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            small[name] = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}.get(name, 96)
        elif isinstance(value, list) and value and len(value) == depth and name not in small:
            kinds = [x for n, x in enumerate(value) if x not in value[:n]]  # each kind that the family has, in turn
            small[name] = [kinds[n % len(kinds)] for n in range(DEPTH)]
    return small | copy.deepcopy(SPECIAL.get(default.model_type, {}))


def shrunk_config(default, **changes):
    return type(default)(**shrunk(default) | changes)


def tiny_config(family, **changes):
    return shrunk_config(AutoConfig.for_model(family), **changes)


def build(auto_class, config, attention="eager"):
    """With weights that matter, and that depend on the config alone."""
    torch.manual_seed(0)
    model = auto_class.from_config(copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.normal_(std=weight.shape[1] ** -0.5)
    return model.eval()
