"""What a stock model passes to its layers in place of a mask. It tells each layer where its tokens and keys lie."""

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from ..cache.base import FewKeysCache
from ..cache.storage import Buffer
from ..cache.window import Keys
from ..configuration.base import FewKeysConfig
from ..configuration.stock import effective_window, mechanism_config
from ..modeling.attention import SharedIndices, Step
from ..ops.layout import Layout, document_starts
from ..ops.primitives import Attend
from ..ops.quantization import is_quantized
from ..ops.types import Memo
from .context import Documents, ForwardContext, int8_refusal
from .support import refusal

_ALL = slice(None)


class StockMask(Memo):
    """Made once per forward, for the full layers or for the sliding ones."""

    ndim = 4  # transformers leaves a finished mask alone
    is_fixed_step = False

    def __init__(self, window: int | None, rule: Callable[..., Tensor]) -> None:
        """`rule(row, head, query, key)` is the model's own mask, by columns."""
        super().__init__()
        self.window, self.rule = window, rule
        self.plain_steps: dict[Hashable, Attend] = {}  # by the form of a layer's arguments; see `plain_step`

    def takes_plain_step(self, k: Tensor, v: Tensor) -> bool:
        """Stands in for `prepare`, if these are all of a layer's own keys and values as its cache returned them."""
        return False

    def prepare(
        self, cache_class: type[FewKeysCache], module: Any, k: Tensor, v: Tensor, documents: Documents
    ) -> tuple[Keys, Step]:
        """The keys and values that the layer was handed, by slot, and its step."""
        raise NotImplementedError

    def slots_before_window(self, device: torch.device) -> Tensor:
        """(B, T): the slots that each new token's window has left behind. It counts columns, padding included."""
        raise NotImplementedError

    def contiguous(self) -> StockMask:
        return self

    def __getitem__(self, index: Any) -> StockMask:
        """Gemma 4's last layers keep only the newest queries. We tell that from the queries themselves."""
        queries = index[2] if isinstance(index, tuple) and len(index) == 4 else None
        if not isinstance(queries, slice) or index != (_ALL, _ALL, slice(queries.start, None), _ALL):
            raise _custom_mask()
        return self

    @property
    def dtype(self) -> torch.dtype:
        raise _custom_mask()  # only a layer that goes on to edit its mask asks

    def __add__(self, other: Any) -> NoReturn:
        raise refusal("adds its mask to attention logits of its own")

    __radd__ = __add__

    def _shows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Whether the model's own mask lets each query see one key. Both are columns (B, T)."""
        rows = torch.arange(len(keys), device=keys.device)[:, None].expand_as(keys)
        return self.rule(rows, rows * 0, queries, keys)

    def _check_rule(self, new: Layout, batch_size: int, first_key: int, first_query: int) -> None:
        """Probes the model's own mask at the edges of what we take each new token to see."""
        length = new.live.shape[1]
        queries = torch.arange(first_query, first_query + length, device=new.live.device).expand(batch_size, -1)
        oldest = (new.opens_document * queries).cummax(1).values.clamp(min=first_key)
        if self.window is not None:
            oldest = torch.maximum(oldest, queries - self.window + 1)
        following = (queries + 1).clamp(max=first_query + length - 1)
        sees_ahead = self._shows(queries, following) & (following > queries)
        if not ((self._shows(queries, oldest) & self._shows(queries, queries) & ~sees_ahead) | ~new.live).all():
            raise _custom_mask()


