import math

from .base import SparseConfig

FORCED_BLOCKS = 3  # the first block and the two newest


class NSAConfig(SparseConfig):
    """Native Sparse Attention (Yuan et al., arXiv 2502.11089). docs/nsa.md describes the fields."""

    model_type = "fewkeys_nsa"
    mechanism = "nsa"
    cache_fields = ("compress_block_size", "select_block_size", "select_by", "read_summaries", "dense_windows")

    compress_block_size: int = 16
    select_block_size: int = 64
    nsa_select_topk: int | list[int] = 16
    sliding_window_size: int | list[int] = 256
    select_by: str = "query"
    gate: str = "sigmoid"
    read_summaries: bool = True

    def check_fields(self) -> None:
        super().check_fields()
        self.require_counts(1, "compress_block_size", "select_block_size")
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

    def keys_read(self, layer_idx: int, length: int) -> float:
        if own_window := self.at_layer("dense_windows", layer_idx):
            return min(own_window, length)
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
