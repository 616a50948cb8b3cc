"""One layer's share of a cache."""

from torch import Tensor

from ..configuration.base import FewKeysConfig
from ..ops.layout import Layout
from .storage import Bounds, Store
from .window import Keys, Window


class CacheLayer(Store):
    """Keys and values by slot, and a window for the heads that have one."""

    # What transformers asks of a cache's layers.
    is_sliding = False
    supports_early_init = False

    def __init__(self, config: FewKeysConfig, layer_idx: int, capacity: int | None = None, kept: bool = True) -> None:
        super().__init__(capacity, kept)
        self.units.update(keys=1, values=1)
        self.window: Window | None = None
        self.configure(config, layer_idx)

    def configure(self, config: FewKeysConfig, layer_idx: int) -> None:
        """Declares what this mechanism stores besides keys and values."""

    @property
    def is_compileable(self) -> bool:
        return self.capacity is not None

    @property
    def forgets(self) -> bool:
        """Whether a step overwrites something that a crop cannot bring back."""
        return self.window is not None

    def extend(self, k: Tensor, v: Tensor, layout: Layout) -> Keys:
        return Keys(self.append("keys", k, layout), self.append("values", v, layout), layout)

    def extend_window(self, k: Tensor, v: Tensor, layout: Layout, ordered: bool = False) -> Keys:
        """Like `extend`, but keeps only the window if the layer has one."""
        return self.extend(k, v, layout) if self.window is None else self.window.extend(k, v, layout, ordered)

    def crop(self, now: Bounds, then: Bounds) -> None:
        """Goes back to `then`. Entries by slot need nothing: no span reaches them until they are written again."""
        if self.window is not None:
            self.window.crop(then)

    def nbytes(self, slots: Tensor) -> int:
        total = 0
        for name, tensor in self.tensors.items():
            if name in self.units:
                total += int(self.entries_in_use(name, slots).sum()) * tensor[0, :, 0].nbytes
            else:
                total += (tensor[:, :, :-1] if name.startswith("ring_") else tensor).nbytes
        return total


class SparseLayer(CacheLayer):
    """A layer of a mechanism whose config has `dense_windows`."""

    def configure(self, config: FewKeysConfig, layer_idx: int) -> None:
        if window := config.at_layer("dense_windows", layer_idx):
            self.window = Window(self, window)
