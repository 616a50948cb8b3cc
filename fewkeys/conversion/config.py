"""The config of a converted model. This is the one place that chooses between our backbone and the source's own."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..configuration.base import LAYER_FIELDS, SLIDING, FewKeysConfig, TrainingFreeConfig
from ..configuration.memory_sparse import HIGHEST_ADDED_BIAS
from ..configuration.stock import mark_converted, warn_if_all_sliding
from ..modeling.mechanisms import is_converted, mechanism_of, model_class_of, own_budget, set_budget
from ..utils.loading import auto_class
from .families import LLAMA_LIKE, backbone_fields, obstacle_to_backbone

# The weights were trained with these. RoPE is not among them, since scaling it is the usual way to a longer context.
_FIXED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "hidden_act", "no_rope_layers", "attention_bias", "attention_output_bias"),
    *("mlp_bias", "qk_norm", "tie_word_embeddings", "dense_windows", "gate", "ternary_projections", "num_local_heads"),
    *("normalize_kv_input", "num_global_heads"),
)
_ON_ANY_MODEL = ("attention_backend", "card_metadata")


def converted_config(source: PreTrainedConfig, mechanism: str, fields: Mapping[str, Any]) -> PreTrainedConfig:
    """One of our configs, or a copy of the source's with a budget. It raises for all that `convert` would refuse."""
    config_class = model_class_of(mechanism).config_class
    if is_converted(source):
        raise ValueError(f"This is a {mechanism_of(source)} model already. Convert its dense source, or train it.")
    config_class.refuse_unknown(fields)
    fields = {**own_budget(mechanism, source), **fields}
    if issubclass(config_class, TrainingFreeConfig):
        needs_backbone = min(fields.keys() - {*config_class.budget_fields, *_ON_ANY_MODEL}, default=None)
        way_out = "Leave it out. A field of the source's own config can be given to its from_pretrained."
    else:
        needs_backbone, way_out = mechanism, 'Convert to "nsa" or "memory_sparse", which take most families.'
    obstacle = obstacle_to_backbone(source)
    if needs_backbone and obstacle:
        raise ValueError(f"{needs_backbone} needs our backbone, which {obstacle}. {way_out}")
    # Folding Granite's multipliers rounds its weights, so that waits for a reason.
    if needs_backbone or (source.model_type in LLAMA_LIKE and not obstacle):
        return _backbone_config(source, config_class, fields)
    return _stock_config(source, mechanism, fields)


def dense_config(source: PreTrainedConfig, like: PreTrainedConfig, fields: Mapping[str, Any]) -> PreTrainedConfig:
    """The source with dense attention, in the architecture of its conversion `like`, and with that one's RoPE."""
    common = {name: fields[name] for name in fields.keys() & FewKeysConfig.__annotations__.keys() - set(LAYER_FIELDS)}
    if isinstance(like, FewKeysConfig):
        return _backbone_config(source, model_class_of("dense").config_class, common)
    return _stock_config(source, "dense", common)


def _stock_config(source: PreTrainedConfig, mechanism: str, fields: Mapping[str, Any]) -> PreTrainedConfig:
    config = copy.deepcopy(source)
    set_budget(config, {name: value for name, value in fields.items() if name != "card_metadata"})
    config.card_metadata = fields.get("card_metadata")
    mark_converted(config, mechanism)
    with torch.device("meta"):  # the model's constructor refuses what we cannot serve
        auto_class(config).from_config(config, attn_implementation=mechanism)
    return config


def _backbone_config(
    source: PreTrainedConfig, config_class: type[FewKeysConfig], fields: Mapping[str, Any]
) -> FewKeysConfig:
    safe = config_class.for_pretrained(backbone_fields(source), {})
    has_sliding_layers = SLIDING in (fields.get("layer_types") or ())
    for name in _FIXED if has_sliding_layers else (*_FIXED, "sliding_window"):
        if name in fields and fields[name] != (kept := getattr(safe, name, fields[name])):
            raise ValueError(f"{name}={fields[name]!r} would break a pretrained model. Keep {name}={kept!r}.")
    if isinstance(rope := fields.get("rope_parameters"), dict):  # scaling must not reset the source's base
        fields = {**fields, "rope_parameters": {"rope_theta": source.rope_parameters["rope_theta"], **rope}}
    config = config_class.for_pretrained(backbone_fields(source), fields)
    if getattr(config, "n_memory_tokens", 0) and config.memory_bias_init > HIGHEST_ADDED_BIAS:
        raise ValueError(
            f"memory_bias_init={config.memory_bias_init} would break a pretrained model, since untrained memory tokens "
            f"would draw its attention. Keep it at {HIGHEST_ADDED_BIAS} or below."
        )
    warn_if_all_sliding(getattr(config, "dense_windows", None))
    return config
