"""Puts a pretrained model's weights into one of our classes."""

import copy
import os
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from .configuration.base import FewKeysConfig
from .modeling.causal_lm import FewKeysForCausalLM
from .pretrained import PRETRAINED_DEFAULTS, pretrained_config
from .registration import MODELS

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
# Under these, pretrained weights give nonsense until they are trained again.
_NEEDS_TRAINING = ("gate", "ternary_projections")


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
    is_model = isinstance(source, torch.nn.Module)
    loaded: Any = source
    config = _converted_config(loaded.config if is_model else AutoConfig.from_pretrained(source), mechanism, fields)
    if not is_model:
        loaded, report = AutoModelForCausalLM.from_pretrained(source, dtype=dtype or "auto", output_loading_info=True)
        if report["missing_keys"]:
            raise ValueError(f"{source} lacks weights, such as {min(report['missing_keys'])}.")
    config.dtype = loaded.dtype if dtype in (None, "auto") else getattr(torch, str(dtype).removeprefix("torch."))
    config.name_or_path = loaded.config.name_or_path
    model = _with_weights(config, loaded, copy_weights=is_model)
    model.generation_config = copy.deepcopy(loaded.generation_config)
    return model.eval()


def _converted_config(source: PreTrainedConfig, mechanism: str, fields: dict[str, Any]) -> FewKeysConfig:
    if source.model_type not in FAMILIES:
        raise ValueError(
            f"convert takes {', '.join(FAMILIES)} models, not {source.model_type}. "
            f'Load it with attn_implementation="{mechanism}" instead.'
        )
    if getattr(source, "quantization_config", None):
        raise ValueError(f'convert needs unquantised weights. Load it with attn_implementation="{mechanism}" instead.')
    for name in _NEEDS_TRAINING:
        safe = PRETRAINED_DEFAULTS[mechanism].get(name)
        if safe is not None and fields.get(name, safe) != safe:
            raise ValueError(f"{name}={fields[name]!r} would break a pretrained model. Keep {name}={safe!r}.")
    backbone = {name: copy.deepcopy(value) for name in _COPIED if (value := getattr(source, name, None)) is not None}
    backbone |= {name: getattr(source, name, None) for name in _COPIED if name.endswith("_token_id")}
    return pretrained_config(mechanism, source, backbone, {**FAMILIES[source.model_type], **fields})


def _with_weights(config: FewKeysConfig, source: PreTrainedModel, copy_weights: bool) -> FewKeysForCausalLM:
    with torch.device("meta"):
        model = MODELS[config.mechanism](config)
    weights, wanted = source.state_dict(), model.state_dict()
    for name, weight in weights.items():
        if name not in wanted or wanted[name].shape != weight.shape:
            raise ValueError(
                f"The source's {name} has no place in the converted model. Pass a plain causal LM, with any adapters "
                "merged, and leave the backbone's fields as they are."
            )
        if weight.is_meta:
            raise ValueError(f"The source's {name} is offloaded. Pass the model's id or folder instead.")
    if lacking := [name for name in wanted.keys() - weights.keys() if not _is_ours(name)]:
        raise ValueError(f"The source has no {min(lacking)}. Leave the backbone's fields as they are.")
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
