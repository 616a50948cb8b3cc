import torch
import torch.nn.functional as F
from torch import Tensor

from ..configuration.base import FewKeysConfig
from .base import FewKeysCache
from .layer import SparseLayer
from .storage import Bounds
from .window import Window


class IndexLayer(SparseLayer):
    def configure(self, config: FewKeysConfig, layer_idx: int) -> None:
        super().configure(config, layer_idx)
        self.full_layer, self.n_picks = None, config.at_layer("sparse_topk", layer_idx)
        if self.window is None:
            self.full_layer = config.full_layer_of(layer_idx)
            if config.num_local_heads:
                self.window = Window(self, config.at_layer("local_window_size", layer_idx))

    def set(self, name: str, value: Tensor) -> None:
        # A short prompt gives fewer picks, and a static step must find them in its own shape.
        if name == "picks" and self.capacity is not None and value.shape[2] < self.n_picks:
            value = F.pad(value, (0, self.n_picks - value.shape[2]), value=-1)
        super().set(name, value)

    @property
    def forgets(self) -> bool:
        return True  # a window, or the previous token's picks

    def crop(self, now: Bounds, then: Bounds) -> None:
        super().crop(now, then)
        if "picks" in self.tensors:
            self.writable("picks").fill_(-1)  # they were a dropped token's


class IndexCache(FewKeysCache):
    """The window of local heads, all keys and values of the others, and the newest token's picks."""

    mechanism = "memory_sparse"
    layer_class = IndexLayer

    def get_indices(self, layer_idx: int) -> Tensor:
        """(B, lists, k): the positions in its document that the newest token read, in no set order; -1 is unused."""
        full_layer, bounds = self.layers[layer_idx].full_layer, self.record.bounds
        if full_layer is None or bounds is None:
            raise ValueError(f"Layer {layer_idx} has no indices: it has a dense window, or the cache is empty.")
        picks = self.layers[full_layer].tensors["picks"]
        return torch.where(picks >= 0, picks - bounds.start.to(picks.device)[..., None], -1)
