"""The models that an evaluation sets beside the dense source, and what each reads."""

import copy
import itertools
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from ..configuration.base import FewKeysConfig
from ..configuration.stock import mechanism_config, sliding_windows
from ..conversion import obstacle_to_conversion
from ..conversion.config import converted_config
from ..conversion.weights import with_weights
from ..modeling.mechanisms import MECHANISMS, is_training_free, own_budget

SINKS = 4  # without its first tokens, a pretrained model under a window falls apart (Xiao et al., arXiv 2309.17453)


def check_sparse(source: PreTrainedConfig, mechanism: str, fields: dict[str, Any]) -> None:
    """Raises now for what `sparse_model` would refuse only after the source has been measured."""
    if hasattr(source, "mechanism"):
        raise ValueError(f"{source.name_or_path} is a {source.mechanism} model already. Name its dense source first.")
    if not is_training_free(mechanism):
        raise ValueError(f"{mechanism} has to be fitted to data. Convert first, then evaluate the converted model.")
    if obstacle_to_conversion(source) is None:
        converted_config(source, mechanism, fields)
        return
    config = copy.deepcopy(source)
    config.fewkeys = own_budget(mechanism, config) | fields
    with torch.device("meta"):
        AutoModelForCausalLM.from_config(config, attn_implementation=mechanism)


def sparse_model(source: PreTrainedModel, mechanism: str, fields: dict[str, Any]) -> PreTrainedModel:
    """In our own class where the family allows, since that is what decodes fastest."""
    if obstacle_to_conversion(source.config) is None:
        return _in_our_class(source, converted_config(source.config, mechanism, fields))
    model = _sharing_weights(source)
    model.config.fewkeys = own_budget(mechanism, source.config) | fields
    return _attending_by(model, mechanism)


def window_model(source: PreTrainedModel, budget: int) -> PreTrainedModel:
    """The source, reading `budget` keys: the first few and the newest."""
    return sparse_model(source, "window", {"window_size": budget - SINKS, "n_sink": SINKS})


def _in_our_class(source: PreTrainedModel, config: FewKeysConfig) -> PreTrainedModel:
    """On the source's own weights, so that the device holds them once."""
    config.dtype = source.dtype
    return with_weights(config, source, source.device, copy_weights=False)


def _sharing_weights(source: PreTrainedModel) -> PreTrainedModel:
    return copy.deepcopy(source, {id(x): x for x in itertools.chain(source.parameters(), source.buffers())})


def _attending_by(model: PreTrainedModel, name: str) -> PreTrainedModel:
    model.set_attn_implementation({"text_config": name} if "text_config" in model.config.sub_configs else name)
    return model


def keys_read(config: PreTrainedConfig, length: int, window: int | None = None) -> float:
    """The most keys and summaries that the last of `length` tokens attends to, averaged over heads and layers."""
    config = config.get_text_config()
    layers = range(config.num_hidden_layers)
    if hasattr(config, "keys_read"):
        return sum(config.keys_read(n, length) for n in layers) / len(layers)
    windows = sliding_windows(config)
    if is_training_free(config._attn_implementation):
        return keys_read(mechanism_config(MECHANISMS[config._attn_implementation].config_class, config), length)
    return sum(min(own or window or length, length) for own in windows) / len(layers)


def window_budget(config: PreTrainedConfig, source: PreTrainedConfig, length: int) -> int:
    """The window under which `source` reads as many keys, or, where layers share theirs, stores as many."""
    share = len(config.layer_sets) / config.num_hidden_layers if hasattr(config, "layer_sets") else 1
    windows = sliding_windows(source.get_text_config())
    if all(windows):
        return length
    # Sliding layers keep their own window, and the others divide what is left.
    left = keys_read(config, length) * share * len(windows) - sum(min(own, length) for own in windows if own)
    return max(round(left / windows.count(None)), SINKS + 1)
