"""The mechanisms by name. Each one's model class leads to its config, cache, attention and pretrained defaults."""

import copy
from typing import Any

from transformers import PreTrainedConfig

from ..configuration.base import TrainingFreeConfig
from .causal_lm import FewKeysForCausalLM

MECHANISMS: dict[str, type[FewKeysForCausalLM]] = {}  # `fewkeys.register_mechanism` fills it


def model_class_of(mechanism: str) -> type[FewKeysForCausalLM]:
    if mechanism not in MECHANISMS:
        raise ValueError(f"mechanism must be one of {', '.join(MECHANISMS)}, but is {mechanism!r}.")
    return MECHANISMS[mechanism]


def is_training_free(mechanism: object) -> bool:
    """Whether this names a mechanism that pretrained weights can use as they are. The others need fitting."""
    return mechanism in MECHANISMS and issubclass(MECHANISMS[str(mechanism)].config_class, TrainingFreeConfig)


def own_budget(mechanism: str, source: PreTrainedConfig) -> dict[str, Any]:
    """What a stock model's config sets for this mechanism. Its budget may have been meant for another."""
    names = getattr(MECHANISMS[mechanism].config_class, "budget_fields", ())
    return {name: copy.copy(value) for name, value in (source.fewkeys or {}).items() if name in names}
