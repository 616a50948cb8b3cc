"""Opening configs, models and tokenizers that are given by name or as objects."""

import copy
import os
import re
import sys
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ..integrations.hub.naming import tokenizer_place
from .adapters import ADAPTER_CONFIG, LINKED_FROM, base_of, is_adapter, keep_attention, merged, with_adapter


def config_of(source: Any) -> PreTrainedConfig:
    """That of an adapter is its base's, and the attention that the adapter was trained with is part of it for good."""
    if isinstance(source, torch.nn.Module):
        return source.config
    if not is_adapter(source):
        return _stored_config(os.fspath(source))
    base = base_of(source)
    try:
        config, *_ = map(_stored_config, dict.fromkeys(base))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot open {base.weights}, the base of the adapter {source}. Put it back, or name its new place in "
            f"{ADAPTER_CONFIG if base.config == base.weights else os.path.join(base.config, LINKED_FROM)}. ({error})"
        ) from error
    keep_attention(config)
    if not getattr(config, "quantization_config", None):
        config.dtype = torch.float32  # much of an update is smaller than the spacing of half-precision weights
    config.name_or_path = os.fspath(source)
    return config


def _stored_config(name: str) -> PreTrainedConfig:
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise ValueError(f"{name} holds no config.json, so it is no model, or not a finished one.")
    elif os.path.exists(name) or name.startswith(("/", ".")):
        raise ValueError(f"{name} is not a folder. MODEL is a Hub id, or a folder that holds config.json.")
    return AutoConfig.from_pretrained(name, trust_remote_code=False)


def max_positions(config: PreTrainedConfig) -> int:
    """The most tokens that the model reads."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def auto_class(config: PreTrainedConfig) -> Any:
    """A vision-language model keeps its encoder."""
    is_multimodal = "text_config" in config.sub_configs and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM


def cast_weights(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """As `from_pretrained(dtype=...)` would have them. `to` would also round a stock model's RoPE frequencies."""
    if dtype != model.dtype:
        if getattr(model, "is_quantized", False):
            raise ValueError(f"A quantised model cannot become {dtype}. Load it with that dtype, or leave dtype out.")
        kept = getattr(model, "_keep_in_fp32_modules_strict", None) or () if dtype.itemsize < 4 else ()
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and not any(re.search(rf"(^|\.){part}($|\.)", name) for part in kept):
                tensor.data = tensor.data.to(dtype)
    for config in model.config, *(getattr(model.config, name) for name in model.config.sub_configs):
        if config is not None:
            config.dtype = dtype
    _restore_rounded_buffers(model, dtype)
    return model


def _restore_rounded_buffers(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Checkpoints leave these out, so a model that kept them in half precision would differ from its own reload."""
    rounded = {name: x for name, x in model.named_non_persistent_buffers() if x.is_floating_point() and x.itemsize < 4}
    if rounded:
        with init_empty_weights(include_buffers=False):
            fresh = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
        for name, buffer in rounded.items():
            buffer.data = fresh.get_buffer(name).to(buffer.device)


def load_whole(source: str | os.PathLike[str], **options: Any) -> PreTrainedModel:
    """`from_pretrained`, but weights that the checkpoint lacks are an error instead of random.

    An adapter's folder gives its base with the adapter merged in or, where that would change the logits, left in it.
    """
    if is_adapter(source):
        model = merged(load_adapter(source, **options))
        if "provenance" in vars(model):  # the base's name no longer opens as this model
            model.provenance.record(os.fspath(source), None, None)
        return model
    model, report = auto_class(config_of(source)).from_pretrained(
        source, output_loading_info=True, ignore_mismatched_sizes=True, trust_remote_code=False, **options
    )
    if lacking := [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]:
        raise ValueError(f"{source} lacks weights that its config calls for, such as {min(lacking)}.")
    return model


def load_adapter(adapter: str | os.PathLike[str], is_trainable: bool = False, **options: Any) -> Any:
    """The PeftModel in a folder. Further keywords are for its base's `from_pretrained`."""
    base, options = base_of(adapter), {"config": config_of(adapter)} | options
    if base.weights != base.config:
        options["generation_config"] = GenerationConfig.from_pretrained(base.config)
    return with_adapter(load_whole(base.weights, **options), adapter, is_trainable)


def inherited_generation_config(source: PreTrainedModel, config: PreTrainedConfig) -> GenerationConfig:
    """The source's, with the special tokens that `config` changes: `generate` reads them from here."""
    inherited = copy.deepcopy(source.generation_config)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if getattr(config, name, None) != getattr(source.config, name, None):
            setattr(inherited, name, getattr(config, name, None))
    return inherited


def load_tokenizer(name: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    if is_adapter(name) and not os.path.isfile(os.path.join(name, "tokenizer_config.json")):
        name = base_of(name).config
    lacking = (
        f"Found no usable tokenizer in {name}. Save one there, or name one with --tokenizer (tokenizer= in Python)."
    )
    if os.fspath(name).startswith(("/", ".")) and not os.path.isdir(name):
        raise ValueError(f"{name} is not a folder. A tokenizer is named by its folder or its Hub id.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except ValueError as error:
        raise ValueError(f"{lacking} ({error})") from error
    # Without files, transformers builds some families' tokenizers with only their special tokens.
    if tokenizer.get_vocab().keys() <= set(tokenizer.all_special_tokens):
        raise ValueError(lacking)
    return tokenizer


def tokenizer_for(
    given: PreTrainedTokenizerBase | str | os.PathLike[str] | None, model: str
) -> PreTrainedTokenizerBase:
    """The one that is given or named, or else that in the model's `name_or_path`."""
    if given is None and not (model := tokenizer_place(model)):
        raise ValueError("This model was not loaded from an id or a folder, so pass its tokenizer as tokenizer=.")
    chosen = model if given is None else given
    return load_tokenizer(chosen) if isinstance(chosen, str | os.PathLike) else chosen
