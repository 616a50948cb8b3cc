from typing import Any, ClassVar

from .base import LAYER_FIELDS, TopKConfig, is_count

# For memory tokens that are added to pretrained weights. At this they cost under 1% of perplexity on ordinary text.
HIGHEST_ADDED_BIAS = -6.0


class MemorySparseConfig(TopKConfig):
    """Memory Sparse Attention with IndexCache (arXiv 2603.12201). docs/memory_sparse.md describes the fields."""

    model_type = "fewkeys_memory_sparse"
    mechanism = "memory_sparse"
    cache_fields = ("num_local_heads", "local_window_size", "dense_windows")
    module_fields = ("n_memory_tokens", "memory_bias_init", "ternary_projections", "dense_windows")
    budget_fields = (
        *("sparse_topk", "recent_window_size", "index_topk_freq", "index_topk_pattern", "index_scope"),
        *LAYER_FIELDS,
        *("strict_budget", "prefill_threshold", "cache_dtype"),
    )
    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "index_scope": "layer",
        "index_topk_freq": 1,  # an untrained layer does not pick the keys that the next one retrieves
        "strict_budget": False,
        "sparse_topk": 1792,
        "recent_window_size": 256,
        "ternary_projections": False,
        "n_memory_tokens": 0,
        "num_local_heads": 0,
        "memory_bias_init": -12.0,  # added memory tokens draw almost no attention, yet learn in a short training
    }

    n_memory_tokens: int = 32
    memory_bias_init: float = -3.5  # 32 memory tokens then start with the weight of one key, and hide no others
    sparse_topk: int | list[int] = 128
    local_window_size: int | list[int] = 256
    num_local_heads: int = None  # type: ignore[assignment]  # half the KV heads
    index_topk_freq: int = 2
    index_topk_pattern: str | None = None
    index_scope: str = "head"
    recent_window_size: int | list[int] = 0
    ternary_projections: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        kv_heads = self.num_key_value_heads or self.num_attention_heads
        if self.num_local_heads is None and is_count(kv_heads, 1):
            self.num_local_heads = kv_heads // 2
        super().__post_init__(**kwargs)

    def check_fields(self) -> None:
        super().check_fields()
        self.require_counts(0, "n_memory_tokens")
        self.require_counts(1, "index_topk_freq")
        self.require_per_layer(1, "sparse_topk")
        self.require_per_layer(1, "local_window_size")
        self.require_per_layer(0, "recent_window_size")
        self.require_choice("index_scope", "head", "layer")
        self.require_flags("ternary_projections")
        if not isinstance(self.memory_bias_init, int | float):
            self.refuse("memory_bias_init", "a number")
        if not is_count(self.num_local_heads, 0) or self.num_local_heads > self.num_key_value_heads:
            self.refuse("num_local_heads", f"an integer from 0 to num_key_value_heads ({self.num_key_value_heads})")
        pattern, depth = self.index_topk_pattern, self.num_hidden_layers
        if pattern is not None and not (
            isinstance(pattern, str)
            and len(pattern) == depth
            and set(pattern) <= {"F", "S"}
            and all(pattern[layer] == "F" for layer in self.sparse_layers[:1])
        ):
            self.refuse("index_topk_pattern", f"None, or {depth} letters F or S with an F for the first sparse layer")

    def full_layer_of(self, layer_idx: int) -> int:
        """The layer whose picks this one reads: itself if it is Full, else the nearest earlier Full one."""
        layers, pattern = self.sparse_layers, self.index_topk_pattern
        full = layers[:: self.index_topk_freq] if pattern is None else [n for n in layers if pattern[n] == "F"]
        return max([n for n in full if n <= layer_idx])

    @property
    def has_dense_form(self) -> bool:
        return True

    def ranks_single_keys(self, layer_idx: int) -> bool:
        """Whether a new token picks as in modeling/decode.py."""
        return self.index_scope == "layer" and not self.num_local_heads and self.full_layer_of(layer_idx) == layer_idx

    def budget(self, layer_idx: int) -> int:
        if self.num_local_heads:  # their picks come from the Full layer's window, which may be another
            return 0
        full = self.full_layer_of(layer_idx)
        return self.at_layer("sparse_topk", full) + min(
            self.at_layer("recent_window_size", n) for n in (full, layer_idx)
        )

    def keys_read(self, layer_idx: int, length: int) -> float:
        if self.is_dense(layer_idx):
            return self.dense_keys_read(layer_idx, length)
        picked = self.at_layer("sparse_topk", self.full_layer_of(layer_idx))
        far = min(picked + self.at_layer("recent_window_size", layer_idx), length)
        local = min(far, self.at_layer("local_window_size", layer_idx))
        return self.n_memory_tokens + far - (far - local) * self.num_local_heads / self.num_key_value_heads
