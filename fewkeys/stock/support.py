"""Which stock models we can serve."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel

from ..configuration.base import FewKeysConfig
from ..configuration.stock import ATTENTION_LAYERS, RECURRENT_LAYERS, layer_types, mechanism_config, warn_if_all_sliding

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


def refusal(cause: str) -> ValueError:
    return ValueError(
        f'Sparse attention cannot serve this model: it {cause}. Leave attn_implementation unset, or use "eager".'
    )


def check_model(config_class: type[FewKeysConfig], model: PreTrainedModel) -> None:
    """Raises at load for what can be told from the model's class and config. Its layers may not exist yet."""
    config = model.config.get_text_config(decoder=True)
    source = _source_of(type(model))
    if config is model.config and (not model._can_set_attn_implementation() or "_ATTENTION_CLASSES[" in source):
        raise refusal("does not use transformers' attention interface")
    if model.config.is_encoder_decoder or not getattr(config, "is_causal", True):
        raise refusal("is not a causal decoder")
    kinds = set(layer_types(config))
    if others := [kind for kind in kinds - ATTENTION_LAYERS - RECURRENT_LAYERS if kind.endswith("_attention")]:
        raise refusal(f"has {min(others)} layers, whose masks are neither causal nor sliding")
    if not kinds & ATTENTION_LAYERS:
        raise refusal("has no attention layers")
    if getattr(config, "attn_logit_softcapping", None):
        raise refusal(_UNSUPPORTED["softcap"])
    if getattr(config, "alibi", False):
        raise refusal(_UNSUPPORTED["alibi"])
    if "s_aux=self.sinks" in source:  # no config field tells
        raise refusal(_UNSUPPORTED["s_aux"])
    warn_if_all_sliding(mechanism_config(config_class, model.config).dense_windows)


def check_call(module: Any, keywords: Mapping[str, Any]) -> None:
    """Raises for what shows only when a layer calls its attention function."""
    for keyword, cause in _UNSUPPORTED.items():
        if keywords.get(keyword) is not None and keywords[keyword] is not False:
            raise refusal(cause)
    if keywords.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise refusal("is not a causal decoder")


def _source_of(model_class: type) -> str:
    try:
        return inspect.getsource(sys.modules[model_class.__module__])
    except (OSError, TypeError):  # defined in a notebook, say
        return ""
