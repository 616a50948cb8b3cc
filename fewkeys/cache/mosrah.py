import torch
from torch import Tensor

from ..configuration.mosrah import MoSRAHConfig
from ..ops.layout import Layout
from ..ops.rows import take
from .base import FewKeysCache
from .layer import CacheLayer
from .storage import Bounds, Buffer
from .window import Window


class MoSRAHLayer(CacheLayer):
    """The local window; the global heads' keys; those with one row per row and routed head; and each token's heads."""

    def configure(self, config: MoSRAHConfig, layer_idx: int) -> None:
        self.window = Window(self, config.at_layer("window_size", layer_idx), config.n_sink)
        self.n_heads, self.round = config.num_mosrah_heads, config.alignment
        self.key_buffer.unit = self.value_buffer.unit = self.round  # a head gets one token of each round
        self.global_buffers = self.add_buffer("global_keys"), self.add_buffer("global_values")
        self.routes = self.add_buffer("routes")  # (B, 1, slots, K)
        self.bounds = self.add_state("head_bounds")  # (B, L, 2)

    def head_bounds(self, like: Tensor) -> Bounds:
        """Each head's open document, (B, L, 1), for a tensor whose first dimension is B."""
        if (bounds := self.bounds.value) is None:
            return Bounds(*like.new_zeros(2, len(like), self.n_heads, 1, dtype=torch.long))
        if len(bounds) != len(like):
            raise ValueError(f"The cache holds {len(bounds)} rows, but the input has {len(like)}.")
        return Bounds(*bounds.clone().split(1, 2))

    def set_head_bounds(self, start: Tensor, stop: Tensor) -> None:
        self.bounds.set(torch.cat([start, stop], 2))

    def room_for_step(self) -> tuple[Tensor, Tensor, Tensor]:
        """The keys and values, ready to take one more token in every head, and the bounds."""
        length = int((bounds := self.bounds.tensor).max()) + 1
        keys, values = (buffer.reserve(buffer.tensor, length) for buffer in (self.key_buffer, self.value_buffer))
        return keys, values, bounds

    def open_round(self, layout: Layout) -> Tensor | None:
        """(B, L): the heads that cached tokens have used in the round where the new tokens begin."""
        if self.routes.value is None:
            return None

        def round_slots() -> tuple[Tensor, Tensor]:
            first = layout.first_slot // self.round * self.round
            slots = first + torch.arange(self.round, device=first.device)
            return slots.where(slots < layout.past_stop, 0)[:, None], (slots < layout.past_stop)[..., None]

        slots, cached = layout.once("open round", round_slots)
        return self._head_counts(take(self.routes.tensor, slots)[:, 0] * cached) > 0

    def record_routes(self, heads: Tensor, layout: Layout) -> None:
        """Stores each token's heads (B, T, K), counted from 1 so that 0 marks a slot without a token."""
        if self.kept:
            self.routes.append((heads[:, None] + 1).to(torch.uint8 if self.n_heads < 256 else torch.int32), layout)

    def crop(self, now: Bounds, then: Bounds) -> None:
        super().crop(now, then)
        routes = self.routes.writable()[:, 0]
        slots = torch.arange(routes.shape[1], device=routes.device)
        routes *= (slots < then.stop)[..., None]
        before_document = routes * (slots < then.start)[..., None]
        self.set_head_bounds(self._head_counts(before_document)[..., None], self._head_counts(routes)[..., None])

    def entries_in_use(self, buffer: Buffer, slots: Tensor) -> Tensor:
        return self.bounds.tensor[..., 1] if buffer in (self.key_buffer, self.value_buffer) else slots

    def _head_counts(self, routes: Tensor) -> Tensor:
        routes = routes.flatten(1).long()
        return routes.new_zeros(len(routes), self.n_heads + 1).scatter_add_(1, routes, torch.ones_like(routes))[:, 1:]


class MoSRAHCache(FewKeysCache):
    """The local path's window, each global and routed head's own keys and values, and the router's choices."""

    config_class, layer_class = MoSRAHConfig, MoSRAHLayer

    def get_heads_lengths(self, layer_idx: int) -> Tensor:
        """(B, L): how many tokens each routed head holds. An empty cache has no rows."""
        if self.config.is_dense(layer_idx):
            raise ValueError(f"Layer {layer_idx} has no routed heads: it is full or sliding attention.")
        layer = self.attention_layers[layer_idx]
        return layer.tensors.get("head_bounds", torch.zeros(0, layer.n_heads, 2, dtype=torch.long))[..., 1].clone()
