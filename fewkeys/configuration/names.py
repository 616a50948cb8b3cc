"""Tells a misspelt setting from the keys that transformers and other tools add to a config, which stay legal."""

import difflib
import functools
import re
from dataclasses import fields
from typing import Any

# A key with one of these words can hardly be about anything but the attention or the model's shape.
_OUR_WORDS = re.compile(
    r"(^|_)(nsa|mosrah|fewkeys|top_?k|windows?|budget|sinks?|blocks?|sparse|sparsity|select(ed)?|compress|summaries"
    r"|gate|routing|router|ternary|slots?|scope|kv|heads?|layers?|memory_(tokens|size|bias))(_|$)"
)
_TRANSFORMERS_OWN = {"pruned_heads", "per_layer_config", "top_k", "rope_theta", "num_nextn_predict_layers"}


@functools.cache
def looks_like_a_setting(name: str, config_class: Any) -> bool:
    """Whether `name`, which the class does not have, was probably meant as one of its fields."""
    if name.startswith("_") or name in _TRANSFORMERS_OWN or hasattr(config_class, name):
        return False
    own = [field.name for field in fields(config_class)]
    return bool(_OUR_WORDS.search(name.lower()) or difflib.get_close_matches(name.lower(), own, cutoff=0.85))
