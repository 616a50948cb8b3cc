"""What stock and converted models share: loading, and the settings under which weights work without training."""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from .configuration.base import FewKeysConfig, is_count
from .configuration.memory_sparse import MemorySparseConfig
from .configuration.nsa import FORCED_BLOCKS, NSAConfig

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


def load_whole(source: str | os.PathLike[str], **options: Any) -> PreTrainedModel:
    """`from_pretrained`, but weights that the checkpoint lacks are an error instead of random."""
    model, report = AutoModelForCausalLM.from_pretrained(
        source, output_loading_info=True, ignore_mismatched_sizes=True, trust_remote_code=False, **options
    )
    if lacking := [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]:
        raise ValueError(f"{source} lacks weights that its config calls for, such as {min(lacking)}.")
    return model


def load_tokenizer(name: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    lacking = (
        f"Found no usable tokenizer in {name}. Save one there, or name one with --tokenizer (tokenizer= in Python)."
    )
    if os.fspath(name).startswith(("/", ".")) and not os.path.isdir(name):
        raise ValueError(f"{name} is not a folder. A tokenizer is named by its folder or its Hub id.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except ValueError as error:
        raise ValueError(f"{lacking} ({error})") from error
    # Without files, transformers builds some families' tokenizers with only their special tokens.
    if tokenizer.get_vocab().keys() <= set(tokenizer.all_special_tokens):
        raise ValueError(lacking)
    return tokenizer


def tokenizer_for(
    given: PreTrainedTokenizerBase | str | os.PathLike[str] | None, model: str
) -> PreTrainedTokenizerBase:
    """The one that is given or named, or else that in the model's `name_or_path`."""
    if given is None and not model:
        raise ValueError("This model was not loaded from an id or a folder, so pass its tokenizer as tokenizer=.")
    chosen = model if given is None else given
    return load_tokenizer(chosen) if isinstance(chosen, str | os.PathLike) else chosen


def is_slow(dtype: torch.dtype | None, device: torch.device) -> bool:
    """Half precision is several times slower than float32 on a CPU without instructions for it."""
    native = dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16")
    return device.type == "cpu" and dtype in (torch.bfloat16, torch.float16) and not native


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
