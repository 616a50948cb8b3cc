import torch
import torch.nn.functional as F
from torch import Tensor

from ..configuration.memory_sparse import MemorySparseConfig
from .base import FewKeysCache
from .layer import CacheLayer
from .storage import Bounds
from .window import Window


class IndexLayer(CacheLayer):
    def configure(self, config: MemorySparseConfig, layer_idx: int) -> None:
        self.picks = self.add_state("picks")  # (B, lists, k): the slots that the newest token read; -1 is unused
        self._blank: Tensor | None = None  # a growing cache replaces its picks, so these stay all -1
        if config.num_local_heads:
            self.window = Window(self, config.at_layer("local_window_size", layer_idx))

    def set_picks(self, by_group: list[Tensor], topk: int) -> None:
        # A short prompt gives fewer picks, and a static step must find them in its own shape.
        width = max([min(topk, self.capacity or 0), *[picks.shape[2] for picks in by_group]])
        if self.kept:
            self.picks.set(torch.cat([F.pad(picks, (0, width - picks.shape[2]), value=-1) for picks in by_group], 1))

    def skip_selection(self) -> None:
        if self.picks.value is not None and self.picks.value is not self._blank:
            self._blank = self.picks.writable().fill_(-1)

    @property
    def forgets(self) -> bool:
        return True  # a window, or the previous token's picks

    def crop(self, now: Bounds, then: Bounds) -> None:
        super().crop(now, then)
        if "picks" in self.tensors:
            self.picks.writable().fill_(-1)  # they were a dropped token's


class IndexCache(FewKeysCache):
    """The window of local heads, all keys and values of the others, and the newest token's picks."""

    config_class, layer_class = MemorySparseConfig, IndexLayer

    def get_indices(self, layer_idx: int) -> Tensor:
        """(B, lists, k): the positions in its document that the newest token read, in no set order; -1 is unused."""
        layer_idx, bounds = range(len(self.layers))[layer_idx], self.metadata.bounds
        if self.config.is_dense(layer_idx) or bounds is None:
            raise ValueError(f"Layer {layer_idx} has no indices: it is plain attention, or the cache is empty.")
        picks = self.attention_layers[self.config.full_layer_of(layer_idx)].tensors["picks"]
        return torch.where(picks >= 0, picks - bounds.start.to(picks.device)[..., None], -1)