class CachedMask(StockMask):
    """On one of our caches, whose `update` has returned the keys by slot."""

    def __init__(
        self, window: int | None, rule: Callable[..., Tensor], context: ForwardContext, layout: Layout
    ) -> None:
        super().__init__(window, rule)
        self.context, self.layout, self.is_fixed_step = context, layout, context.is_fixed_step
        self.source: tuple[int, Keys] | None = None

    def prepare(
        self, cache_class: type[FewKeysCache], module: Any, k: Tensor, v: Tensor, documents: Documents
    ) -> tuple[Keys, Step]:
        context = self.context
        if self.source is None and context.ids.shape[1] > 1:  # not sooner: Qwen2-MoE makes a mask that no layer takes
            self._check_rule(self.layout, len(context.ids), 0, int(context.n_past))
        n = own = _depth(module, context.config)
        if context.updated is not None:
            own = context.updated[0]  # a looped or shared layer has several cache layers
            n = own if n is None else n
        if n is None or own is None:
            raise _unnumbered()
        # A layer that made no update shares the keys of the latest one under the same mask.
        self.source, context.updated = context.updated or self.source, None
        if self.source is None or self.source[1].keys.shape[2] != k.shape[2]:
            raise refusal("attends to other keys than those in its cache")
        updated, (cached_k, cached_v, frame, offset) = self.source
        if is_quantized(cached_k) and not (k is cached_k and v is cached_v):
            raise int8_refusal()
        kept = context.config.dense_window(updated)
        if kept is not None and kept != (self.window or context.config.dense_window(n)):
            if context.config.at_layer("dense_windows", updated) is None and self.window is None:
                raise ValueError(f"Layer {n} reads layer {updated}'s keys, so layer_types must make it slide alike.")
            raise refusal("has a cache that forgets keys which its layers should see")
        store, layout = context.cache.attention_layers[own], self.layout.to(k.device)
        keys = Keys(k, v, frame.to(k.device), None if offset is None else offset.to(k.device))
        return keys, Step(context.config, n, layout, store, context.indices, context.dense, prefill=context.prefill)

    def takes_plain_step(self, k: Tensor, v: Tensor) -> bool:
        context = self.context
        if context.updated is None:
            return False
        n, keys = context.updated
        store = context.cache.attention_layers[n]
        if keys.keys is not k or keys.values is not v or store.window is not None:
            return False
        self.source, context.updated = context.updated, None
        store.skip_selection()
        return True

    def slots_before_window(self, device: torch.device) -> Tensor:
        assert self.window is not None
        return self.context.cache.metadata.slots_before(self.context.ids.shape[1], self.window).to(device)


