import itertools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from .base import FewKeysConfig, is_count


class GrowingMemoryConfig(FewKeysConfig):
    """Cross-layer attention (Brandon et al., arXiv 2405.12981) with a memory. See docs/growing_memory.md."""

    model_type = "fewkeys_growing_memory"
    mechanism = "growing_memory"
    cache_fields = ("kv_share_group", "use_memory", "sliding_window", "n_sink")
    module_fields = ("kv_share_group", "use_memory")
    pretrained_defaults: ClassVar[dict[str, Any]] = {"kv_share_group": 1, "normalize_kv_input": True}

    kv_share_group: int | list[int] = 2
    use_memory: bool = True
    sliding_window: int | list[int | None] | None = None
    n_sink: int = 0
    normalize_kv_input: bool = False

    @classmethod
    def for_pretrained(cls, backbone: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        windows = {"sliding_window": backbone["dense_windows"], "dense_windows": None}
        return super().for_pretrained({**backbone, **windows}, overrides)

    def check_fields(self) -> None:
        super().check_fields()
        self.require_flags("use_memory", "normalize_kv_input")
        self.require_per_layer(1, "sliding_window", optional=True)
        self.require_counts(0, "n_sink")
        sizes, depth = self.kv_share_group, self.num_hidden_layers
        listed = isinstance(sizes, list | tuple) and all(is_count(size, 1) for size in sizes) and sum(sizes) == depth
        if not (listed or is_count(sizes, 1)):
            self.refuse("kv_share_group", f"an integer of at least 1, or a list of set sizes that sums to {depth}")
        for layers in self.layer_sets:
            if len({self.at_layer("no_rope_layers", n) == 0 for n in layers}) > 1:
                self.refuse("no_rope_layers", f"the same for layers {list(layers)}, which share their keys")

    def keys_read(self, layer_idx: int, length: int) -> float:
        memories = sum(layers.stop <= layer_idx for layers in self.layer_sets) * self.use_memory
        return memories + min((self.at_layer("sliding_window", layer_idx) or length) + self.n_sink, length)

    @property
    def layer_sets(self) -> list[range]:
        """The layers of each set. With one size for all, the last set takes what is left."""
        sizes, depth = self.kv_share_group, self.num_hidden_layers
        ends = [*range(sizes, depth, sizes), depth] if isinstance(sizes, int) else itertools.accumulate(sizes)
        return [range(first, stop) for first, stop in itertools.pairwise([0, *ends])]
