"""The projections that every mechanism starts from, and plain windowed attention."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ..cache.layer import CacheLayer
from ..configuration.base import FewKeysConfig
from ..ops.layout import Layout
from ..ops.primitives import Primitives
from .layers import RMSNorm
from .rope import Rotation


class Step(NamedTuple):
    """What a layer needs to know about the current forward. Nothing in it carries a gradient to another layer."""

    layout: Layout
    rotation: Rotation
    cache: CacheLayer
    dense: bool = False  # these tokens are read without a budget


class Attention(nn.Module):
    """Q, K, V and output projections under Llama's names.

    A mechanism's forward takes the normalised input, the residual stream, the step, and what the previous layer shared.
    It returns its output followed by what it shares with the next.
    """

    def __init__(
        self, config: FewKeysConfig, layer_idx: int, linear: type[nn.Linear] = nn.Linear, has_kv: bool = True
    ) -> None:
        super().__init__()
        self.config, self.layer_idx, self.head_dim = config, layer_idx, config.head_dim
        self.uses_rope = config.at_layer("no_rope_layers", layer_idx) != 0
        width, bias = config.hidden_size, config.attention_bias
        q_width, kv_width = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        self.q_proj = linear(width, q_width, bias)
        self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else None
        if has_kv:
            self.k_proj, self.v_proj = linear(width, kv_width, bias), linear(width, kv_width, bias)
            self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else None
        output_bias = config.attention_output_bias
        self.o_proj = linear(q_width, width, bias if output_bias is None else output_bias)

    def queries(self, x: Tensor) -> Tensor:
        """(B, H, T, D), not yet rotated."""
        return self._heads(self.q_proj(x), self.q_norm)

    def keys_and_values(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        return self.rotate(self._heads(self.k_proj(x), self.k_norm), step), self._heads(self.v_proj(x), None)

    def rotate(self, x: Tensor, step: Step) -> Tensor:
        return step.rotation.apply(x, self.config.backend) if self.uses_rope else x

    def primitives(self, q: Tensor, step: Step) -> Primitives:
        dropout = self.config.attention_dropout if self.training else 0.0
        return Primitives(self.config.backend, q, dropout=dropout, n_keys=step.layout.n_slots)

    def output(self, heads: Tensor) -> Tensor:
        return self.o_proj(heads.transpose(1, 2).flatten(2))

    def _heads(self, x: Tensor, norm: RMSNorm | None) -> Tensor:
        x = x.unflatten(2, (-1, self.head_dim))
        return (x if norm is None else norm(x).to(x.dtype)).transpose(1, 2)


class WindowAttention(Attention):
    def __init__(self, config: FewKeysConfig, layer_idx: int, window: int, sinks: int = 0) -> None:
        super().__init__(config, layer_idx)
        self.window, self.sinks = window, sinks

    def forward(self, x: Tensor, residual: Tensor, step: Step, *shared: Any) -> tuple[Any, ...]:
        q = self.rotate(self.queries(x), step)
        k, v, layout, _ = step.cache.extend_window(*self.keys_and_values(x, step), step.layout)
        return self.output(self.primitives(q, step).window(q, k, v, layout, self.window, self.sinks)), *shared
