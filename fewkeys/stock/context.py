"""The forward of a stock model that is running on one of our caches."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..cache.base import FewKeysCache
from ..cache.prefill import Prefill
from ..cache.tokens import UNKNOWN
from ..cache.window import Keys
from ..modeling.attention import SharedIndices
from ..ops.layout import Layout, document_starts
from .support import refusal


class Documents(NamedTuple):
    """What marks packed documents in the new tokens."""

    position_ids: Tensor | None = None
    cu_seq_lens: Tensor | None = None


NO_DOCUMENTS = Documents()


def compute_dtype(v: Tensor) -> torch.dtype:
    """Under autocast, RoPE can leave queries and keys wider than the values."""
    kind = v.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else v.dtype


def int8_refusal() -> ValueError:
    return ValueError(
        "This model computes with its cached keys or values before it attends to them, so they cannot be int8. "
        "Leave cache_dtype unset."
    )


class ForwardContext:
    """The cache passes it transformers' calls, and the masks bring it to the layers."""

    def __init__(
        self,
        cache: FewKeysCache,
        ids: Tensor,
        positions: Tensor | None,
        documents: Documents,
        dense: bool,
        prefill: Prefill | None,
        is_next: bool = False,
    ) -> None:
        """`is_next` is the cache's `is_next_step`."""
        self.cache, self.config, self.dense, self.prefill = cache, cache.config, dense, prefill
        self.ids, self.positions, self.documents, self.is_next = ids, positions, documents, is_next
        self.is_fixed_step = cache.metadata.is_fixed_step(ids.shape[1])
        self.n_past = cache.metadata.n_columns.tensor[0, 0].clone() if self.is_fixed_step else cache.metadata.seen
        self.indices, self.is_quantized = SharedIndices(), bool(self.config.cache_dtype)
        self.layout: Layout | None = None
        self.written: set[int] = set()  # the cache layers that have their new keys
        self.updated: tuple[int, Keys] | None = None  # the latest update that no layer has read, and its cache layer

    def begin(self, mask: Tensor | None, length: int, device: torch.device | None) -> Layout:
        """Called for each kind of mask that the decoder makes."""
        if length != self.ids.shape[1]:
            raise refusal("gives its decoder other tokens than its input, which our caches cannot follow")
        if self.layout is None:
            if mask is None:
                mask = torch.ones(self.ids.shape, dtype=torch.bool, device=device or self.ids.device)
            if mask.ndim != 2 or mask.shape[1] < length:
                raise ValueError(f"attention_mask covers {mask.shape[-1]} tokens, but there are {length} new ones.")
            positions = self.positions
            if positions is None:  # a stock model counts columns
                positions = torch.arange(length, device=mask.device) + self.n_past
            elif positions.ndim != 2:  # multimodal RoPE
                positions = torch.full_like(self.ids, UNKNOWN)
            starts = document_starts(mask[:, -length:], *self.documents)
            self.layout = self.cache.begin(mask, self.ids, positions, starts, self.is_next)
        return self.layout

    def update(self, k: Tensor, v: Tensor, layer_idx: int) -> tuple[Tensor, Tensor]:
        if self.layout is None:
            raise refusal("was given a ready-made 4-D mask, or builds its own")
        if layer_idx >= len(self.cache.layers) or layer_idx in self.written or k.shape[2] != self.ids.shape[1]:
            raise refusal("caches keys of other layers or tokens than its decoder's own")
        if self.is_quantized and k.shape != v.shape:
            raise int8_refusal()
        self.written.add(layer_idx)
        layout, dtype = self.layout.to(k.device), compute_dtype(v)
        layer = self.cache.attention_layers[layer_idx]
        # With padding, a sliding layer sees less than its ring holds, so it needs the keys in order.
        ordered = layer.window is not None and not layout.plain
        if not k.dtype == v.dtype == dtype:
            k, v = k.to(dtype), v.to(dtype)
        keys = layer.update(k, v, layout, ordered)
        self.updated = layer_idx, keys
        return keys.keys, keys.values
