"""The model that a run starts from, and its teacher."""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..configuration.stock import is_stock, mark_converted
from ..conversion import convert
from ..conversion.config import converted_config
from ..conversion.families import LLAMA_LIKE
from ..data.tokens import check_vocabulary
from ..integrations.hub.card import source_metadata
from ..modeling.mechanisms import (
    MECHANISMS,
    is_converted,
    is_training_free,
    mechanism_of,
    own_budget,
    saved_mechanism,
    set_budget,
    settings_of,
)
from ..utils.adapters import base_of, has_adapter, is_adapter
from ..utils.loading import (
    auto_class,
    cast_weights,
    config_of,
    inherited_generation_config,
    load_adapter,
    load_tokenizer,
    load_whole,
)

type ModelSource = str | os.PathLike[str] | PreTrainedModel


class InitialModel:
    """Checks the source and its settings at once. The weights, which may take long, come from `build`."""

    def __init__(
        self,
        source: ModelSource | None,
        mechanism: str | None,
        fields: Mapping[str, Any],
        tokenizer: PreTrainedTokenizerBase,
        is_frozen: bool = False,
    ) -> None:
        if isinstance(source, torch.nn.Module) and has_adapter(source):
            raise ValueError("This model has an adapter. Pass the adapter's folder, or the base model with lora=True.")
        self.source, self.fields, self.tokenizer, self.is_frozen = source, dict(fields), tokenizer, is_frozen
        given = None if source is None else config_of(source)
        quantization = dict(getattr(given, "quantization_config", None) or {})
        if quantization.get("quant_method") == "bitsandbytes" and not is_frozen:
            raise ValueError("Weights that bitsandbytes has quantised take no steps. Add --lora (lora=True in Python).")
        self.is_dense = given is not None and not is_converted(given)
        self.mechanism = mechanism or ("" if given is None else mechanism_of(given) or saved_mechanism(given) or "nsa")
        if self.mechanism not in MECHANISMS:
            raise ValueError(f"Choose the attention with --attention: {', '.join(MECHANISMS)}.")
        self.is_fitted = self.is_dense and not is_training_free(self.mechanism)
        self.config = self._config(given)
        budget = getattr(MECHANISMS[self.mechanism].config_class, "budget_fields", ())
        # An adapter on the stored weights, in their own architecture, needs no copy of them.
        self.is_as_stored = is_frozen and isinstance(source, str | os.PathLike) and not self.is_fitted
        self.is_as_stored &= self.fields.keys() <= {*budget, "attention_backend", "card_metadata"}
        if self.is_as_stored and self.is_dense:
            self.config = self._stock_config(given)
        elif self.is_as_stored and self.fields and given is not None and not is_stock(given):
            with torch.device("meta"):  # loading would drop the weights that these settings leave unused
                self._check_weights_stay(*(MECHANISMS[self.mechanism](copy.deepcopy(x)) for x in (given, self.config)))
        if source is None:  # a pretrained model's own tokenizer may have more, as Gemma 3's has for images
            check_vocabulary(len(tokenizer) - 1, self.config)

    def dtype(self, computes_in_bfloat16: bool) -> torch.dtype:
        """float32: most steps are smaller than the spacing of half-precision weights, and would be lost.

        Frozen weights take no steps, so they stay in bfloat16 if they are stored and multiplied in it.
        """
        source: Any = base_of(self.source).config if is_adapter(self.source) else self.source  # type: ignore[arg-type]
        if self.is_frozen and getattr(source, "is_quantized", False):
            return source.dtype
        is_changed = self.is_fitted or (is_adapter(self.source) and not self.is_as_stored)
        if is_changed or not (self.is_frozen and computes_in_bfloat16):
            return torch.float32
        stored = source.dtype if isinstance(source, torch.nn.Module) else config_of(source).dtype
        return torch.bfloat16 if stored == torch.bfloat16 else torch.float32

    def build(self, texts: Any, length: int | None, device: torch.device, dtype: torch.dtype) -> Any:
        """A PeftModel where an adapter is to be trained further."""
        source: Any = self.source
        if source is None:
            return MECHANISMS[self.mechanism](self.config).float()
        if self.is_as_stored and is_adapter(source):
            return load_adapter(source, is_trainable=True, config=self.config, dtype=dtype)
        if self.is_as_stored:
            return load_whole(source, config=self.config, dtype=dtype)
        if self.is_fitted:
            fitting = {"data": texts, "tokenizer": self.tokenizer, "length": length, "device": device}
            return convert(source, self.mechanism, dtype=dtype, **fitting, **self.fields)
        if self.is_dense:
            return convert(source, self.mechanism, dtype=dtype, **self.fields)
        model: Any = source if isinstance(source, torch.nn.Module) else load_whole(source, dtype=dtype)
        if has_adapter(model):
            raise ValueError(f"{source} cannot be merged into its base. Train it further with --lora and no --set.")
        if is_stock(model.config):
            model.config.fewkeys = self.config.fewkeys
        elif self.fields:
            return self._with_new_settings(model)
        return cast_weights(model, dtype)

    def resumed(self, checkpoint: os.PathLike[str], dtype: torch.dtype) -> Any:
        if is_adapter(checkpoint) != self.is_frozen:
            raise ValueError(f"{checkpoint} was trained {'without' if self.is_frozen else 'with'} --lora. Do the same.")
        model = load_adapter(checkpoint, True, dtype=dtype) if self.is_frozen else load_whole(checkpoint, dtype=dtype)
        backend = {"attention_backend": settings_of(self.config).attention_backend}  # which no checkpoint holds
        model.config.fewkeys = (model.config.fewkeys or {}) | backend
        return model

    def _stock_config(self, given: Any) -> PreTrainedConfig:
        config, fields = copy.deepcopy(given), dict(self.fields)
        name = base_of(given.name_or_path).config if is_adapter(self.source) else given.name_or_path
        config.card_metadata = source_metadata(name) | (fields.pop("card_metadata", None) or {})
        set_budget(config, own_budget(self.mechanism, given) | fields)
        mark_converted(config, self.mechanism)
        return config

    def _config(self, given: Any) -> PreTrainedConfig:
        config_class = MECHANISMS[self.mechanism].config_class
        config_class.refuse_unknown(self.fields)
        if "dtype" in self.fields:
            raise ValueError("Training keeps the weights in float32. --dtype chooses the type that they are saved in.")
        if given is None:
            # No pad_token_id: where it is also the end token, it would freeze that token's embedding.
            ids = {"bos_token_id": self.tokenizer.bos_token_id, "eos_token_id": self.tokenizer.eos_token_id}
            return config_class(**{"vocab_size": len(self.tokenizer), **ids, **self.fields})
        if self.is_dense:
            return converted_config(given, self.mechanism, self.fields)
        if (own := mechanism_of(given)) != self.mechanism:
            raise ValueError(f"This is a {own} model, which cannot become {self.mechanism}. Start from its source.")
        config = copy.deepcopy(given)
        config.fewkeys = (config.fewkeys or {}) | self.fields
        settings_of(config).check_fields()
        return config

    def _with_new_settings(self, old: PreTrainedModel) -> PreTrainedModel:
        """Settings may change, and memory tokens may be added, but every trained weight stays."""
        model = MECHANISMS[self.mechanism](self.config).float()
        self._check_weights_stay(old, model)
        if self.config.tie_word_embeddings and not old.config.tie_word_embeddings:
            raise ValueError("Setting tie_word_embeddings would drop the trained lm_head.weight.")
        model.load_state_dict(old.state_dict(), strict=False)
        model.generation_config = inherited_generation_config(old, self.config)
        return model

    def _check_weights_stay(self, old: PreTrainedModel, new: PreTrainedModel) -> None:
        before, after = ({name: x.shape for name, x in m.state_dict().items()} for m in (old, new))
        changed = [name for name in before if after.get(name) != before[name]]
        if changed := changed or [name for name in after if name not in before and ".memory_" not in name]:
            raise ValueError(f"Setting {', '.join(self.fields)} would change or add weights, such as {changed[0]}.")