class UncachedMask(StockMask):
    """Without a cache, or on one of transformers'. Each layer brings all its keys, by column."""

    def __init__(
        self,
        window: int | None,
        rule: Callable[..., Tensor],
        model_config: PreTrainedConfig,
        live: Tensor,
        length: int,
        first_key: int,
        n_keys: int,
    ) -> None:
        """`live` covers the keys from column `first_key` on, which end with `length` queries."""
        super().__init__(window, rule)
        self.model_config = model_config
        self.live, self.length, self.first_key, self.n_keys = live, length, first_key, n_keys
        self.whole: Layout | None = None
        self.shape = len(live), 1, length, n_keys  # transformers reads it where a decoder is handed a finished mask

    def prepare(
        self, cache_class: type[FewKeysCache], module: Any, k: Tensor, v: Tensor, documents: Documents
    ) -> tuple[Keys, Step]:
        if self.window is None and self.first_key:
            raise refusal("has a cache that forgets keys which its layers should see")
        if k.shape[2] != self.n_keys:
            raise refusal(
                f"has {k.shape[2]} keys in a layer where its mask has {self.n_keys}, as after pruning a cache"
            )
        config: Any = self.once("config", lambda: mechanism_config(cache_class.config_class, self.model_config))
        if self.whole is None:
            self.whole = self._layout(config.alignment if self.window is None else 1, documents)
        whole, n = self.whole.to(k.device), _depth(module, config)
        if n is None:  # Zamba's layers take turns with one attention module
            n = next(self.once("turns", lambda: (i for i, x in enumerate(config.dense_windows) if x is None)), None)
        if n is None:
            raise _unnumbered()
        # A static cache hands over its unused end too.
        k, v = (Buffer(None, kept=False).append(x[:, :, : self.live.shape[1]], whole) for x in (k, v))
        new = whole.once("new tokens", lambda: whole.last(self.length))
        store = cache_class.layer_class(config, n, kept=False)
        indices = self.once("indices", lambda: SharedIndices(keep_all=module.training))
        return Keys(k, v, new), Step(config, n, new, store, indices)

    def slots_before_window(self, device: torch.device) -> Tensor:
        assert self.window is not None and self.whole is not None
        stop = self.whole.stop.to(device)
        return F.pad(stop, (min(self.window, stop.shape[1]), 0))[:, : stop.shape[1]][:, -self.length :]

    def _layout(self, alignment: int, documents: Documents) -> Layout:
        """Of all the keys."""
        n_past, positions = self.live.shape[1] - self.length, documents.position_ids
        starts = document_starts(self.live[:, n_past:], *documents)
        if starts is None and not n_past and self.window != 1:  # then the model's own mask tells
            columns = torch.arange(self.length, device=self.live.device).expand_as(self.live)
            starts = self.live & ~self._shows(columns, (columns - 1).clamp(min=0))
        if starts is not None:
            starts = torch.cat([self._past_start(positions, n_past), starts], 1)
        layout = Layout.without_past(self.live, starts, alignment)
        self._check_rule(layout.last(self.length), len(self.live), self.first_key, self.first_key + n_past)
        return layout

    def _past_start(self, positions: Tensor | None, n_past: int) -> Tensor:
        """A stock cache forgets documents, but the first live query's position tells where its own began."""
        past = self.live[:, :n_past]
        if positions is None:
            return torch.zeros_like(past)
        first_live = self.live[:, n_past:].int().argmax(1, keepdim=True)
        position = positions.to(past.device).expand(len(past), -1).gather(1, first_live)
        return past & (past.flip(1).cumsum(1).flip(1) == position)


def _depth(module: Any, config: FewKeysConfig) -> int | None:
    n = getattr(module, "layer_idx", None)
    return n if isinstance(n, int) and 0 <= n < config.num_hidden_layers else None


def _unnumbered() -> ValueError:
    return refusal("has attention layers that are not numbered by depth, and does not run them once each")


def _custom_mask() -> ValueError:
    return refusal("masks attention by a rule other than causal, sliding, or packed with positions from 0")


def stock_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    config: PreTrainedConfig,
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | None = None,
    **_: Any,
) -> StockMask:
    """The mask function that is registered under our names."""
    if hasattr(attention_mask, "prepare"):  # generate, or the model around this decoder, has made it already
        return attention_mask
    if use_vmap or (local_size and local_size == vars(config).get("attention_chunk_size")):
        raise _custom_mask()
    window = effective_window(local_size, config)
    if not isinstance(q_offset, int | Tensor):  # our caches answer with the running forward
        return CachedMask(window, mask_function, q_offset, q_offset.begin(attention_mask, q_length, device))
    return _uncached_mask(
        window, mask_function, config, attention_mask, batch_size, q_length, kv_length, q_offset, kv_offset, device
    )


@torch.compiler.disable
def _uncached_mask(
    window: int | None,
    rule: Callable[..., Tensor],
    config: PreTrainedConfig,
    mask: Tensor | None,
    batch_size: int,
    length: int,
    n_keys: int,
    first_query: int | Tensor,
    first_key: int,
    device: torch.device | None,
) -> UncachedMask:
    stop = int(first_query) + length
    if mask is None:
        mask = torch.ones(batch_size, stop, dtype=torch.bool, device=device)
    elif mask.shape[1] < stop:
        raise ValueError(f"attention_mask covers {mask.shape[1]} tokens, but there are {stop} with the cache.")
    return UncachedMask(window, rule, config, mask[:, first_key:stop], length, int(first_key), int(n_keys))
