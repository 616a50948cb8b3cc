import torch
from torch import Tensor

from ..configuration.base import FewKeysConfig
from ..ops.layout import Layout
from .base import FewKeysCache
from .layer import CacheLayer
from .storage import Bounds
from .window import Window


class GrowingMemoryLayer(CacheLayer):
    """Only a set's first layer stores anything."""

    def configure(self, config: FewKeysConfig, layer_idx: int) -> None:
        layers = next(layers for layers in config.layer_sets if layer_idx in layers)
        windows = [config.at_layer("sliding_window", n) for n in layers]
        self.windows_differ = len(set(windows)) > 1
        if layer_idx == layers[0] and None not in windows:
            self.window = Window(self, max(windows), config.n_sink)

    def running_mean(self, v: Tensor, layout: Layout) -> Tensor:
        """At each token, the mean of its document's values so far: (B, Hkv, T, D)."""
        # Documents are told apart by subtracting sums, and float64 keeps one from showing in the next.
        dtype = torch.float32 if v.is_mps else torch.float64
        live_v = v if layout.plain else v.where(layout.live[:, None, :, None], 0)
        sums = live_v.mT.cumsum(3, dtype=dtype)  # (B, Hkv, D, T): a scan is fastest along the last dimension
        past = self.tensors.get("value_sum", sums.new_zeros(*sums.shape[:3], 1))
        if not layout.plain:
            columns = torch.arange(1, v.shape[2] + 1, device=v.device)
            opened_at = (layout.opens_document * columns).cummax(1).values  # 0 for a document from the past
            before = torch.cat([-past, torch.zeros_like(past), sums[..., :-1]], 3)
            sums = sums - before.gather(3, opened_at[:, None, None].expand_as(sums))
        elif not layout.fresh:
            sums = sums + past
        self.set("value_sum", sums[..., -1:])
        return (sums / (layout.index + 1)[:, None, None]).mT.to(v.dtype, memory_format=torch.contiguous_format)

    def crop(self, now: Bounds, then: Bounds) -> None:
        super().crop(now, then)
        if (total := self.tensors.get("value_sum")) is None:
            return
        if self.window is None:
            values = self.tensors["values"]
            slots = torch.arange(values.shape[2], device=values.device)
        else:
            values, slots = self.window.held_values(now)
        # Within a document, take the dropped values off. Back in an earlier one, add that one up again.
        same = (then.start == now.start) & (then.stop > 0)
        first, stop = torch.where(same, then.stop, then.start), torch.where(same, now.stop, then.stop)
        counted = (slots >= first) & (slots < stop)
        used = counted.any(0)
        part = (values[:, :, used].to(total.dtype) * counted[:, None, used, None]).sum(2)[..., None]
        self.set("value_sum", torch.where(same[..., None, None], total - part, part))


class GrowingMemoryCache(FewKeysCache):
    """One set of keys and values per set of layers, and a running sum for each set that writes."""

    mechanism = "growing_memory"
    layer_class = GrowingMemoryLayer
