"""Which model filled a cache. Keys from other weights have the right shapes, and would give wrong tokens silently."""

import json
import math
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..configuration.base import LAYER_FIELDS, FewKeysConfig
from ..configuration.stock import is_stock

_NO_EFFECT_ON_KEYS = {
    *("attention_backend", "use_cache", "format_version", "tie_word_embeddings", "max_position_embeddings"),
    *("attention_dropout", "residual_dropout", "initializer_range", "memory_bias_init", "router_aux_loss_coef"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "card_metadata", "output_router_logits"),
    *("strict_budget", "prefill_threshold"),  # any way to read a prompt leaves keys that the model can use
    *(field.name for field in fields(PreTrainedConfig)),
}
_SMALL_MODEL = 2**24  # weights


class Fingerprint(NamedTuple):
    """JSON values, so that a file's can be compared with a model's."""

    settings: dict[str, Any]
    weights: dict[str, int | None]  # checksums; format 1 has None for an offloaded weight

    def check_same(self, model: Fingerprint) -> None:
        check_same_settings(self.settings, model.settings)
        if self.weights == model.weights:
            return
        for name in sorted(self.weights.keys() | model.weights.keys()):
            checksums = {self.weights.get(name, "absent"), model.weights.get(name, "absent")}
            if len(checksums) > 1 and ("absent" in checksums or None not in checksums):
                raise ValueError(
                    f"This cache was written by another model, or by this one before a change: the weight {name} "
                    "differs. Read the prompt again, into a new cache."
                )


def check_same_settings(cached: dict[str, Any], current: dict[str, Any]) -> None:
    for name, value in current.items():
        if cached.get(name, value) != value:  # a file may be older than a setting
            raise ValueError(
                f"This cache was built for another model, or before a change: its {name} is {cached[name]!r}, and the "
                f"model's is {value!r}. Read the prompt again, into a new cache."
            )


class _Known(NamedTuple):
    versions: list[object]
    weights: dict[str, int | None]


_KNOWN: weakref.WeakKeyDictionary[nn.Module, _Known] = weakref.WeakKeyDictionary()


def fingerprint(model: PreTrainedModel, config: FewKeysConfig, quick: bool = False) -> Fingerprint:
    """The settings, the adapters in use and a checksum of every weight of a model without its head.

    Reading every weight takes about as long as a decode step. With `quick`, the last checksums are reused unless
    PyTorch has counted an edit or PEFT has merged an adapter. It counts none through `.data`.
    """
    modules = list(model.named_modules())
    versions = [_version(tensor) for _, module in modules for tensor in _own_tensors(module).values()]
    versions += [list(merged) for _, module in modules if (merged := vars(module).get("merged_adapters"))]
    known = _KNOWN.get(model)
    if not quick or known is None or known.versions != versions:
        known = _KNOWN[model] = _Known(versions, _checksums(model, checksum))
    return Fingerprint(_settings(model, config) | {"adapter": _adapters(modules)}, known.weights)


def is_small(model: nn.Module) -> bool:
    """Whether its checksums cost little beside any prompt."""
    return sum(weight.numel() for weight in model.parameters()) <= _SMALL_MODEL


def format_1_fingerprint(model: PreTrainedModel, config: FewKeysConfig) -> Fingerprint:
    """That format took its checksums over about a thousand entries of each parameter."""

    def sampled(weight: Tensor) -> Tensor:
        flat = weight.detach().flatten()
        return torch.tensor(zlib.crc32(flat[:: len(flat) // 1024 | 1].cpu().double().numpy().tobytes()))

    weights = _checksums(model, sampled)
    return Fingerprint(_settings(model, config), {name: weights[name] for name, _ in model.named_parameters()})


def checksum(tensor: Tensor) -> Tensor:
    """An int64 that follows every bit and the order of the rows, and is the same on every device."""
    if hasattr(tensor, "__tensor_flatten__"):  # quantised or sharded
        inner = [getattr(tensor, name) for name in sorted(tensor.__tensor_flatten__()[0])]
        return checksum(torch.stack([checksum(x).to(tensor.device) for x in inner if isinstance(x, Tensor)]))
    data = tensor.detach().as_subclass(Tensor).reshape(-1).contiguous().view(torch.uint8)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    words = data.view(torch.int64) if len(data) else data.long()
    if len(words) > 2**16:  # one pass at the speed of memory; no row of so large a weight is shorter
        words = words.view(-1, math.gcd(len(words), 32)).sum(1)
    return ((words >> 29).bitwise_xor_(words) * torch.arange(1, 2 * len(words) + 1, 2, device=words.device)).sum()


def _version(tensor: Tensor) -> object:
    if tensor.is_meta:  # offloaded, and a new object after every forward
        return None
    address = tensor.data_ptr() if type(tensor) in (Tensor, nn.Parameter) else 0
    return id(tensor), address, 0 if tensor.is_inference() else tensor._version


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    transient = module._non_persistent_buffers_set
    both = module._parameters | module._buffers
    return {name: tensor for name, tensor in both.items() if tensor is not None and name not in transient}


def _weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Offloaded ones are loaded, one module at a time."""
    for path, module in model.named_modules():
        loading: Any = nullcontext()
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            from accelerate.utils import align_module_device

            loading = align_module_device(module)
        with loading:
            yield from ((f"{path}.{name}".lstrip("."), x) for name, x in _own_tensors(module).items())


@torch.no_grad()
def _checksums(model: nn.Module, function: Callable[[Tensor], Tensor]) -> dict[str, int | None]:
    on_device = {name: None if weight.is_meta else function(weight) for name, weight in _weights(model)}
    return {name: None if x is None else int(x) for name, x in on_device.items()}  # waits only once all are queued


def _settings(model: PreTrainedModel, config: FewKeysConfig) -> dict[str, Any]:
    """`config` is the model's own, or a stock model's budget."""
    own = model.config.get_text_config(decoder=True)
    names = [field.name for field in fields(own) if field.name not in _NO_EFFECT_ON_KEYS]
    settings = {name: vars(own).get(name) for name in names}
    if is_stock(own):
        budget = set(config.budget_fields) - _NO_EFFECT_ON_KEYS - set(LAYER_FIELDS)
        settings |= {f"fewkeys.{name}": getattr(config, name) for name in LAYER_FIELDS}  # the family may have its own
        settings |= {name: getattr(config, name) for name in sorted(budget)} | {"family": own.model_type}
    devices = ("cpu", "cuda") if model.device.type == "meta" else (model.device.type,)  # offloaded weights
    autocast = next((str(torch.get_autocast_dtype(x)) for x in devices if torch.is_autocast_enabled(x)), False)
    settings |= {"mechanism": config.mechanism, "dtype": str(model.dtype), "autocast": autocast}
    return json.loads(json.dumps(settings, default=lambda _: None))


def _adapters(modules: list[tuple[str, nn.Module]]) -> list[str]:
    """The distinct states of PEFT's layers. Switching, disabling or scaling an adapter changes no weight."""
    states = set()
    for _, module in modules:
        if isinstance(getattr(type(module), "active_adapters", None), property):
            layer: Any = module
            active = [] if layer.disable_adapters else layer.active_adapters
            scales = getattr(layer, "scaling", None)
            scales = scales if isinstance(scales, dict) else {}
            states.add(" + ".join(f"{name} x {scales.get(name, 1)}" for name in active) or "disabled")
    return sorted(states)
