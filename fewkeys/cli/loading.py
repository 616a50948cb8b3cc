"""Opens the model that the arguments name, by whichever route serves it."""

import argparse

import torch
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..configuration.base import FewKeysConfig
from ..conversion import convert, obstacle_to_conversion
from ..conversion.config import converted_config, saved_mechanism
from ..modeling.mechanisms import own_budget
from ..utils.devices import is_slow
from ..utils.loading import config_of, load_tokenizer, load_whole
from .options import config_fields


def default_dtype(device: torch.device, stored: torch.dtype | None) -> str:
    return "float32" if is_slow(stored or torch.float16, device) else "auto"  # an unstated type may be any


class Checkpoint:
    """MODEL's config, with the mechanism and settings that the arguments choose. Weights are read on demand."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.name, self.device, self.fields = arguments.model, arguments.device, config_fields(arguments, convert)
        self.tokenizer_name = arguments.tokenizer or self.name
        self.config = config_of(self.name)
        self.dtype = arguments.dtype or default_dtype(self.device, self.config.dtype)
        self.is_stock = not isinstance(self.config, FewKeysConfig)
        self.mechanism = arguments.attention or saved_mechanism(self.config) or "nsa"
        if self.fields and not self.is_stock:
            raise ValueError(f"{self.name} is a fewkeys model, and runs with its saved settings. Leave out --set.")
        self.converts = self.is_stock and not obstacle_to_conversion(self.config)

    def positions(self) -> int | None:
        """The most tokens that the sparse model reads, after --set."""
        config = converted_config(self.config, self.mechanism, self.fields) if self.converts else self.config
        if self.is_stock and not self.converts and "max_position_embeddings" in self.fields:
            raise ValueError("--set max_position_embeddings needs a model that `fewkeys convert` takes. Leave it out.")
        return getattr(config.get_text_config(), "max_position_embeddings", None)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.tokenizer_name)

    def sparse_model(self) -> PreTrainedModel:
        if self.converts:
            return convert(self.name, self.mechanism, dtype=self.dtype, device=self.device, **self.fields)
        config = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        config.fewkeys = own_budget(self.mechanism, config) | self.fields
        return load_whole(self.name, config=config, dtype=self.dtype, attn_implementation=self.mechanism).to(
            self.device
        )

    def stock_model(self) -> PreTrainedModel:
        """With transformers' default attention, which is SDPA wherever the family has it."""
        return load_whole(self.name, dtype=self.dtype).to(self.device)
