"""Puts a pretrained model's weights into one of our classes."""

import copy
import os
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from .configuration.base import FewKeysConfig
from .hub.origin import source_metadata
from .modeling.causal_lm import FewKeysForCausalLM
from .pretrained import PRETRAINED_DEFAULTS, load_whole, pretrained_config, source_windows, warn_if_all_sliding
from .registration import MODELS
from .stock.support import own_budget

# What each family's attention has, beyond what its config says.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"dense_windows": None},
    "mistral": {"attention_bias": False, "mlp_bias": False},
    "qwen2": {"attention_bias": True, "attention_output_bias": False, "mlp_bias": False},
    "qwen3": {"qk_norm": True, "mlp_bias": False},
    "smollm3": {},
}
_COPIED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "max_position_embeddings", "initializer_range"),
    *("rms_norm_eps", "rope_parameters", "no_rope_layers", "attention_bias", "attention_dropout", "mlp_bias"),
    *("tie_word_embeddings", "pad_token_id", "bos_token_id", "eos_token_id"),
)
# The weights were trained with these. RoPE is not among them, since scaling it is the usual way to a longer context.
_FIXED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "no_rope_layers", "attention_bias", "attention_output_bias"),
    *("mlp_bias", "qk_norm", "tie_word_embeddings", "dense_windows", "gate", "ternary_projections", "num_local_heads"),
)
_QUIET_SLOTS = -6.0  # the highest bias at which new memory slots were seen to cost no perplexity
_DTYPES = ("float32", "bfloat16", "float16", "float64")


def convert(
    source: str | os.PathLike[str] | PreTrainedModel,
    mechanism: str,
    *,
    data: object = None,
    dtype: torch.dtype | str | None = None,
    **fields: Any,
) -> FewKeysForCausalLM:
    """A copy of `source` (a Hub id, a folder or a model) that attends by `mechanism`.

    Further keywords are config fields. `dtype` defaults to the source's.
    """
    if mechanism not in MODELS:
        raise ValueError(f"mechanism must be one of {', '.join(MODELS)}, but is {mechanism!r}.")
    if mechanism not in PRETRAINED_DEFAULTS or data is not None:
        raise NotImplementedError(
            "Fitting a conversion to data is not available yet, and growing_memory and mosrah need it. Convert to "
            '"nsa" or "memory_sparse" without data, or train a new model from its config.'
        )
    if dtype not in (None, "auto") and str(dtype).removeprefix("torch.") not in _DTYPES:
        raise ValueError(f"dtype must be None or one of {', '.join(_DTYPES)}, but is {dtype!r}.")
    given: Any = source if isinstance(source, torch.nn.Module) else None
    source_config = AutoConfig.from_pretrained(source, trust_remote_code=False) if given is None else given.config
    if obstacle := obstacle_to_conversion(source_config):
        raise ValueError(f'convert {obstacle}. Load a stock model with attn_implementation="{mechanism}" instead.')
    config = _converted_config(source_config, mechanism, fields)
    wanted = None if dtype in (None, "auto") else getattr(torch, str(dtype).removeprefix("torch."))
    loaded = load_whole(source, dtype=wanted or "auto") if given is None else given
    config.dtype, config.name_or_path = wanted or loaded.dtype, loaded.config.name_or_path
    config.card_metadata = source_metadata(config.name_or_path) | (config.card_metadata or {})
    model = _with_weights(config, loaded, copy_weights=given is not None)
    model.generation_config = copy.deepcopy(loaded.generation_config)
    return model.eval()


def obstacle_to_conversion(source: PreTrainedConfig) -> str | None:
    """Why our backbone cannot take this model's weights, if it cannot."""
    if source.model_type not in FAMILIES:
        return f"takes {', '.join(FAMILIES)} models, not {source.model_type}"
    if getattr(source, "quantization_config", None):
        return "needs unquantised weights"
    if not getattr(source, "is_causal", True):
        return "needs a causal model, but this one has is_causal=False"
    try:
        pretrained_config("nsa", _backbone(source), {})
    except ValueError as error:
        return f"cannot take this config: {str(error).rstrip('.')}"
    return None


def _backbone(source: PreTrainedConfig) -> dict[str, Any]:
    copied = {name: copy.deepcopy(getattr(source, name)) for name in _COPIED if hasattr(source, name)}
    return {**copied, "dense_windows": source_windows(source), **FAMILIES[source.model_type]}


def _converted_config(source: PreTrainedConfig, mechanism: str, fields: dict[str, Any]) -> FewKeysConfig:
    backbone = _backbone(source)
    safe = pretrained_config(mechanism, backbone, {})
    fields = {**own_budget(mechanism, source), **fields}
    for name in _FIXED:
        if name in fields and fields[name] != (kept := getattr(safe, name, fields[name])):
            raise ValueError(f"{name}={fields[name]!r} would break a pretrained model. Keep {name}={kept!r}.")
    if isinstance(rope := fields.get("rope_parameters"), dict):  # scaling must not reset the source's base
        fields = {**fields, "rope_parameters": {"rope_theta": source.rope_parameters["rope_theta"], **rope}}
    config = pretrained_config(mechanism, backbone, fields)
    if getattr(config, "n_memory_tokens", 0) and config.memory_bias_init > _QUIET_SLOTS:
        raise ValueError(
            f"memory_bias_init={config.memory_bias_init} would break a pretrained model, since untrained slots would "
            f"draw its attention. Keep it at {_QUIET_SLOTS} or below."
        )
    warn_if_all_sliding(config.dense_windows)
    return config


def _with_weights(config: FewKeysConfig, source: PreTrainedModel, copy_weights: bool) -> FewKeysForCausalLM:
    with torch.device("meta"):
        model = MODELS[config.mechanism](config)
    weights, wanted = source.state_dict(), model.state_dict()
    for name, weight in weights.items():
        if name not in wanted or wanted[name].shape != weight.shape:
            raise ValueError(
                f"The source's {name} has no place in the converted model. "
                "Pass a plain causal LM, with any adapters merged."
            )
        if weight.is_meta:
            raise ValueError(f"The source's {name} is offloaded. Pass the model's id or folder instead.")
    if lacking := [name for name in wanted.keys() - weights.keys() if not _is_ours(name)]:
        raise ValueError(f"The source has no {min(lacking)}. Pass a whole causal LM.")
    tied = source.lm_head.weight is source.model.embed_tokens.weight
    config.tie_word_embeddings = config.tie_word_embeddings and tied
    if config.tie_word_embeddings:
        del weights["lm_head.weight"]
    else:
        model.all_tied_weights_keys.clear()
    weights = {
        name: weight.to(config.dtype, copy=copy_weights or name == "lm_head.weight") for name, weight in weights.items()
    }
    model.load_state_dict(weights, strict=False, assign=True)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    for module in model.modules():
        if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            model._init_weights(module.to_empty(device=source.device, recurse=False).to(config.dtype))
    return model.to(source.device)


def _is_ours(name: str) -> bool:
    return ".compress_proj." in name or ".memory_" in name
