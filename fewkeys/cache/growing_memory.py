import torch
import torch.nn.functional as F
from torch import Tensor

from ..configuration.growing_memory import GrowingMemoryConfig
from ..ops.layout import Layout
from ..ops.quantization import dequantize, quantize
from ..ops.rows import take
from ..ops.types import accumulation_dtype
from .base import FewKeysCache
from .layer import CacheLayer
from .storage import Bounds
from .window import Window


def _running_sums(v: Tensor, past: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`past` plus the sums of v up to each token, and the last of them in the type of `past`.

    Short chunks are summed side by side: one long scan is slow on a GPU, and drifts in float32.
    """
    length = v.shape[2]
    chunk = min(length, 128)
    within = F.pad(v.to(dtype), (0, 0, 0, -length % chunk)).unflatten(2, (-1, chunk)).cumsum(3)
    before = torch.cat([past, within[:, :, :, -1].to(past.dtype)], 2).cumsum(2)
    return (within + before[:, :, :-1, None].to(dtype)).flatten(2, 3)[:, :, :length], before[:, :, -1:]


class GrowingMemoryLayer(CacheLayer):
    """Only a set's first layer stores anything."""

    def configure(self, config: GrowingMemoryConfig, layer_idx: int) -> None:
        self.value_sum = self.add_state("value_sum")  # (B, Hkv, D, 1), over the open document
        layers = next(layers for layers in config.layer_sets if layer_idx in layers)
        windows = [config.set_window(n) for n in layers]
        self.windows_differ = len(set(windows)) > 1
        if layer_idx == layers[0] and None not in windows:
            self.window = Window(self, max(filter(None, windows)), config.n_sink)

    def running_mean(self, v: Tensor, layout: Layout) -> Tensor:
        """At each token, the mean of its document's values so far: (B, Hkv, T, D)."""
        dtype = v.dtype
        if self.quantizes:  # a crop takes the stored values off the sum
            v = dequantize(quantize(v), torch.float32)
        exact = torch.float32 if v.is_mps else torch.float64
        cached = self.value_sum.value
        past = v.new_zeros(*v.shape[:2], 1, v.shape[3], dtype=exact) if cached is None else cached.mT
        if layout.plain:
            sums, total = _running_sums(v, past, accumulation_dtype(dtype))
        else:
            # Documents are told apart by subtracting sums, and float64 keeps one from showing in the next.
            sums, _ = _running_sums(v.where(layout.live[:, None, :, None], 0), past, exact)
            columns = torch.arange(1, v.shape[2] + 1, device=v.device)
            opened_at = (layout.opens_document * columns).cummax(1).values  # 0 for a document from the past
            sums = sums - take(torch.cat([torch.zeros_like(past), past, sums[:, :, :-1]], 2), opened_at[:, None])
            total = sums[:, :, -1:]
        self.value_sum.set(total.mT)
        return (sums / (layout.index + 1)[:, None, :, None]).to(dtype)

    def crop(self, now: Bounds, then: Bounds) -> None:
        super().crop(now, then)
        if (total := self.value_sum.value) is None:
            return
        if self.window is None:
            values = self.value_buffer.tensor
            slots = torch.arange(values.shape[2], device=values.device)
        else:
            values, slots = self.window.held_values(now)
        # Within a document, take the dropped values off. Back in an earlier one, add that one up again.
        same = (then.start == now.start) & (then.stop > 0)
        first, stop = torch.where(same, then.stop, then.start), torch.where(same, now.stop, then.stop)
        counted = (slots >= first) & (slots < stop)
        used = counted.any(0)
        part = (dequantize(values[:, :, used], torch.float32).to(total.dtype) * counted[:, None, used, None]).sum(2)[
            ..., None
        ]
        self.value_sum.set(torch.where(same[..., None, None], total - part, part))


class GrowingMemoryCache(FewKeysCache):
    """One set of keys and values per set of layers, and a running sum for each set that writes."""

    config_class, layer_class = GrowingMemoryConfig, GrowingMemoryLayer
