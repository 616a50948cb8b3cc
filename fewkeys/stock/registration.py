"""Lets transformers' own models take a mechanism's name as their `attn_implementation`.

A checkpoint's copy of this file may run beside the package's. Each acts only for the names that it registered last.
"""

import functools
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, PreTrainedConfig, PreTrainedModel

from ..configuration.stock import BUDGET, converted_mechanism, is_stock
from ..integrations.hub.adapter import track_stock_model
from ..modeling.backbone import FewKeysModel
from .attention import stock_attention
from .mask import stock_mask
from .model import StockModelMixin, set_mechanism
from .saving import NEEDS_OUR_CODE
from .support import check_layers, check_model


def register_name(mechanism: type[FewKeysModel]) -> None:
    _patch_transformers()
    AttentionInterface.register(mechanism.config_class.mechanism, functools.partial(stock_attention, mechanism))
    AttentionMaskInterface.register(mechanism.config_class.mechanism, stock_mask)


class ConvertedConfig:
    """What a converted stock model's auto_map names as its config class.

    Loading that runs the checkpoint's code, which registers the name. From then on it is an ordinary checkpoint.
    """

    def __init__(self, mechanism: type[FewKeysModel]) -> None:
        _patch_transformers()  # the name may have been registered by the code of an older checkpoint
        if mechanism.config_class.mechanism not in AttentionInterface():  # an imported package wins
            register_name(mechanism)

    def register_for_auto_class(self) -> None:
        pass

    def from_pretrained(self, name: str, **options: Any) -> PreTrainedConfig:
        return AutoConfig.from_pretrained(name, **options | {"trust_remote_code": False})


def _mechanism(name: object) -> type[FewKeysModel] | None:
    function: Any = AttentionInterface().get(name)
    return function.args[0] if getattr(function, "func", None) is stock_attention else None


@functools.cache
def _patch_transformers() -> None:
    """A registered name can neither refuse a model nor give it a cache, so this wraps the methods that set names."""
    vet, switch = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.set_attn_implementation

    @functools.wraps(vet)
    def vet_ours_too(self: PreTrainedModel, requested: str | None, is_init_check: bool = False) -> str:
        if is_init_check and is_stock(self.config):
            if self.config._experts_implementation == NEEDS_OUR_CODE:
                self.config._experts_implementation = None
            requested = _unless_converted(self.config, requested)
            if _mechanism(requested):
                # The name has spread to the encoders, which get their default instead.
                parts = {key: getattr(self.config, key, None) for key in self.config.sub_configs}
                encoders = {key: None for key, x in parts.items() if x and x._attn_implementation == requested}
                names = encoders | {"": requested, "text_config": requested}
                self.config._attn_implementation = names if parts else requested  # HRM's config takes no dict
            _attach(self)
        return vet(self, requested, is_init_check)

    @functools.wraps(switch)
    def switch_ours_too(self: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        names = {"": attn_implementation} if isinstance(attn_implementation, str) else attn_implementation
        name = names.get("text_config", names.get(""))
        if is_stock(self.config) and (mechanism := _mechanism(name := _unless_converted(self.config, name))):
            check_model(mechanism.config_class, self)
            before = {"": self.config._attn_implementation, "text_config": _decoder_name(self)}
            switch(self, names | {"": name, "text_config": name}, *args, **kwargs)
            try:
                check_layers(self, mechanism.config_class.mechanism)
            except ValueError:
                switch(self, before, *args, **kwargs)
                raise
        else:
            switch(self, attn_implementation, *args, **kwargs)
        for model in self.modules():
            if isinstance(model, PreTrainedModel) and is_stock(model.config):
                _attach(model)

    PreTrainedModel.get_correct_attn_implementation = vet_ours_too
    PreTrainedModel.set_attn_implementation = switch_ours_too
    PreTrainedConfig.fewkeys = BUDGET


def _unless_converted(config: PreTrainedConfig, requested: str | None) -> str | None:
    """As on our own classes, "sdpa" and no name mean a converted model's mechanism: many tools pass them unasked."""
    if (mechanism := converted_mechanism(config)) and requested not in (None, "sdpa", mechanism):
        raise ValueError(
            f'This model was converted to {mechanism}, so it cannot attend by "{requested}". Leave '
            "attn_implementation unset, or load its source."
        )
    return mechanism or requested


def _decoder_name(model: PreTrainedModel) -> str:
    return (getattr(model.config, "text_config", None) or model.config)._attn_implementation


def _attach(model: PreTrainedModel) -> None:
    if mechanism := _mechanism(name := _decoder_name(model)):
        check_model(mechanism.config_class, model)
        set_mechanism(model, mechanism)
        track_stock_model(model, name)
    elif isinstance(model, StockModelMixin):
        if "provenance" in vars(model):  # the stock class reads its name from this entry
            vars(model)["name_or_path"] = vars(model)["provenance"].stored_name
        set_mechanism(model, None)
