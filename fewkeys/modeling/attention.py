"""The projections that every mechanism starts from, and what its attention function is given."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ..cache.layer import CacheLayer
from ..cache.prefill import Prefill
from ..cache.window import Keys
from ..configuration.base import FewKeysConfig
from ..ops.layout import Layout
from ..ops.primitives import Primitives
from .layers import RMSNorm
from .parallel import HeadShard
from .prefix import Prefix, swap_in
from .rope import Rotation


class SharedIndices:
    """The keys that layers have picked in one forward, for later layers to read. They carry no gradient."""

    def __init__(self, keep_all: bool = False) -> None:
        self.keep_all = keep_all  # in training, gradient checkpointing comes back for earlier layers' picks
        self.by_layer: dict[int, list[Tensor]] = {}


class Step(NamedTuple):
    """What one layer's attention needs to know about the current forward."""

    config: Any  # the mechanism's
    layer_idx: int
    layout: Layout  # each new token's document, and its slot: its index in the KV cache
    cache: CacheLayer  # without a cache, a layer that keeps nothing
    indices: SharedIndices
    dense: bool = False  # attend to every key: under dense_prompt, or in the fast prefill, which may then sample
    dropout: float = 0.0
    scale: float | None = None  # of the logits, if not 1 / sqrt(D)
    rotation: Rotation | None = None  # only on our backbone; a stock model rotates by itself
    prefill: Prefill | None = None  # only under strict_budget=False
    approximate: bool = False  # these are new tokens, which may pick as in modeling/decode.py
    shard: HeadShard | None = None  # under tensor parallelism, if this process has only some of the heads
    prefix: Prefix | None = None  # under prefix tuning, the keys and values of the first tokens

    def primitives(self, q: Tensor) -> Primitives:
        return self.cache.primitives(self.config.backend, q, self.scale, self.dropout, self.layout.n_slots)

    def setting(self, name: str) -> Any:
        """This layer's value of a config field."""
        return self.config.at_layer(name, self.layer_idx)


class Attention(nn.Module):
    """Q, K, V and output projections under Llama's names, around `attend`.

    A mechanism without weights of its own overrides only `attend`, which stock models and calibration call too. One
    with weights overrides `forward`. That takes the normalised input, the residual stream, the step, and the tensors
    that the previous layer shared. It returns its output, followed by those that it shares with the next.
    """

    def __init__(
        self,
        config: FewKeysConfig,
        layer_idx: int,
        linear: type[nn.Linear] = nn.Linear,
        has_kv: bool = True,
        n_heads: int | None = None,  # of queries and keys alike, in place of the config's
    ) -> None:
        super().__init__()
        self.config, self.layer_idx, self.head_dim = config, layer_idx, config.head_dim
        self.uses_rope = config.at_layer("no_rope_layers", layer_idx) != 0
        width, bias = config.hidden_size, config.attention_bias
        q_width = (n_heads or config.num_attention_heads) * self.head_dim
        kv_width = (n_heads or config.num_key_value_heads) * self.head_dim
        self.q_proj = linear(width, q_width, bias)
        self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else None
        if has_kv:
            self.k_proj, self.v_proj = linear(width, kv_width, bias), linear(width, kv_width, bias)
            self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else None
        output_bias = config.attention_output_bias
        self.o_proj = linear(q_width, width, bias if output_bias is None else output_bias)

    @staticmethod
    def attend(q: Tensor, keys: Keys, step: Step) -> Tensor:
        """Rotated queries (B, H, T, D), and the keys and values so far -> (B, H, T, D)."""
        raise NotImplementedError

    def forward(self, x: Tensor, residual: Tensor, step: Step, *shared: Any) -> tuple[Any, ...]:
        q = self.rotate(self.queries(x), step)
        keys = step.cache.update(*self.keys_and_values(x, step), step.layout)
        return self.output(self.attend(q, keys, step)), *shared

    def queries(self, x: Tensor) -> Tensor:
        """(B, H, T, D), not yet rotated."""
        return self._heads(self.q_proj(x), self.q_norm)

    def keys_and_values(self, x: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        k, v = self.rotate(self._heads(self.k_proj(x), self.k_norm), step), self._heads(self.v_proj(x), None)
        return (k, v) if step.prefix is None else swap_in(step.prefix, k, v)

    def rotate(self, x: Tensor, step: Step) -> Tensor:
        assert step.rotation is not None
        return step.rotation.apply(x, self.config.backend) if self.uses_rope else x

    def output(self, heads: Tensor) -> Tensor:
        return self.o_proj(heads.transpose(1, 2).flatten(2))

    def _heads(self, x: Tensor, norm: RMSNorm | None) -> Tensor:
        x = x.unflatten(2, (-1, self.head_dim))
        return (x if norm is None else norm(x).to(x.dtype)).transpose(1, 2)


def dense_attention(q: Tensor, keys: Keys, step: Step) -> Tensor:
    """Over every key, or over the window of a sliding layer."""
    return step.primitives(q).window(q, *keys[:3], step.config.dense_window(step.layer_idx))


class DenseAttention(Attention):
    @staticmethod
    def attend(q: Tensor, keys: Keys, step: Step) -> Tensor:
        return (step.cache.attention_hook or dense_attention)(q, keys, step)


class WindowAttention(Attention):
    """Over the newest `window_size` keys and the first `n_sink`."""

    @staticmethod
    def attend(q: Tensor, keys: Keys, step: Step) -> Tensor:
        return step.primitives(q).window(q, *keys[:3], step.setting("window_size"), step.config.n_sink)
