"""Which model wrote a cache. Keys from other weights have the right shapes, and would give wrong tokens silently."""

import json
import weakref
import zlib
from dataclasses import fields
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

_SAMPLES = 1024  # per weight: training moves nearly every entry, and reading them all would outlast a prefill
_NO_EFFECT_ON_KEYS = {
    *("attention_backend", "use_cache", "format_version", "tie_word_embeddings", "max_position_embeddings"),
    *("attention_dropout", "residual_dropout", "initializer_range", "memory_bias_init", "router_aux_loss_coef"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "card_metadata"),
    *(field.name for field in fields(PreTrainedConfig)),
}


def describe(decoder: PreTrainedModel) -> dict[str, Any]:
    """The settings and a checksum of each weight, as JSON values. An offloaded weight has None."""
    config = decoder.config
    settings = {f.name: getattr(config, f.name) for f in fields(config) if f.name not in _NO_EFFECT_ON_KEYS}
    settings |= {"mechanism": config.mechanism, "dtype": str(decoder.dtype)}
    weights = {name: None if weight.is_meta else _checksum(weight) for name, weight in decoder.named_parameters()}
    return json.loads(json.dumps({"settings": settings, "weights": weights}))


def device_of(module: nn.Module) -> torch.device:
    """Where the module runs, which for an offloaded one is not where its weights are."""
    device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    return next(module.parameters()).device if device is None else torch.device(device)


def precision_of(decoder: PreTrainedModel) -> str:
    """What decides the types of the keys and values that the decoder would compute now."""
    norm = decoder.norm
    device = device_of(norm).type
    autocast = f" under {torch.get_autocast_dtype(device)} autocast" if torch.is_autocast_enabled(device) else ""
    return f"{norm.weight.dtype}{autocast}"


def check_same_model(theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    """Compares two results of `describe`."""
    check_same_settings(theirs["settings"], ours["settings"])
    for name in sorted(theirs["weights"].keys() | ours["weights"].keys()):
        checksums = {theirs["weights"].get(name, "absent"), ours["weights"].get(name, "absent")}
        if len(checksums) > 1 and ("absent" in checksums or None not in checksums):
            raise ValueError(
                f"This cache was written by another model: the weight {name} differs. "
                "Read the prompt again, into a new cache."
            )


def check_same_settings(theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    for name, value in ours.items():
        if theirs.get(name, value) != value:  # a file may be older than a setting
            raise ValueError(
                f"This cache was built for another model: its {name} is {theirs[name]!r}, and the model's is "
                f"{value!r}. Build a new one from model.config."
            )


def _checksum(weight: torch.Tensor) -> int:
    flat = weight.detach().flatten()
    sample = flat[:: len(flat) // _SAMPLES | 1]  # an odd stride does not stay in one column
    return zlib.crc32(sample.cpu().double().numpy().tobytes())


class Origin:
    """Refers to a decoder without keeping it alive, and without taking it into a copy of the cache."""

    def __init__(self, decoder: nn.Module | None = None) -> None:
        self._reference = None if decoder is None else weakref.ref(decoder)

    @property
    def decoder(self) -> nn.Module | None:
        return None if self._reference is None else self._reference()

    @property
    def is_gone(self) -> bool:
        return self._reference is not None and self._reference() is None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self

    def __reduce__(self) -> tuple[type["Origin"], tuple[()]]:
        return Origin, ()
