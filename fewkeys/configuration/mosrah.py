import copy
from collections.abc import Mapping
from typing import Any, Self

from .base import SLIDING, FewKeysConfig, pretrained_windows

_PRETRAINED_WINDOW = 1024


class MoSRAHConfig(FewKeysConfig):
    """Mixture of Sparse Routed Attention Heads, from Chris O'Quinn's SHRAM. docs/mosrah.md describes the fields."""

    model_type = "fewkeys_mosrah"
    mechanism = "mosrah"
    cache_fields = (
        *("num_mosrah_heads", "num_selected_heads", "num_global_heads"),
        *("window_size", "n_sink", "routing", "rope_mode"),
    )
    module_fields = ("num_mosrah_heads", "num_global_heads", "mosrah_rope_parameters")
    # TRL replaces our forward, loss included. It balances the routers only if it finds these two names.
    output_router_logits = False
    num_experts_per_tok = property(lambda self: self.num_selected_heads)

    num_mosrah_heads: int = 16
    num_selected_heads: int = 4
    num_global_heads: int = 1  # no gradient routes a query and the key that it needs to one head. Here all tokens meet
    window_size: int | list[int] = 128
    n_sink: int = 0
    routing: str = "topk"  # in rounds, a query and the key that it needs often cannot take the same head
    rope_mode: str = "main_sequence"
    mosrah_rope_parameters: dict[str, Any] | None = None
    router_aux_loss_coef: float = 0.01

    def __post_init__(self, **kwargs: Any) -> None:
        if self.mosrah_rope_parameters is None:
            self.mosrah_rope_parameters = {"rope_type": "default", "rope_theta": 10000.0}
        super().__post_init__(**kwargs)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        older = {"num_global_heads": 0} if "format_version" in config_dict else {}  # saved before the field
        return super().from_dict(older | config_dict, **kwargs)

    @classmethod
    def for_pretrained(cls, backbone: Mapping[str, Any], overrides: Mapping[str, Any]) -> Self:
        n_heads = overrides.get("num_selected_heads", max(backbone["num_key_value_heads"] // 2, 2))
        defaults = {
            "num_mosrah_heads": n_heads,
            "num_selected_heads": n_heads,
            "window_size": min(-(-backbone["max_position_embeddings"] // 8), _PRETRAINED_WINDOW),
            "n_sink": 4,
            "routing": "balanced",
            "num_global_heads": 0,
            "mosrah_rope_parameters": copy.deepcopy(overrides.get("rope_parameters") or backbone["rope_parameters"]),
            "dense_windows": None,
        }
        windows = pretrained_windows(backbone, overrides)
        if SLIDING in (overrides.get("layer_types") or ()):
            overrides = {**overrides, "sliding_window": windows}
        config, sizes = super().for_pretrained({**backbone, **defaults}, overrides), []
        # No layer sees further than it did. Routed heads rotate, so they cannot stand in for a layer without RoPE.
        for n, limit in enumerate(backbone["dense_windows"] or [None] * config.num_hidden_layers):
            keeps_all = config.at_layer("no_rope_layers", n) == 0 and isinstance(config.window_size, int)
            size = config.max_position_embeddings if keeps_all else config.at_layer("window_size", n)
            sizes.append(min(size, limit or size))
        config.window_size = sizes if len(set(sizes)) > 1 else sizes[0]
        return config

    def check_fields(self) -> None:
        super().check_fields()
        self.require_counts(2, "num_mosrah_heads", "num_selected_heads")
        self.require_counts(0, "n_sink", "num_global_heads")
        self.require_per_layer(1, "window_size")
        self.require_choice("routing", "balanced", "topk")
        self.require_choice("rope_mode", "main_sequence", "semantic_sequence")
        self.require_rope("mosrah_rope_parameters")
        heads = self.num_mosrah_heads
        if self.num_selected_heads > heads:
            self.refuse("num_selected_heads", f"at most num_mosrah_heads ({heads})")
        if self.routing == "balanced" and heads % self.num_selected_heads:
            self.refuse("num_selected_heads", f"a divisor of num_mosrah_heads ({heads}) when routing is 'balanced'")
        if not isinstance(self.router_aux_loss_coef, int | float) or not self.router_aux_loss_coef >= 0:
            self.refuse("router_aux_loss_coef", "a number of at least 0")

    def keys_read(self, layer_idx: int, length: int) -> float:
        """The other heads' keys are spread over the local heads, which makes the work comparable with theirs."""
        if self.is_dense(layer_idx):
            return self.dense_keys_read(layer_idx, length)
        far = self.num_selected_heads * -(-length // self.alignment) + self.num_global_heads * length
        return min(self.at_layer("window_size", layer_idx) + self.n_sink, length) + far / self.num_attention_heads

    @property
    def alignment(self) -> int:
        """The length of a routing round."""
        return self.num_mosrah_heads // self.num_selected_heads if self.routing == "balanced" else 1
