"""The families that our backbone can express, and their configs and weights in its terms."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..configuration.baselines import DenseConfig
from ..configuration.stock import RECURRENT_LAYERS, layer_types, sliding_windows

# What each family has, beyond what its config says.
LLAMA_LIKE: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"attention_bias": False, "mlp_bias": False},
    "qwen2": {"attention_bias": True, "attention_output_bias": False, "mlp_bias": False},
    "qwen3": {"qk_norm": True, "mlp_bias": False},
    "smollm3": {},
}
_GRANITE = ("granite", "granitemoehybrid")  # Llamas with four multipliers, which fold into the weights
_COPIED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "max_position_embeddings", "initializer_range"),
    *("rms_norm_eps", "rope_parameters", "no_rope_layers", "attention_bias", "attention_dropout", "mlp_bias"),
    *("tie_word_embeddings", "pad_token_id", "bos_token_id", "eos_token_id"),
)


def obstacle_to_backbone(source: PreTrainedConfig) -> str | None:
    """Why our backbone cannot take this model's weights, if it cannot."""
    if source.model_type not in (*LLAMA_LIKE, *_GRANITE):
        return f"takes {', '.join(LLAMA_LIKE)} and dense granite models, not {source.model_type}"
    if getattr(source, "num_local_experts", 0) or not RECURRENT_LAYERS.isdisjoint(layer_types(source)):
        return "has neither experts nor recurrent layers"
    if getattr(source, "quantization_config", None):
        return "needs unquantised weights"
    if not getattr(source, "is_causal", True):
        return "needs a causal model, but this one has is_causal=False"
    try:
        DenseConfig(**backbone_fields(source))
    except ValueError as error:
        return f"cannot take this config: {str(error).rstrip('.')}"
    return None


def backbone_fields(source: PreTrainedConfig) -> dict[str, Any]:
    fields = {name: copy.deepcopy(getattr(source, name)) for name in _COPIED if hasattr(source, name)}
    fields["dense_windows"] = windows if any(windows := sliding_windows(source)) else None
    if source.model_type in _GRANITE:
        fields["rms_norm_eps"] /= source.residual_multiplier**2
    if source.model_type == "granitemoehybrid":
        fields |= {"intermediate_size": source.shared_intermediate_size, "mlp_bias": False}
        if source.position_embedding_type != "rope":
            fields["no_rope_layers"] = [0] * source.num_hidden_layers
    return fields | LLAMA_LIKE.get(source.model_type, {})


def backbone_weights(source: PreTrainedModel, dtype: torch.dtype) -> dict[str, Tensor]:
    """Under Llama's names. Those that need no change are the source's own tensors."""
    config, weights = source.config, source.state_dict()
    if config.model_type not in _GRANITE:
        return weights
    for name in [name for name in weights if name.endswith("shared_mlp.input_linear.weight")]:
        layer = name.removesuffix("shared_mlp.input_linear.weight")
        gate, up = (half.clone() for half in weights.pop(name).chunk(2))
        down = weights.pop(f"{layer}shared_mlp.output_linear.weight")
        weights |= {f"{layer}mlp.{part}_proj.weight": x for part, x in {"gate": gate, "up": up, "down": down}.items()}
    # Our residual stream is Granite's over its residual multiplier, which leaves the layers' outputs as they are.
    embedding = config.embedding_multiplier / config.residual_multiplier
    head = embedding if source.lm_head.weight is source.model.embed_tokens.weight else 1
    query = config.attention_multiplier * source.model.layers[0].self_attn.head_dim ** 0.5
    factors = {name: query for name in weights if ".q_proj." in name}
    factors |= {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    factors["model.norm.weight"] = 1 / (head * config.logits_scaling)
    return weights | {name: weights[name].to(dtype) * factor for name, factor in factors.items()}