def takes_packed_rows(config: PreTrainedConfig) -> bool:
    """Whether documents that share a row stay apart in this model. Recurrent layers, for one, would mix them."""
    if not is_stock(config) or (config.model_type in LLAMA_LIKE and not is_converted(config)):
        return True
    with torch.device("meta"):
        return getattr(auto_class(config).from_config(copy.deepcopy(config)), "keeps_documents_apart", False)


def check_teacher(teacher: Any, student: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    sizes = [config.get_text_config().vocab_size for config in (config_of(teacher), student)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"The teacher has {sizes[0]:,} tokens and the student {sizes[1]:,}. "
            "Use a teacher with the student's vocabulary."
        )
    theirs = ours = tokenizer.get_vocab()
    if not isinstance(teacher, torch.nn.Module):
        with suppress(ValueError):  # it need not come with a tokenizer
            theirs = load_tokenizer(teacher).get_vocab()
    # An instruction-tuned model may rename a few special tokens.
    if sum(theirs.get(token) != index for token, index in ours.items()) > len(ours) // 100:
        raise ValueError("The teacher's tokenizer is not the student's. Use a teacher with the student's vocabulary.")


def load_teacher(teacher: Any, device: torch.device) -> PreTrainedModel:
    if not isinstance(teacher, torch.nn.Module):
        attention = saved_mechanism(config_of(teacher))
        teacher = load_whole(
            teacher, dtype="float32" if device.type == "cpu" else "auto", attn_implementation=attention
        )
    is_placed = hasattr(teacher, "hf_device_map")  # accelerate would go on sending its inputs to the old devices
    return (teacher if is_placed else teacher.to(device)).eval()
