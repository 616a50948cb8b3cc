"""Saves a converted stock model with its budget and the code that makes it sparse."""

from pathlib import Path
from typing import Any, ClassVar, Self

import transformers
from torch import Tensor

from ..configuration.stock import frozen_budget
from ..integrations.hub.code import CheckpointCode, is_ours, stock_code
from ..integrations.hub.model import PortableSaving
from ..modeling.backbone import FewKeysModel

# transformers refuses this `experts_implementation`, and quotes it. Our code clears it when the model is built.
NEEDS_OUR_CODE = "this sparse model needs import fewkeys, or an Auto class with trust_remote_code=True"


class ConvertedStockSaving(PortableSaving):
    mechanism_class: ClassVar[type[FewKeysModel]]
    stock_class: ClassVar[type]

    @property
    def attention_settings(self) -> tuple[str, dict[str, Any]]:
        config_class = self.mechanism_class.config_class
        return config_class.mechanism, frozen_budget(config_class, self.config)

    def train(self, mode: bool = True) -> Self:
        self.provenance.sample_weights()  # `from_pretrained` ends with `eval()`
        return super().train(mode)

    def _checkpoint_code(self) -> CheckpointCode | None:
        is_transformers = getattr(transformers, self.stock_class.__name__, None) is self.stock_class
        return stock_code(self.mechanism_class) if is_transformers and is_ours(self.mechanism_class) else None

    def _write(self, folder: Path, state_dict: dict[str, Tensor] | None, options: dict[str, Any]) -> list[str]:
        if self._checkpoint_code():  # Phi-3's config, for one, names code that is not saved and was not run
            self.config.auto_map = {}
        budget = self.config.fewkeys
        # With the name in config.json, a loader that lacks our code refuses the model, and does not make it dense.
        self.config.attn_implementation, self.config.fewkeys = self.attention_settings
        # A loader may replace that name, as the server does, or read only a multimodal model's text_config.
        guarded: list[Any] = [vars(self.config), vars(self.config.get_text_config(decoder=True))]
        for fields in guarded:
            fields["experts_implementation"] = NEEDS_OUR_CODE
        try:
            return super()._write(folder, state_dict, options)
        finally:
            self.config.fewkeys = budget
            del self.config.attn_implementation
            for fields in guarded:
                fields.pop("experts_implementation", None)
