"""The config of a converted model, and which sources and settings have none."""

import copy
from typing import Any

from transformers import PreTrainedConfig

from ..configuration.base import FewKeysConfig, TrainingFreeConfig
from ..configuration.baselines import DenseConfig
from ..configuration.stock import sliding_windows, warn_if_all_sliding
from ..modeling.mechanisms import MECHANISMS, is_training_free, own_budget

# What each family's attention has, beyond what its config says.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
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
    *("normalize_kv_input", "sliding_window"),
)
_WINDOW = 1024  # of mosrah's local path
_QUIET_SLOTS = -6.0  # the highest bias at which new slots were seen to cost under 1% of perplexity on ordinary text


def obstacle_to_conversion(source: PreTrainedConfig) -> str | None:
    """Why our backbone cannot take this model's weights, if it cannot."""
    if source.model_type not in FAMILIES:
        return f"takes {', '.join(FAMILIES)} models, not {source.model_type}"
    if getattr(source, "quantization_config", None):
        return "needs unquantised weights"
    if not getattr(source, "is_causal", True):
        return "needs a causal model, but this one has is_causal=False"
    try:
        DenseConfig(**_backbone(source))
    except ValueError as error:
        return f"cannot take this config: {str(error).rstrip('.')}"
    return None


def saved_mechanism(config: PreTrainedConfig) -> str | None:
    """A fewkeys model's mechanism, or the one whose budget a stock config holds. transformers saves no such name."""
    if isinstance(config, FewKeysConfig):
        return config.mechanism
    if not (names := set(config.fewkeys or ()) - {"attention_backend"}):
        return None
    for mechanism in filter(is_training_free, MECHANISMS):
        if names <= own_budget(mechanism, config).keys():
            return mechanism
    raise ValueError(
        f"The fewkeys budget of {config.name_or_path or 'this model'} ({', '.join(sorted(names))}) is not that of "
        "one mechanism. Correct it in config.json."
    )


def _backbone(source: PreTrainedConfig) -> dict[str, Any]:
    copied = {name: copy.deepcopy(getattr(source, name)) for name in _COPIED if hasattr(source, name)}
    windows = sliding_windows(source)
    return {**copied, "dense_windows": windows if any(windows) else None, **FAMILIES[source.model_type]}


def converted_config(source: PreTrainedConfig, mechanism: str, fields: dict[str, Any]) -> FewKeysConfig:
    safe = _with_defaults(source, mechanism, {})
    fields = {**own_budget(mechanism, source), **fields}
    for name in _FIXED:
        if name in fields and fields[name] != (kept := getattr(safe, name, fields[name])):
            raise ValueError(f"{name}={fields[name]!r} would break a pretrained model. Keep {name}={kept!r}.")
    if isinstance(rope := fields.get("rope_parameters"), dict):  # scaling must not reset the source's base
        fields = {**fields, "rope_parameters": {"rope_theta": source.rope_parameters["rope_theta"], **rope}}
    config = _with_defaults(source, mechanism, fields)
    if getattr(config, "n_memory_tokens", 0) and config.memory_bias_init > _QUIET_SLOTS:
        raise ValueError(
            f"memory_bias_init={config.memory_bias_init} would break a pretrained model, since untrained slots would "
            f"draw its attention. Keep it at {_QUIET_SLOTS} or below."
        )
    if is_training_free(mechanism):
        warn_if_all_sliding(config.dense_windows)
    return config


def dense_config(source: PreTrainedConfig, fields: dict[str, Any]) -> FewKeysConfig:
    """The source itself, on our faster kernels, with those of the fields that belong to the backbone."""
    backbone = {name: value for name, value in fields.items() if name in FewKeysConfig.__annotations__}
    return converted_config(source, "growing_memory", {**backbone, "use_memory": False})


def _with_defaults(source: PreTrainedConfig, mechanism: str, fields: dict[str, Any]) -> FewKeysConfig:
    backbone = _backbone(source)
    config_class = MECHANISMS[mechanism].config_class
    if issubclass(config_class, TrainingFreeConfig):
        return config_class.for_pretrained(backbone, fields)
    config_class.refuse_unknown(fields)
    windows = backbone.pop("dense_windows")
    if mechanism == "growing_memory":  # the sets are chosen later
        defaults = {"kv_share_group": 1, "normalize_kv_input": True, "sliding_window": windows}
        return config_class(**{**backbone, **defaults, **fields})
    n_heads = fields.get("num_selected_heads", max(source.num_key_value_heads // 2, 2))
    defaults = {
        "num_mosrah_heads": n_heads,
        "num_selected_heads": n_heads,
        "window_size": min(-(-source.max_position_embeddings // 8), _WINDOW),
        "n_sink": 4,
        "mosrah_rope_parameters": copy.deepcopy(fields.get("rope_parameters") or backbone["rope_parameters"]),
    }
    config = config_class(**{**backbone, **defaults, **fields})
    config.window_size = _local_windows(config, windows or [None] * config.num_hidden_layers)
    return config


def _local_windows(config: FewKeysConfig, own: list[int | None]) -> int | list[int]:
    """No layer sees further than it did. Routed heads rotate, so they cannot stand in for a layer without RoPE."""
    sizes = []
    for n, limit in enumerate(own):
        keeps_all = config.at_layer("no_rope_layers", n) == 0 and isinstance(config.window_size, int)
        size = config.max_position_embeddings if keeps_all else config.at_layer("window_size", n)
        sizes.append(min(size, limit or size))
    return sizes if len(set(sizes)) > 1 else sizes[0]
