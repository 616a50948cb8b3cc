"""The mechanisms by name. Each one's model class leads to its config, cache, attention and pretrained defaults."""

import copy
from typing import Any

from transformers import PreTrainedConfig

from ..configuration.base import FewKeysConfig, TrainingFreeConfig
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
    if not (names := set(config.fewkeys or ()) - {"attention_backend"}):
        return None
    for mechanism in filter(is_training_free, MECHANISMS):
        if names <= own_budget(mechanism, config).keys():
            return mechanism
    raise ValueError(
        f"The fewkeys budget of {config.name_or_path or 'this model'} ({', '.join(sorted(names))}) is not that of "
        "one mechanism. Correct it in config.json."
    )


def own_budget(mechanism: str, source: PreTrainedConfig) -> dict[str, Any]:
    """What a stock model's config sets for this mechanism. Its budget may have been meant for another."""
    names = (*getattr(MECHANISMS[mechanism].config_class, "budget_fields", ()), "attention_backend")
    return {name: copy.copy(value) for name, value in (source.fewkeys or {}).items() if name in names}
