"""The settings under which pretrained weights work without training."""

import math
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils import logging

from .base import FewKeysConfig, is_count
from .memory_sparse import MemorySparseConfig
from .nsa import FORCED_BLOCKS, NSAConfig

PRETRAINED_DEFAULTS: dict[str, dict[str, Any]] = {
    "nsa": {
        "gate": "mass",
        "read_summaries": False,  # untrained, they do less than as many more keys would
        "compress_block_size": 4,  # a longer mean hides the one key that a query is looking for
        "select_block_size": 4,
        "nsa_select_topk": 448,
        "sliding_window_size": 256,
    },
    "memory_sparse": {
        "index_scope": "layer",
        "sparse_topk": 1792,
        "recent_window_size": 256,
        "ternary_projections": False,
        "n_memory_tokens": 0,
        "num_local_heads": 0,
        "memory_bias_init": -12.0,  # added slots draw almost no attention, yet learn within a short run
    },
}
_CONFIGS: dict[str, type[FewKeysConfig]] = {"nsa": NSAConfig, "memory_sparse": MemorySparseConfig}


def real_window(window: int | None, source: PreTrainedConfig) -> int | None:
    """Some checkpoints spell full attention as a window that no input outgrows."""
    positions = getattr(source, "max_position_embeddings", None)
    return None if window and positions and window >= positions else window


def source_windows(source: PreTrainedConfig) -> list[int | None] | None:
    """Each layer's own sliding window, or None if the source has no sliding layer."""
    window = real_window(getattr(source, "sliding_window", None), source)
    kinds = getattr(source, "layer_types", None) or ["sliding_attention"] * source.num_hidden_layers
    windows = [window if kind == "sliding_attention" else None for kind in kinds]
    return windows if any(windows) else None


def warn_if_all_sliding(windows: list[int | None] | None) -> None:
    if windows and all(windows):
        logging.get_logger("transformers").warning_once(
            "Every layer of this model has a sliding window of its own and keeps it, so fewkeys makes none sparser."
        )


def pretrained_config(mechanism: str, backbone: Mapping[str, Any], overrides: Mapping[str, Any]) -> FewKeysConfig:
    config_class = _CONFIGS[mechanism]
    config_class.refuse_unknown(overrides)
    fitting = _blocks_that_fit(overrides) if mechanism == "nsa" else {}
    return config_class(**{**backbone, **PRETRAINED_DEFAULTS[mechanism], **fitting, **overrides})


def _blocks_that_fit(overrides: Mapping[str, Any]) -> dict[str, int]:
    """Where the user sets one block size, the other follows it, and a query reads as many keys as by default."""
    default = PRETRAINED_DEFAULTS["nsa"]
    run = overrides.get("compress_block_size", default["compress_block_size"])
    block = overrides.get("select_block_size", run)
    if not (is_count(run, 1) and is_count(block, 1)):  # the config says what is wrong
        return {}
    n_blocks = max(default["nsa_select_topk"] * default["select_block_size"] // block, FORCED_BLOCKS)
    return {"compress_block_size": math.gcd(run, block), "select_block_size": block, "nsa_select_topk": n_blocks}
