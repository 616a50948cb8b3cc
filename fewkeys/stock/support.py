"""Which stock models we can serve."""

import inspect
import re
import sys
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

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
    family, source = _family_of(type(model))
    has_own_table = re.search(r"(?<!VISION)_ATTENTION_CLASSES\[", source)  # of classes by name, which lacks ours
    if config is model.config and (has_own_table or not family._can_set_attn_implementation()):
        raise refusal("does not use transformers' attention interface")
    if model.config.is_encoder_decoder or not getattr(config, "is_causal", True):
        raise refusal("is not a causal decoder")
    if not hasattr(config, "num_hidden_layers"):
        raise refusal("is not one stack of decoder layers")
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


def check_layers(model: PreTrainedModel, name: str) -> None:
    """Raises for a built language model that would stay dense, as its layers follow other configs or none."""
    layers = (x for x in model.modules() if hasattr(x, "layer_idx") and not isinstance(x, PreTrainedModel))
    names = (getattr(getattr(layer, "config", None), "_attn_implementation", None) for layer in layers)
    if model.can_generate() and name not in names:
        raise refusal("has no numbered attention layers that follow its config or its text_config")


def check_call(module: Any, keywords: Mapping[str, Any]) -> None:
    """Raises for what shows only when a model or one of its layers is called."""
    for keyword, value in keywords.items():
        if keyword in _UNSUPPORTED and value is not None and value is not False:
            raise refusal(_UNSUPPORTED[keyword])
    if keywords.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise refusal("is not a causal decoder")


def drop_image_marks(config: PreTrainedConfig, inputs: dict[str, Any]) -> None:
    """Gemma's processors mark image tokens even in plain text, and any marks bring a mask that we cannot read."""
    if config.model_type == "gemma3":
        marks = inputs.pop("token_type_ids", None)
    elif getattr(getattr(config, "text_config", None), "use_bidirectional_attention", None) == "vision":  # Gemma 4
        marks = inputs.pop("mm_token_type_ids", None)
    else:
        return
    if marks is not None and ((marks == 1) | (marks == 2)).any():  # images and video
        raise refusal("lets the tokens of an image see each other")


def _family_of(model_class: type[PreTrainedModel]) -> tuple[type[PreTrainedModel], str]:
    """The class from whose file the layers come, and that file's text. A user's subclass counts as its parent."""
    classes = [x for x in model_class.__mro__ if issubclass(x, PreTrainedModel)]
    family = next((x for x in classes if x.__module__.startswith("transformers.models.")), model_class)
    try:
        return family, inspect.getsource(sys.modules[family.__module__])
    except KeyError, OSError, TypeError:  # defined in a notebook, say
        return family, ""
