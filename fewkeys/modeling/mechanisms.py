"""The mechanisms by name. Each one's model class leads to its config, cache, attention and pretrained defaults."""

import copy
from typing import Any

from transformers import PreTrainedConfig

from ..configuration.base import LAYER_FIELDS, FewKeysConfig, TrainingFreeConfig
from ..configuration.stock import converted_mechanism, is_stock, mechanism_config
from .causal_lm import FewKeysForCausalLM

MECHANISMS: dict[str, type[FewKeysForCausalLM]] = {}  # `fewkeys.register_mechanism` fills it


def model_class_of(mechanism: str) -> type[FewKeysForCausalLM]:
    if mechanism not in MECHANISMS:
        raise ValueError(f"mechanism must be one of {', '.join(MECHANISMS)}, but is {mechanism!r}.")
    return MECHANISMS[mechanism]


def is_training_free(mechanism: object) -> bool:
    """Whether this names a mechanism that pretrained weights can use as they are. The others need fitting."""
    return mechanism in MECHANISMS and issubclass(MECHANISMS[str(mechanism)].config_class, TrainingFreeConfig)


def is_converted(config: PreTrainedConfig) -> bool:
    """Whether the model has a mechanism for good: it is of our classes, or `convert` made it."""
    return not is_stock(config) or converted_mechanism(config) is not None


def mechanism_of(config: PreTrainedConfig) -> str | None:
    """The mechanism that a model attends by, on either route."""
    if not is_stock(config):
        return config.mechanism
    name = converted_mechanism(config) or config.get_text_config(decoder=True)._attn_implementation
    return name if name in MECHANISMS else None


def settings_of(config: PreTrainedConfig) -> FewKeysConfig:
    """That mechanism's config. For a stock model, only its budget and layers mean anything."""
    return mechanism_config(model_class_of(str(mechanism_of(config))).config_class, config)


def saved_mechanism(config: PreTrainedConfig) -> str | None:
    """A converted model's mechanism, or the one whose budget a stock config holds. transformers saves no such name."""
    if is_converted(config):
        return mechanism_of(config)
    if not (names := _given_budget(config).keys() - {"attention_backend"}):
        return None
    named = [name for name in MECHANISMS if name in (_given_budget(config).get("layer_types") or ())]
    for mechanism in named or MECHANISMS:
        if names <= _budget_fields(mechanism):
            return mechanism
    raise ValueError(
        f"The fewkeys budget of {config.name_or_path or 'this model'} ({', '.join(sorted(names))}) is not that of "
        "one mechanism. Correct it in config.json."
    )


def own_budget(mechanism: str, source: PreTrainedConfig) -> dict[str, Any]:
    """What a stock model's config sets for this mechanism. Its budget may have been meant for another."""
    budget = {name: copy.copy(x) for name, x in _given_budget(source).items() if name in _budget_fields(mechanism)}
    if kinds := budget.get("layer_types"):
        budget["layer_types"] = [mechanism if kind in MECHANISMS else kind for kind in kinds]
    return budget


def set_budget(config: PreTrainedConfig, budget: dict[str, Any]) -> None:
    """Replaces a stock model's budget, however it was given."""
    for name in _budget_attributes(config):
        delattr(config.get_text_config(decoder=True), name)
    config.fewkeys = budget


def _budget_fields(*mechanisms: str) -> set[str]:
    classes = (MECHANISMS[mechanism].config_class for mechanism in mechanisms)
    return {"attention_backend", *(name for cls in classes for name in getattr(cls, "budget_fields", ()))}


def _budget_attributes(config: PreTrainedConfig) -> dict[str, Any]:
    """The fields that were set on a stock config as they are on ours. Other tools leave a `window_size` there."""
    decoder, names = config.get_text_config(decoder=True), _budget_fields(*MECHANISMS) - {"window_size", *LAYER_FIELDS}
    return {name: x for name, x in vars(decoder).items() if name in names and not hasattr(type(decoder), name)}


def _given_budget(config: PreTrainedConfig) -> dict[str, Any]:
    budget = _budget_attributes(config) | (config.fewkeys or {})
    if unknown := budget.keys() - _budget_fields(*MECHANISMS):
        raise ValueError(f"config.fewkeys holds {min(unknown)}, which is part of no mechanism's budget. Correct it.")
    return budget
