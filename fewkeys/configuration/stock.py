"""Reads the config of one of transformers' own models: its kinds of layers, and the budget that the user gave it."""

import copy
import difflib
import functools
import math
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils import logging

from .base import FORMAT_VERSION, LAYER_FIELDS, FewKeysConfig, TopKConfig, TrainingFreeConfig

_FULL = {"full_attention", "attention", "hybrid"}
_SLIDING = {"sliding_attention", "hybrid_sliding"}
ATTENTION_LAYERS = _FULL | _SLIDING
RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "recurrent", "hybrid", "hybrid_sliding"}


def is_stock(config: PreTrainedConfig) -> bool:
    """Whether this is the config of an architecture other than our backbone."""
    return not hasattr(config, "mechanism")  # by name: a checkpoint's copy of this code may have made it


def _decoder_fields(config: PreTrainedConfig) -> dict[str, Any]:
    return vars(config.get_text_config(decoder=True))


# `config.fewkeys`. The layers of a multimodal model see only its text config, so the value is kept there.
BUDGET = property(
    lambda config: _decoder_fields(config).get("fewkeys"),
    lambda config, budget: _decoder_fields(config).update(fewkeys=budget),
)


def mark_converted(config: PreTrainedConfig, mechanism: str) -> None:
    """Makes the mechanism part of the model, as it is of our own classes, and no longer a choice at load."""
    _decoder_fields(config)["fewkeys_conversion"] = {"mechanism": mechanism, "format_version": FORMAT_VERSION}


def converted_mechanism(config: PreTrainedConfig) -> str | None:
    """The mechanism that a stock architecture was converted to, if any."""
    mark = vars(vars(config).get("text_config") or config).get("fewkeys_conversion")
    if mark and mark["format_version"] > FORMAT_VERSION:
        raise ValueError(f"This checkpoint has format {mark['format_version']}. Upgrade fewkeys to open it.")
    return mark and mark["mechanism"]


def effective_window(window: int | None, config: PreTrainedConfig) -> int | None:
    """Some checkpoints spell full attention as a window that no input outgrows."""
    positions = getattr(config, "max_position_embeddings", None)
    return None if window and positions and window >= positions else window


def _declared_window(config: PreTrainedConfig) -> int | None:
    """Some Llama checkpoints carry a `sliding_window`, which their family neither declares nor reads."""
    declared = hasattr(type(config), "sliding_window") or "sliding_window" in config.attribute_map
    return effective_window(config.sliding_window, config) if declared and is_stock(config) else None


def layer_types(config: PreTrainedConfig) -> list[str]:
    """Of a decoder's config, in transformers' words. Our backbone's layers all count as attention without a window."""
    if not is_stock(config):
        return ["full_attention"] * config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    return list(kinds or ["sliding_attention"] * config.num_hidden_layers)


def sliding_windows(config: PreTrainedConfig) -> list[int | None]:
    """Each layer's own window: None where it attends to every key, and 1 where it has no attention."""
    recurrent = "recurrent" in (kinds := layer_types(config))  # RecurrentGemma's "attention" slides
    window = _declared_window(config)
    full = set() if recurrent else _FULL
    return [None if kind in full else window if kind in ATTENTION_LAYERS else 1 for kind in kinds]


