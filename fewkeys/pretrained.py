"""The settings under which pretrained weights work without training. Stock and converted models share them."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig

from .configuration.base import FewKeysConfig
from .configuration.memory_sparse import MemorySparseConfig
from .configuration.nsa import NSAConfig

PRETRAINED_DEFAULTS: dict[str, dict[str, Any]] = {
    "nsa": {"gate": "mass", "sliding_window_size": 512},
    "memory_sparse": {
        "index_scope": "layer",
        "sparse_topk": 512,
        "recent_window_size": 512,
        "ternary_projections": False,
        "n_memory_tokens": 0,
        "num_local_heads": 0,
        "memory_bias_init": -12.0,  # slots that are added later must not draw attention before they have learned
    },
}
_CONFIGS: dict[str, type[FewKeysConfig]] = {"nsa": NSAConfig, "memory_sparse": MemorySparseConfig}


def source_windows(source: PreTrainedConfig) -> list[int | None] | None:
    """Each layer's own sliding window, or None if the source has no sliding layer."""
    window = getattr(source, "sliding_window", None)
    kinds = getattr(source, "layer_types", None) or ["sliding_attention"] * source.num_hidden_layers
    windows = [window if kind == "sliding_attention" else None for kind in kinds]
    return windows if any(windows) else None


def pretrained_config(
    mechanism: str, source: PreTrainedConfig, backbone: Mapping[str, Any], overrides: Mapping[str, Any]
) -> FewKeysConfig:
    config_class = _CONFIGS[mechanism]
    if unknown := overrides.keys() - {field.name for field in fields(config_class)}:
        own = ", ".join(config_class.__annotations__)
        raise ValueError(f"{mechanism} has no setting {', '.join(sorted(unknown))}. Its own are: {own}.")
    defaults = {**backbone, "dense_windows": source_windows(source), **PRETRAINED_DEFAULTS[mechanism]}
    return config_class(**{**defaults, **overrides})
