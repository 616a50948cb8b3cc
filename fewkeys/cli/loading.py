"""Opens the model that the arguments name, by whichever route serves it."""

import argparse

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..configuration.stock import is_stock
from ..conversion import convert
from ..conversion.config import converted_config
from ..conversion.families import obstacle_to_backbone
from ..modeling.linear import makes_up_for_avx2
from ..modeling.mechanisms import is_converted, is_training_free, saved_mechanism
from ..utils.adapters import is_adapter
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
        self.dtype = self.stock_dtype = arguments.dtype or default_dtype(self.device, self.config.dtype)
        # Other families may multiply outside nn.Linear, as fused experts do.
        has_only_linear = not (is_stock(self.config) and obstacle_to_backbone(self.config))
        if not arguments.dtype and self.config.dtype == torch.bfloat16 and has_only_linear and makes_up_for_avx2():
            self.dtype = "auto"
        self.is_dense = not is_converted(self.config)
        self.mechanism = arguments.attention or saved_mechanism(self.config) or "nsa"
        if self.fields.keys() - {"cache_dtype"} and not self.is_dense:
            raise ValueError(
                f"{self.name} is a fewkeys model, and runs with its saved settings. Leave out --set, or set only "
                "cache_dtype."
            )

    def sparse_config(self) -> PreTrainedConfig:
        return converted_config(self.config, self.mechanism, self.fields) if self.is_dense else self.config

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.tokenizer_name)

    def sparse_model(self) -> PreTrainedModel:
        if self.is_dense and not is_training_free(self.mechanism):
            raise ValueError(
                f"{self.mechanism} has weights that must be fitted to text. Run `fewkeys convert` with --data first, "
                "and name its output as MODEL."
            )
        if self.is_dense and is_adapter(self.name) and getattr(self.config, "quantization_config", None):
            # This adapter stays beside the weights, where `convert` would refuse it.
            return load_whole(self.name, dtype=self.dtype, config=self.sparse_config()).to(self.device)
        if self.is_dense:
            return convert(self.name, self.mechanism, dtype=self.dtype, device=self.device, **self.fields)
        model = load_whole(self.name, dtype=self.dtype, attn_implementation=self.mechanism).to(self.device)
        if self.fields:
            model.config.fewkeys = (model.config.fewkeys or {}) | self.fields
        return model

    def stock_model(self) -> PreTrainedModel:
        """With transformers' default attention, which is SDPA wherever the family has it."""
        return load_whole(self.name, dtype=self.stock_dtype).to(self.device)
