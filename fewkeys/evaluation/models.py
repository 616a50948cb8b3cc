"""The models that an evaluation sets beside the dense source, and what each reads."""

from statistics import fmean
from typing import Any

import torch
from transformers import Cache, PreTrainedConfig, PreTrainedModel

from ..configuration.stock import ATTENTION_LAYERS, layer_types, sliding_windows
from ..conversion.config import converted_config
from ..conversion.weights import with_weights
from ..modeling.decode import is_dense_step
from ..modeling.mechanisms import is_converted, is_training_free, mechanism_of, settings_of

SINKS = 4  # without its first tokens, a pretrained model under a window falls apart (Xiao et al., arXiv 2309.17453)
_POSITIONS = 256  # at which a budget is worked out, for its mean over a prompt


def check_sparse(source: PreTrainedConfig, mechanism: str, fields: dict[str, Any]) -> None:
    """Raises now for what `sparse_model` would refuse only after the source has been measured."""
    if is_converted(source):
        raise ValueError(f"{source.name_or_path} is a {mechanism_of(source)} model. Name its dense source first.")
    if not is_training_free(mechanism):
        raise ValueError(f"{mechanism} has to be fitted to data. Convert first, then evaluate the converted model.")
    converted_config(source, mechanism, fields)


def sparse_model(source: PreTrainedModel, mechanism: str, fields: dict[str, Any]) -> PreTrainedModel:
    """On the source's own weights, so that the device holds them once."""
    config = converted_config(source.config, mechanism, fields)
    config.dtype = source.dtype
    return with_weights(config, source, source.device, copy_weights=False)


def window_model(source: PreTrainedModel, budget: int) -> PreTrainedModel:
    """The source, reading `budget` keys: the first few and the newest."""
    return sparse_model(source, "window", {"window_size": budget - SINKS, "n_sink": SINKS})


def keys_read(config: PreTrainedConfig, length: int) -> float:
    """The most keys and summaries that the last of `length` tokens attends to, averaged over heads and layers."""
    windows = _attention_windows(config)
    if mechanism_of(config):
        return sum(settings_of(config).keys_read(n, length) for n in windows) / len(windows)
    return sum(min(own or length, length) for own in windows.values()) / len(windows)


def step_keys_read(config: PreTrainedConfig, length: int, device: torch.device) -> float:
    """The same for a new token of `generate`, which reads every key below the device's break-even."""
    if not mechanism_of(config) or getattr(settings := settings_of(config), "strict_budget", True):
        return keys_read(config, length)
    if not is_dense_step(settings, config.get_text_config(), length, device):
        return keys_read(config, length)
    return fmean(settings.dense_keys_read(n, length) for n in _attention_windows(config))


def prompt_keys_read(config: PreTrainedConfig, cache: Cache | None, length: int) -> float:
    """The same, averaged over a prompt that was just read into `cache`, which has a count if no budget applied."""
    n = min(length, _POSITIONS)
    positions = [1 + round(i * (length - 1) / (n - 1)) for i in range(n)]
    if (counted := getattr(cache, "prompt_keys_read", None)) is None:
        return fmean(keys_read(config, position) for position in positions)
    settings = settings_of(config)  # the count omits full and sliding layers
    return fmean(
        fmean(settings.keys_read(n, position) for position in positions) if settings.is_dense(n) else counted
        for n in _attention_windows(config)
    )


def _attention_windows(config: PreTrainedConfig) -> dict[int, int | None]:
    """Each attention layer's own window, by depth."""
    config = config.get_text_config()
    kinds = zip(layer_types(config), sliding_windows(config), strict=True)
    return {n: window for n, (kind, window) in enumerate(kinds) if kind in ATTENTION_LAYERS}


def window_budget(config: PreTrainedConfig, source: PreTrainedConfig, length: int) -> int:
    """The window under which `source` reads as many keys, or, where layers share theirs, stores as many."""
    n_sharing = sum(len(layers) - 1 for layers in getattr(config, "layer_sets", []))
    share = 1 - n_sharing / config.num_hidden_layers if n_sharing else 1
    windows = list(_attention_windows(source).values())
    if all(windows):
        return length
    # Sliding layers keep their own window, and the others divide what is left.
    left = keys_read(config, length) * share * len(windows) - sum(min(own, length) for own in windows if own)
    return max(round(left / windows.count(None)), SINKS + 1)
