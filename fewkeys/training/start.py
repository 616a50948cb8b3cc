"""The model that a run starts from."""

import copy
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..configuration.base import FewKeysConfig
from ..configuration.pretrained import PRETRAINED_DEFAULTS
from ..conversion import convert, obstacle_to_conversion
from ..conversion.config import converted_config
from ..data.tokens import check_vocabulary
from ..registration import MODELS
from ..utils.loading import config_of, load_whole

ModelSource: TypeAlias = str | os.PathLike[str] | PreTrainedModel


class Start:
    """Checks the request at once. The weights, which may take long, come from `model`."""

    def __init__(
        self,
        source: ModelSource | None,
        mechanism: str | None,
        fields: Mapping[str, Any],
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        self.source, self.fields, self.tokenizer = source, dict(fields), tokenizer
        given = None if source is None else config_of(source)
        self.is_stock = given is not None and not isinstance(given, FewKeysConfig)
        self.mechanism = mechanism or ("nsa" if self.is_stock else getattr(given, "mechanism", ""))
        if self.mechanism not in MODELS:
            raise ValueError(f"Choose the attention with --attention: {', '.join(MODELS)}.")
        self.is_fitted = self.is_stock and self.mechanism not in PRETRAINED_DEFAULTS
        self.config = self._config(given)
        check_vocabulary(len(tokenizer) - 1, self.config)

    def model(self, texts: Any, length: int | None, device: torch.device) -> PreTrainedModel:
        """In float32: most steps are smaller than the spacing of half-precision weights, and would be lost."""
        if self.source is None:
            return MODELS[self.mechanism](self.config).float()
        if self.is_fitted:
            fitting = {"data": texts, "tokenizer": self.tokenizer, "length": length, "device": device}
            return convert(self.source, self.mechanism, dtype="float32", **fitting, **self.fields)
        if self.is_stock:
            return convert(self.source, self.mechanism, dtype="float32", **self.fields)
        model = self.source if isinstance(self.source, torch.nn.Module) else load_whole(self.source, dtype="float32")
        return self._with_new_settings(model) if self.fields else model.float()

    def _config(self, given: Any) -> FewKeysConfig:
        config_class = MODELS[self.mechanism].config_class
        config_class.refuse_unknown(self.fields)
        if given is None:
            # No pad_token_id: where it is also the end token, it would freeze that token's embedding.
            ids = {"bos_token_id": self.tokenizer.bos_token_id, "eos_token_id": self.tokenizer.eos_token_id}
            return config_class(**{"vocab_size": len(self.tokenizer), **ids, **self.fields})
        if self.is_stock:
            if obstacle := obstacle_to_conversion(given):
                raise ValueError(f"Training starts by converting the model, and convert {obstacle}.")
            return converted_config(given, self.mechanism, self.fields)
        if given.mechanism != self.mechanism:
            raise ValueError(
                f"This is a {given.mechanism} model, which cannot become {self.mechanism}. Start from its source."
            )
        config = copy.deepcopy(given)
        config.update(self.fields)
        config.check_fields()
        return config

    def _with_new_settings(self, old: PreTrainedModel) -> PreTrainedModel:
        """Settings may change, and memory slots may be added, but every trained weight stays."""
        model = MODELS[self.mechanism](self.config).float()
        before, after = ({name: x.shape for name, x in m.state_dict().items()} for m in (old, model))
        changed = [name for name in before if after.get(name) != before[name]]
        if changed := changed or [name for name in after if name not in before and ".memory_" not in name]:
            raise ValueError(f"Setting {', '.join(self.fields)} would change or add weights, such as {changed[0]}.")
        if self.config.tie_word_embeddings and not old.config.tie_word_embeddings:
            raise ValueError("Setting tie_word_embeddings would drop the trained lm_head.weight.")
        model.load_state_dict(old.state_dict(), strict=False)
        model.generation_config = old.generation_config
        return model