def rope_limit(config: PreTrainedConfig) -> float:
    """The length past which a model rotates all its keys otherwise, the earlier ones too."""
    decoder = config.get_text_config(decoder=True)
    rope = getattr(decoder, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return decoder.max_position_embeddings if rope.get("rope_type") == "dynamic" else math.inf


def warn_if_all_sliding(windows: list[int | None] | None) -> None:
    if windows and all(windows):
        logging.get_logger("transformers").warning_once(
            "Every layer of this model has a sliding window of its own and keeps it, so fewkeys makes none sparser."
        )


def stock_budget(config_class: type[TrainingFreeConfig], source: PreTrainedConfig) -> dict[str, Any]:
    """A copy of the settings in `source.fewkeys`, and of those that were set on the config like ours."""
    decoder, allowed = source.get_text_config(decoder=True), (*config_class.budget_fields, "attention_backend")
    budget = vars(decoder).get("fewkeys") or {}
    if not isinstance(budget, dict) or budget.keys() - set(allowed):
        raise ValueError(
            f"For {config_class.mechanism}, config.fewkeys must be a dict with some of {', '.join(allowed)}, but is "
            f"{budget!r}. Other settings need fewkeys.convert."
        )
    budget = copy.deepcopy(budget)
    for config in (source, decoder):
        for name in _added_settings(config_class, type(config), tuple(vars(config))):  # type: ignore[arg-type]
            if name not in allowed:
                raise ValueError(
                    f"config.{name} is no setting of {config_class.mechanism} on a stock model, which takes "
                    f"{', '.join(allowed)}. Delete it."
                )
            if config is not decoder:  # the decoder would miss it
                raise ValueError(f'On a multimodal model, set config.fewkeys = {{"{name}": ...}}, not config.{name}.')
            if budget.setdefault(name, copy.deepcopy(value := vars(config)[name])) != value:
                raise ValueError(f"config.{name} is {value!r}, but config.fewkeys has {budget[name]!r}. Keep one.")
    return budget


def frozen_budget(config_class: type[TrainingFreeConfig], source: PreTrainedConfig) -> dict[str, Any]:
    """With every field spelt out, so that a checkpoint does not depend on a later release's defaults."""
    settings = mechanism_config(config_class, source)
    return {name: copy.copy(getattr(settings, name)) for name in config_class.budget_fields}


@functools.lru_cache(64)
def _added_settings(config_class: Any, family: Any, names: tuple[str, ...]) -> list[str]:
    """The names that the family does not declare, and that are or resemble a mechanism's."""
    ours = {name for cls in TopKConfig.__subclasses__() for name in cls.budget_fields if name.count("_") > 1}
    ours |= {"sparse_topk", "attention_backend", *config_class.__annotations__, *config_class.budget_fields}
    added = [name for name in names if not hasattr(family, name) and name not in (*LAYER_FIELDS, "fewkeys")]
    return [name for name in added if name.startswith("nsa_") or difflib.get_close_matches(name, ours, cutoff=0.9)]


def mechanism_config(config_class: type[FewKeysConfig], config: PreTrainedConfig) -> FewKeysConfig:
    """The settings that a model attends by: its own config, or for a stock model the defaults under its budget."""
    if not is_stock(config):
        return config
    if not issubclass(config_class, TrainingFreeConfig):
        name = config_class.mechanism
        raise ValueError(
            f"{name} needs weights that a {config.model_type} model does not have. "
            f'Convert it instead: fewkeys.convert(model_or_id, "{name}", data=texts).'
        )
    windows = sliding_windows(decoder := config.get_text_config(decoder=True))
    if config_class.mechanism in (vars(decoder).get("layer_types") or ()):
        raise ValueError("config.layer_types describes the model's own layers. Put yours in config.fewkeys.")
    backbone = {"num_hidden_layers": len(windows), "dense_windows": windows}
    budget = stock_budget(config_class, config)
    if isinstance(kinds := budget.get("layer_types"), list | tuple) and len(kinds) == len(windows):
        # A layer without attention may go by its own type, as in the model's list.
        pairs = zip(kinds, layer_types(decoder), strict=True)
        budget["layer_types"] = [config_class.mechanism if x == own not in ATTENTION_LAYERS else x for x, own in pairs]
    key = repr((backbone, config_class.pretrained_defaults, budget))
    if (settings := _SETTINGS.get((config_class, key))) is None:  # every forward asks, and a config is slow to build
        settings = _SETTINGS[config_class, key] = config_class.for_pretrained(backbone, budget)
    return settings


_SETTINGS: dict[tuple[type, str], FewKeysConfig] = {}
