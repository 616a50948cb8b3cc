"""Tells a misspelt setting from the keys that transformers and other tools add to a config, which stay legal."""

import difflib
import functools
import re
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig

# A key with one of these words can hardly be about anything but our attention.
_OUR_WORDS = re.compile(r"(^|_)(nsa|mosrah|fewkeys|top_?k|windows?|budget|sinks?|sparse|summaries|ternary)(_|$)")
# Other tools use these too, as in medusa_num_heads, so they count only among each other and the fillers.
_SHAPE_WORDS = {
    *("block", "select", "selected", "compress", "compression", "gate", "routing", "router", "slot", "scope", "kv"),
    *("head", "layer", "memory", "sparsity", "index", "local", "recent"),
}
_FILLERS = {
    *("n", "num", "number", "of", "per", "count", "size", "dim", "length", "len", "k", "ratio", "stride", "freq"),
    *("type", "mode", "use", "hidden", "attention", "attn", "query", "key", "value", "token", "share", "group"),
}
_TRANSFORMERS_OWN = {"pruned_heads", "per_layer_config", "top_k", "rope_theta", "rope_scaling"}


@functools.cache
def looks_like_a_setting(name: str, config_class: Any) -> bool:
    """Whether `name`, which the class does not have, was probably meant as a field of this or another mechanism."""
    if name.startswith("_") or name in _TRANSFORMERS_OWN or hasattr(config_class, name):
        return False
    root = [cls for cls in config_class.__mro__ if hasattr(cls, "cache_fields")][-1]
    known = {field.name for cls in _family(root) for field in fields(cls)}
    known -= {field.name for field in fields(PreTrainedConfig)}
    if _OUR_WORDS.search(name := name.lower()) or difflib.get_close_matches(name, known, cutoff=0.85):
        return True
    words = {re.sub(r"(?<!s)s$", "", word) for word in name.split("_")}  # in the singular
    return bool(words & _SHAPE_WORDS) and words <= _SHAPE_WORDS | _FILLERS


def _family(cls: Any) -> Iterator[Any]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _family(subclass)
