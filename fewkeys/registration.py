"""Makes transformers and our commands aware of a mechanism."""

import transformers
from transformers import AttentionInterface, AutoConfig, AutoModel

from .conversion.fitting import RECIPES
from .conversion.job import Recipe
from .integrations.hub.code import heads_beside
from .modeling.causal_lm import FewKeysForCausalLM
from .modeling.mechanisms import MECHANISMS
from .stock.registration import register_name


def register_mechanism(model_class: type[FewKeysForCausalLM], recipe: Recipe | None = None) -> None:
    """Registers the Auto classes and the `attn_implementation` name, and lets `convert` and the commands take it.

    `recipe` says how `convert` fits the mechanism to data.
    """
    config_class, name = model_class.config_class, model_class.config_class.mechanism
    if name in MECHANISMS:  # a notebook may define the same class again
        is_taken = MECHANISMS[name].__qualname__ != model_class.__qualname__
    else:  # a checkpoint's copy of this code may have registered it
        function = AttentionInterface().get(name)
        is_taken = function is not None and getattr(function, "func", function).__name__ != "stock_attention"
    if is_taken or name == "eager" or any(word in name for word in ("flash", "sdpa", "flex_attention")):
        raise ValueError(f'The name "{name}" is taken, or has a meaning of its own in transformers. Choose another.')
    if any(x.config_class.model_type == config_class.model_type for other, x in MECHANISMS.items() if other != name):
        raise ValueError(f'The model_type "{config_class.model_type}" is taken. Give {config_class.__name__} its own.')
    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    AutoModel.register(config_class, model_class.model_class, exist_ok=True)
    for auto_class, with_head in (heads_beside(model_class) | {"AutoModelForCausalLM": model_class}).items():
        getattr(transformers, auto_class).register(config_class, with_head, exist_ok=True)
    register_name(model_class.model_class)
    MECHANISMS[name] = model_class
    if recipe is not None:
        RECIPES[name] = recipe
