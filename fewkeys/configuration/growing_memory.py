import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from .base import SLIDING, FewKeysConfig, is_count, pretrained_windows


class GrowingMemoryConfig(FewKeysConfig):
    """Cross-layer attention (Brandon et al., arXiv 2405.12981) with a memory. See docs/growing_memory.md."""

    model_type = "fewkeys_growing_memory"
    mechanism = "growing_memory"
    cache_fields = ("kv_share_group", "use_memory", "sliding_window", "n_sink")
    module_fields = ("kv_share_group", "use_memory")
    pretrained_defaults: ClassVar[dict[str, Any]] = {"kv_share_group": 1}

    qk_norm: bool = True  # without it, shared keys learn to recall later than a dense model's
    kv_share_group: int | list[int] = 2
    use_memory: bool = True
    n_sink: int = 0
    normalize_kv_input: bool = True  # a new model's residual stream is so small that its keys and values barely learn

    @classmethod
    def for_pretrained(cls, backbone: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        windows = {"sliding_window": pretrained_windows(backbone, overrides)}
        return super().for_pretrained({**backbone, "dense_windows": None}, {**overrides, **windows})

    def check_fields(self) -> None:
        super().check_fields()
        self.require_flags("use_memory", "normalize_kv_input")
        self.require_counts(0, "n_sink")
        sizes, depth = self.kv_share_group, len(self.sparse_layers)
        listed = isinstance(sizes, list | tuple) and all(is_count(size, 1) for size in sizes) and sum(sizes) == depth
        if not (listed or is_count(sizes, 1)):
            self.refuse("kv_share_group", f"an integer of at least 1, or a list of set sizes that sums to {depth}")
        for layers in self.layer_sets:
            if len({self.at_layer("no_rope_layers", n) == 0 for n in layers}) > 1:
                self.refuse("no_rope_layers", f"the same for layers {list(layers)}, which share their keys")

    def keys_read(self, layer_idx: int, length: int) -> float:
        if self.is_dense(layer_idx):
            return self.dense_keys_read(layer_idx, length)
        memories = sum(layers[-1] < layer_idx for layers in self.layer_sets) * self.use_memory
        return memories + min((self.set_window(layer_idx) or length) + self.n_sink, length)

    def set_window(self, layer_idx: int) -> int | None:
        """A layer's window on its set's keys. Where there are sliding layers, a single number is theirs alone."""
        window = self.sliding_window
        if isinstance(window, list | tuple):
            return window[layer_idx]
        return None if window is None or SLIDING in (self.layer_types or ()) else window

    @property
    def layer_sets(self) -> list[Sequence[int]]:
        """The layers of each set, which steps over plain layers. With one size, the last set takes what is left."""
        layers = range(self.num_hidden_layers) if self.layer_types is None else self.sparse_layers
        sizes, depth = self.kv_share_group, len(layers)
        ends = [*range(sizes, depth, sizes), depth] if isinstance(sizes, int) else itertools.accumulate(sizes)
        return [layers[first:stop] for first, stop in itertools.pairwise([0, *ends]) if stop]
