import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from .base import LAYER_FIELDS, TopKConfig, is_count

FORCED_BLOCKS = 3  # the first block and the two newest
_LARGEST_BLOCK = 2**16  # a cache allocates whole blocks


class NSAConfig(TopKConfig):
    """Native Sparse Attention (Yuan et al., arXiv 2502.11089). docs/nsa.md describes the fields."""

    model_type = "fewkeys_nsa"
    mechanism = "nsa"
    cache_fields = ("compress_block_size", "select_block_size", "select_by", "read_summaries", "dense_windows")
    module_fields = ("select_by", "gate", "dense_windows")
    budget_fields = (
        "compress_block_size",
        "select_block_size",
        "nsa_select_topk",
        "sliding_window_size",
        "read_summaries",
        *LAYER_FIELDS,
        "strict_budget",
        "prefill_threshold",
        "cache_dtype",
    )
    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "gate": "mass",
        "strict_budget": False,
        "read_summaries": False,  # untrained, they do less than as many more keys would
        "compress_block_size": 4,  # a longer mean hides the one key that a query is looking for
        "select_block_size": 4,
        "nsa_select_topk": 448,
        "sliding_window_size": 256,
    }

    compress_block_size: int = 16
    select_block_size: int = 64
    nsa_select_topk: int | list[int] = 16
    sliding_window_size: int | list[int] = 256
    select_by: str = "query"
    gate: str = None  # type: ignore[assignment]  # "mass" wherever it can be
    read_summaries: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        # Separate gates cannot tell which branch found the key, and with long blocks they learn recall late or never.
        if self.gate is None:
            self.gate = "mass" if self.select_by == "query" else "sigmoid"
        super().__post_init__(**kwargs)

    @classmethod
    def for_pretrained(cls, backbone: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        """Where the user sets one block size, the other follows it, and a query reads as many keys as by default."""
        default = cls.pretrained_defaults
        compress = overrides.get("compress_block_size", default["compress_block_size"])
        select = overrides.get("select_block_size", compress)
        if is_count(compress, 1) and is_count(select, 1):  # otherwise check_fields says what is wrong
            topk = max(default["nsa_select_topk"] * default["select_block_size"] // select, FORCED_BLOCKS)
            sizes = {"compress_block_size": math.gcd(compress, select), "select_block_size": select}
            overrides = {**sizes, "nsa_select_topk": topk, **overrides}
        return super().for_pretrained(backbone, overrides)

    def check_fields(self) -> None:
        super().check_fields()
        for name in ("compress_block_size", "select_block_size"):
            if not is_count(getattr(self, name), 1) or getattr(self, name) > _LARGEST_BLOCK:
                self.refuse(name, f"an integer of at least 1 and at most {_LARGEST_BLOCK}")
        self.require_choice("select_by", "query", "key")
        self.require_choice("gate", "sigmoid", "softmax", "mass")
        self.require_flags("read_summaries")
        self.require_per_layer(1, "sliding_window_size")
        self.require_per_layer(FORCED_BLOCKS if self.select_by == "query" else 1, "nsa_select_topk")
        if self.select_by == "query" and self.select_block_size % self.compress_block_size:
            self.refuse("compress_block_size", f"a divisor of select_block_size ({self.select_block_size})")
        if self.gate == "mass" and self.select_by != "query":
            self.refuse("select_by", "'query' when gate is 'mass'")
        if self.gate != "mass" and not self.read_summaries:
            self.refuse("read_summaries", "True unless gate is 'mass'")

    def ranks_single_keys(self, layer_idx: int) -> bool:
        """Whether a new token picks as in modeling/decode.py."""
        return not self.read_summaries

    def budget(self, layer_idx: int) -> int:
        blocks = self.at_layer("nsa_select_topk", layer_idx)
        return self.at_layer("sliding_window_size", layer_idx) + blocks * self.select_block_size

    def keys_read(self, layer_idx: int, length: int) -> float:
        if self.is_dense(layer_idx):
            return self.dense_keys_read(layer_idx, length)
        window = min(self.at_layer("sliding_window_size", layer_idx), length)
        blocks = self.at_layer("nsa_select_topk", layer_idx) + (self.select_by == "key")
        older = length - window if self.gate == "mass" else length
        selected = min(blocks * self.select_block_size, older)
        summarised = older - selected if self.gate == "mass" else length
        return window + selected + -(-summarised // self.compress_block_size) * self.read_summaries

    @property
    def has_dense_form(self) -> bool:
        return self.gate == "mass"

    @property
    def alignment(self) -> int:
        return math.lcm(self.compress_block_size, self.select_block_size)
