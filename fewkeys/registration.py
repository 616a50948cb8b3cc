"""Makes transformers and our commands aware of a mechanism."""

import functools
from typing import Any

from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from .configuration.stock import BUDGET, is_stock
from .integrations.hub.adapter import track_stock_model
from .modeling.causal_lm import FewKeysForCausalLM
from .modeling.mechanisms import MECHANISMS
from .stock.attention import stock_attention
from .stock.mask import stock_mask
from .stock.model import set_cache_class
from .stock.support import check_model


def register_mechanism(model_class: type[FewKeysForCausalLM]) -> None:
    """Registers the Auto classes and the `attn_implementation` name, and lets `convert` and the commands take it."""
    config_class, name = model_class.config_class, model_class.config_class.mechanism
    taken = (
        MECHANISMS[name].__qualname__ != model_class.__qualname__
        if name in MECHANISMS
        else name in AttentionInterface()
    )
    if taken or name == "eager" or any(word in name for word in ("flash", "sdpa", "flex_attention")):
        raise ValueError(f'The name "{name}" is taken, or has a meaning of its own in transformers. Choose another.')
    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    AutoModel.register(config_class, model_class.model_class, exist_ok=True)
    AutoModelForCausalLM.register(config_class, model_class, exist_ok=True)
    AttentionInterface.register(name, functools.partial(stock_attention, model_class.model_class))
    AttentionMaskInterface.register(name, stock_mask)
    MECHANISMS[name] = model_class


def patch_transformers() -> None:
    """A registered name can neither refuse a model nor give it a cache, so this wraps the two methods that set names."""
    vet, switch = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.set_attn_implementation

    @functools.wraps(vet)
    def vet_ours_too(self: PreTrainedModel, requested: str | None, is_init_check: bool = False) -> str:
        if is_init_check and is_stock(self.config):
            if requested in MECHANISMS:
                self.config._attn_implementation = _for_decoder(self.config, requested, None)
            _attach(self, _decoder_attention(self))
        return vet(self, requested, is_init_check)

    @functools.wraps(switch)
    def switch_ours_too(self: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        is_name = isinstance(attn_implementation, str)
        name = attn_implementation if is_name else attn_implementation.get("text_config", attn_implementation.get(""))
        if name in MECHANISMS and is_stock(self.config):
            check_model(MECHANISMS[name].config_class, self)
            if is_name:
                attn_implementation = _for_decoder(self.config, name, "unchanged")
        switch(self, attn_implementation, *args, **kwargs)
        for model in self.modules():
            if isinstance(model, PreTrainedModel) and is_stock(model.config):
                _attach(model, _decoder_attention(model))

    PreTrainedModel.get_correct_attn_implementation = vet_ours_too
    PreTrainedModel.set_attn_implementation = switch_ours_too
    PreTrainedConfig.fewkeys = BUDGET


def _decoder_attention(model: PreTrainedModel) -> str | None:
    return (getattr(model.config, "text_config", None) or model.config)._attn_implementation


def _for_decoder(config: PreTrainedConfig, name: str, encoders: str | None) -> dict[str, Any]:
    """On a multimodal model, our name means its decoder. The encoders get their default, or stay unchanged."""
    others = {} if encoders else {key: None for key in config.sub_configs}
    return others | {"": name, "text_config": name}


def _attach(model: PreTrainedModel, name: str | None) -> None:
    if name not in MECHANISMS:
        if "provenance" in vars(model):  # the stock class reads its name from this entry
            vars(model)["name_or_path"] = model.provenance.stored_name
        return set_cache_class(model, None)
    check_model(MECHANISMS[name].config_class, model)
    set_cache_class(model, MECHANISMS[name].cache_class)
    track_stock_model(model, name)
