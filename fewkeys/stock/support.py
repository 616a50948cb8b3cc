"""Which stock models we can serve, and with which settings."""

import copy
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from ..configuration.base import FewKeysConfig
from ..configuration.pretrained import PRETRAINED_DEFAULTS, pretrained_config, source_windows, warn_if_all_sliding

# The settings that need no new weights and no cache of our own.
_SETTINGS = {
    "nsa": ("compress_block_size", "select_block_size", "nsa_select_topk", "sliding_window_size", "read_summaries"),
    "memory_sparse": ("sparse_topk", "recent_window_size", "index_topk_freq", "index_topk_pattern", "index_scope"),
}
# Keywords by which a layer asks for something that the primitives don't do.
_UNSUPPORTED = {
    "softcap": "soft-caps its attention logits",
    "s_aux": "has learned attention sinks",
    "sinks": "has learned attention sinks",
    "position_bias": "adds a bias to its attention logits",
    "alibi": "adds a bias to its attention logits",
    "indices": "selects its own keys",
    "block_indices": "selects its own keys",
    "output_attentions": "was asked for attention weights, which are never formed",
}
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv"}  # these never call us


def _decoders_fields(config: PreTrainedConfig) -> dict[str, Any]:
    return vars(config.get_text_config(decoder=True))


# `config.fewkeys`. The layers of a multimodal model see only its text config, so the value is kept there.
BUDGET = property(
    lambda config: _decoders_fields(config).get("fewkeys"),
    lambda config, budget: _decoders_fields(config).update(fewkeys=budget),
)


def refusal(cause: str) -> ValueError:
    return ValueError(
        f'Sparse attention cannot serve this model: it {cause}. Leave attn_implementation unset, or use "eager".'
    )


def stock_settings(name: str, source: PreTrainedConfig) -> FewKeysConfig:
    """Our config for a stock model: the pretrained defaults, changed by the dict `source.fewkeys`."""
    overrides, allowed = source.fewkeys or {}, (*_SETTINGS[name], "attention_backend")
    if not isinstance(overrides, dict) or overrides.keys() - set(allowed):
        raise ValueError(
            f"config.fewkeys must be a dict with some of {', '.join(allowed)}, but is {overrides!r}. "
            "Other settings need fewkeys.convert."
        )
    depth = source.num_hidden_layers
    # Which layers are sparse, and so where a pattern must have its first F, shows only as they run.
    return pretrained_config(name, {"num_hidden_layers": depth, "dense_windows": [1] * depth}, overrides)


def own_budget(name: str, source: PreTrainedConfig) -> dict[str, Any]:
    """A copy of what `source.fewkeys` sets for this mechanism."""
    return {
        field: copy.copy(value) for field, value in (source.fewkeys or {}).items() if field in _SETTINGS.get(name, ())
    }


def check_model(name: str, model: PreTrainedModel) -> None:
    """Raises at load for what can be told from the model's class and config. Its layers don't exist yet."""
    if name not in PRETRAINED_DEFAULTS:
        raise ValueError(
            f'attn_implementation="{name}" needs weights that a {type(model).__name__} does not have. '
            f'Convert it instead: fewkeys.convert(model_or_id, "{name}", data=texts).'
        )
    if not model._can_set_attn_implementation():
        raise refusal("does not use transformers' attention interface")
    if model.config.is_encoder_decoder or not getattr(model.config, "is_causal", True):
        raise refusal("is not a causal decoder")
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or _PLAIN_LAYERS) - _RECURRENT_LAYERS
    if not kinds:
        raise refusal("has no attention layers")
    if others := [kind for kind in kinds - _PLAIN_LAYERS if kind.endswith("_attention")]:
        raise refusal(f"has {min(others)} layers, whose masks are neither causal nor sliding")
    if getattr(config, "attn_logit_softcapping", None):
        raise refusal(_UNSUPPORTED["softcap"])
    if getattr(config, "alibi", False):
        raise refusal(_UNSUPPORTED["alibi"])
    if "s_aux=self.sinks" in _source_of(type(model)):  # no config field tells
        raise refusal(_UNSUPPORTED["s_aux"])
    stock_settings(name, config)
    warn_if_all_sliding(source_windows(config))


def check_call(module: Any, keywords: Mapping[str, Any]) -> None:
    """Raises for what shows only when a layer calls its attention function."""
    for keyword, cause in _UNSUPPORTED.items():
        if keywords.get(keyword) is not None and keywords[keyword] is not False:
            raise refusal(cause)
    if keywords.get("dense_prompt"):
        raise ValueError('dense_prompt needs a converted model. Call fewkeys.convert, or set this one to "sdpa".')
    if keywords.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise refusal("is not a causal decoder")


def _source_of(model_class: type) -> str:
    try:
        return inspect.getsource(sys.modules[model_class.__module__])
    except (OSError, TypeError):  # defined in a notebook, say
        return ""
