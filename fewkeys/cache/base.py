"""What the four caches have in common."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import Cache

from ..configuration.base import FewKeysConfig, is_count
from ..ops.layout import Layout
from .layer import CacheLayer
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
        self.mid_forward = False

    def begin(self, config: FewKeysConfig, mask: Tensor, length: int, starts: Tensor | None) -> Layout:
        """Checks that the cache fits this forward, and lays out its tokens. `end` follows the last layer."""
        if self.mid_forward:
            raise ValueError("An earlier forward was interrupted while it wrote to this cache. Call cache.reset().")
        if not torch.compiler.is_compiling():
            for name, value in _signature(config).items():
                if self.signature.get(name) != value:
                    raise ValueError(
                        f"This cache was built for another model: its {name} is {self.signature.get(name)!r}, and the "
                        f"model's is {value!r}. Build one from model.config."
                    )
        if self.batch_size not in (-1, len(mask)):
            raise ValueError(
                f"The cache holds {self.batch_size} rows, but the input has {len(mask)}. "
                "Use batch_repeat_interleave or batch_select_indices, or a new cache."
            )
        layout = self.record.advance(mask, length, starts)
        self.mid_forward = True
        return layout

    def end(self) -> None:
        self.mid_forward = False

    @property
    def batch_size(self) -> int:
        """-1 while the cache is empty."""
        for store in self._stores():
            if store.tensors:
                return min([tensor.shape[0] for tensor in store.tensors.values()])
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

    def activate_past_recording(self, **_: Any) -> None:
        """From now on windows keep what leaves them, so that any later token can be cropped."""
        for layer in self.layers:
            if layer.window is not None:
                layer.window.start_recording(self._bounds_for(layer, self.record.bounds))

    def crop(self, tokens_to_remove: int) -> None:
        """crop(-n) drops the newest n tokens."""
        change = int(tokens_to_remove)
        if change > 0:
            raise ValueError(f"crop takes minus the number of tokens to drop, such as -{change}, but got {change}.")
        if change == 0 or (now := self.record.bounds) is None:
            return
        columns = self.record.seen + change
        if columns <= 0:
            return self.reset()
        then = self.record.bounds_after(columns)
        changes = [(layer, self._bounds_for(layer, now), self._bounds_for(layer, then)) for layer in self.layers]
        for layer, *bounds in changes:
            if layer.window is not None:
                layer.window.check_crop(*bounds)
        for layer, *bounds in changes:
            layer.crop(*bounds)
        self.record.crop(columns)

    def reset(self) -> None:
        for layer in self.layers:
            layer.tensors.clear()
        self.record = TokenRecord(self.record.alignment, self.record.capacity)
        self.mid_forward = False

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(self.batch_size, 0)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        batch_size = self.batch_size
        for store in self._stores():
            store.select_rows(torch.as_tensor(indices), batch_size)

    def update(self, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        raise ValueError(
            f"{type(self).__name__} serves only fewkeys' {self.mechanism} models. "
            "Give this model one of transformers' caches, or convert it with fewkeys.convert."
        )

    get_mask_sizes = update  # a stock model asks for this first

    def offload(self, *_: Any, **__: Any) -> None:
        raise ValueError(f"{type(self).__name__} cannot be offloaded. Leave cache_implementation unset.")

    prefetch = offload

    def _stores(self) -> list[Store]:
        return [self.record, *self.layers]

    @staticmethod
    def _bounds_for(layer: CacheLayer, bounds: Bounds | None) -> Bounds | None:
        """The bounds on the layer's device."""
        if bounds is None or not layer.tensors:
            return bounds
        device = next(iter(layer.tensors.values())).device
        return Bounds(bounds.start.to(device), bounds.stop.to(device))
