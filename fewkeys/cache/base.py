"""What the four caches have in common."""

import os
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from ..configuration.base import FewKeysConfig, is_count
from ..ops.layout import Layout
from .file import read_cache_file, write_cache_file
from .layer import CacheLayer
from .origin import Origin, check_same_model, check_same_settings, describe, device_of, precision_of
from .record import TokenRecord
from .storage import Bounds, Store

_BACKBONE_FIELDS = ("mechanism", "vocab_size", "hidden_size", "num_hidden_layers", "num_key_value_heads", "head_dim")


def _signature(config: FewKeysConfig) -> dict[str, Any]:
    return {name: getattr(config, name) for name in _BACKBONE_FIELDS + config.cache_fields}


class FewKeysCache(Cache):
    """A model's cache. It grows as needed, or with `max_cache_len` is fixed, so that decoding can be compiled."""

    mechanism: ClassVar[str]
    layer_class: ClassVar[type[CacheLayer]]

    def __init__(self, config: FewKeysConfig, max_cache_len: int | None = None) -> None:
        if getattr(config, "mechanism", None) != self.mechanism:
            raise ValueError(
                f"{type(self).__name__} needs the config of a {self.mechanism} model, not a {type(config).__name__}. "
                "A stock model uses transformers' own caches; fewkeys.convert gives one that uses ours."
            )
        if max_cache_len is not None and not is_count(max_cache_len, 1):
            raise ValueError(f"max_cache_len must be None or an integer of at least 1, but is {max_cache_len!r}.")
        capacity = max_cache_len and -(-max_cache_len // config.alignment) * config.alignment
        super().__init__(layers=[self.layer_class(config, n, capacity) for n in range(config.num_hidden_layers)])
        self.signature = _signature(config)
        self.record = TokenRecord(config.alignment, capacity)
        self.origin = Origin()
        self.precision: str | None = None  # the model's when it filled the cache
        self.is_recording = False
        self.mid_forward = False

    def check_fits(self, decoder: PreTrainedModel, batch_size: int) -> None:
        """Raises unless this decoder can continue from the cache, with this many rows."""
        self._check_whole()
        if not torch.compiler.is_compiling():
            check_same_settings(self.signature, _signature(decoder.config))
            if self.origin.is_gone:
                raise ValueError(
                    "The model that filled this cache is gone, so there is no telling whether this is the same one. "
                    "Use a new cache. To outlive its model, a cache must be saved with cache.save."
                )
            if (writer := self.origin.decoder) is not None and writer is not decoder:
                check_same_model(describe(writer), describe(decoder))
            if self.precision not in (None, precision := precision_of(decoder)):
                raise ValueError(
                    f"The cache was filled in {self.precision}, but the model runs in {precision}. Use a new cache."
                )
        if self.batch_size not in (-1, batch_size):
            raise ValueError(
                f"The cache holds {self.batch_size} rows, but the input has {batch_size}. "
                "Use batch_repeat_interleave or batch_select_indices, or a new cache."
            )

    def begin(self, decoder: PreTrainedModel, mask: Tensor, length: int, starts: Tensor | None) -> Layout:
        """Checks that the cache fits this forward, and lays out its tokens. `end` follows the last layer."""
        self.check_fits(decoder, len(mask))
        layout = self.record.advance(mask, length, starts)
        if not torch.compiler.is_compiling() and self.origin.decoder is not decoder:
            self.origin, self.precision = Origin(decoder), precision_of(decoder)
        self.mid_forward = True
        return layout

    def end(self) -> None:
        self.mid_forward = False

    @property
    def batch_size(self) -> int:
        """-1 while the cache is empty."""
        if not self.record.is_empty:
            return len(self.record.tensors["seen"])
        for layer in self.layers:  # an attention module on its own writes only its layer
            if layer.tensors:
                return min([tensor.shape[0] for tensor in layer.tensors.values()])
        return -1

    @property
    def is_initialized(self) -> bool:
        return self.batch_size != -1

    @property
    def nbytes(self) -> int:
        """The bytes that the layers have in use, without spare capacity."""
        slots = (self.record.bounds or Bounds(torch.zeros(1), torch.zeros(1))).stop
        return sum(layer.nbytes(slots) for layer in self.layers)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.record.seen

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.record.capacity or -1

    @property
    def is_croppable(self) -> bool:
        """Where this holds, generate may run a step ahead and undo it, for which it turns recording on for good."""
        return self.is_recording or not any(layer.forgets for layer in self.layers)

    def activate_past_recording(self, **_: Any) -> None:
        """From now on windows keep what leaves them, so that any later token can be cropped."""
        self.is_recording = True
        with self._in_place():
            for layer in self.layers:
                if layer.window is not None:
                    layer.window.start_recording(self._bounds_for(layer, self.record.bounds))

    def deactivate_past_recording(self) -> None:
        """Shrinks every window back to its size."""
        self.is_recording = False
        now = None if self.mid_forward else self.record.bounds
        with self._in_place():
            for layer in self.layers:
                if layer.window is not None:
                    layer.window.stop_recording(self._bounds_for(layer, now))

    def crop(self, tokens_to_remove: int) -> None:
        """crop(-n) drops the newest n tokens."""
        change = int(tokens_to_remove)
        if change > 0:
            raise ValueError(f"crop takes minus the number of tokens to drop, such as -{change}, but got {change}.")
        if change == 0 or (now := self.record.bounds) is None:
            return
        self._check_whole()
        columns = self.record.seen + change
        if columns <= 0:
            return self.reset()
        then = self.record.bounds_after(columns)
        changes = [(layer, self._bounds_for(layer, now), self._bounds_for(layer, then)) for layer in self.layers]
        for layer, *bounds in changes:
            if layer.window is not None:
                layer.window.check_crop(*bounds)
        with self._in_place():
            for layer, *bounds in changes:
                layer.crop(*bounds)
            self.record.crop(columns)

    def reset(self) -> None:
        for store in self._stores():
            store.clear()
        self.origin, self.precision, self.mid_forward = Origin(), None, False

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(self.batch_size, 0)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        batch_size = self.batch_size
        if batch_size == -1:
            return
        rows = torch.as_tensor(indices)
        with self._in_place():
            for store in self._stores():
                store.select_rows(rows, batch_size)

    @torch.no_grad()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes what is in use to one safetensors file, with a description of the model that filled the cache."""
        self._check_whole()
        if (decoder := self.origin.decoder) is None or (bounds := self.record.bounds) is None:
            raise ValueError("This cache is empty, or its model is gone. Save it after a model has read into it.")
        tensors = {
            f"{n}.{name}": tensor
            for n, store in enumerate(self._stores())
            for name, tensor in store.in_use(bounds.stop).items()
        }
        header = {"model": describe(decoder), "precision": self.precision, "is_recording": self.is_recording}
        write_cache_file(Path(path), tensors, header)

    @classmethod
    @torch.no_grad()
    def load(cls, path: str | os.PathLike[str], model: PreTrainedModel, max_cache_len: int | None = None) -> Self:
        """Opens a saved cache on the model's devices, if this model wrote it. `max_cache_len` makes it static."""
        if not hasattr(model, "get_decoder"):
            raise ValueError(f"load takes the model, to compare its weights, not a {type(model).__name__}.")
        cache = cls(model.config, max_cache_len)
        tensors, header = read_cache_file(Path(path))
        decoder = model.get_decoder()
        check_same_model(header["model"], describe(decoder))
        cache.record.check_room(max(int(tensors["0.seen"].max()), int(tensors["0.bounds"].max())))
        stores, modules = cache._stores(), [decoder.embed_tokens, *decoder.layers]
        for key, tensor in tensors.items():
            n, name = key.split(".")
            stores[int(n)].restore(name, tensor.to(device_of(modules[int(n)])))
        cache.origin, cache.precision = Origin(decoder), header["precision"]
        if header["is_recording"]:
            cache.activate_past_recording()
        else:
            cache.deactivate_past_recording()  # a static cache has its rings before the first compiled step
        return cache

    def update(self, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        raise ValueError(
            f"{type(self).__name__} serves only fewkeys' {self.mechanism} models. "
            "Give this model one of transformers' caches, or convert it with fewkeys.convert."
        )

    get_mask_sizes = update  # a stock model asks for this first

    def offload(self, *_: Any, **__: Any) -> None:
        raise ValueError(f"{type(self).__name__} cannot be offloaded. Leave cache_implementation unset.")

    prefetch = offload

    def _check_whole(self) -> None:
        if self.mid_forward:
            raise ValueError("An earlier forward was interrupted while it wrote to this cache. Call cache.reset().")

    def _in_place(self) -> torch.set_grad_enabled:
        """Turns autograd off unless it follows the cache, since under it every write moves a tensor."""
        tracked = (tensor.requires_grad for store in self._stores() for tensor in store.tensors.values())
        return torch.set_grad_enabled(torch.is_grad_enabled() and any(tracked))

    def _stores(self) -> list[Store]:
        return [self.record, *self.layers]

    @staticmethod
    def _bounds_for(layer: CacheLayer, bounds: Bounds | None) -> Bounds | None:
        """The bounds on the layer's device."""
        if bounds is None or not layer.tensors:
            return bounds
        device = next(iter(layer.tensors.values())).device
        return Bounds(bounds.start.to(device), bounds.stop.to(device))
