"""Records the keys that each call of an attention primitive shows to chosen queries, in one forward on a new cache."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..cache.base import FewKeysCache
from ..cache.storage import Buffer
from ..configuration.stock import is_stock
from ..ops.eager import visible_keys
from ..ops.layout import Layout
from ..ops.primitives import Primitives
from ..ops.types import AttentionParams, Blocks, Partial, ScoringHeads, Span

Reads = dict[str, Tensor]  # by part: (heads, queries, tokens), bool


class RecordingPrimitives(Primitives):
    """Computes as usual, and reports every attention call to `record`."""

    def __init__(self, record: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.record, self.n_calls = record, 0

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Partial:
        self.n_calls += 1
        self.record(q, k, params)
        return super()._attend(q, k, v, params)

    def scoring_band(self, q: Tensor, k: Tensor, v: Tensor, span: Span) -> tuple[Partial, ScoringHeads]:
        result = self.band(q, k, v, span)  # a fused kernel would pass `_attend` by
        return result, ScoringHeads(q, k, span, lse=result.lse)

    def window(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, *args: Any, **kwargs: Any) -> Tensor:
        before, out = self.n_calls, super().window(q, k, v, layout, *args, **kwargs)
        if self.n_calls == before:  # PyTorch's own causal attention ran
            self.record(q, k, AttentionParams(layout.span(), self.scale))
        return out


class Recorder:
    """Makes an empty cache's layers record one document of `length` tokens, whose slots are then its positions."""

    def __init__(self, model_config: Any, cache: FewKeysCache, layers: list[int], queries: list[int], length: int):
        self.cache, self.queries, self.length = cache, torch.tensor(queries), length
        self.reads: dict[int, Reads] = {}
        self.is_stock = is_stock(model_config)
        cache.is_temporary = True
        cache.activate_past_recording()  # windows stay in the buffers by which `_buffer_of` knows them
        for n in layers:
            cache.attention_layers[n].primitives = partial(RecordingPrimitives, partial(self._record, n))

    def _record(self, layer: int, q: Tensor, k: Tensor, params: AttentionParams) -> None:
        store, config, (name, unit) = self.cache.attention_layers[layer], self.cache.config, self._buffer_of(k)
        if name == "keys" and "routes" in store.tensors:
            return self._add(layer, "routed", self._routed(store.tensors["routes"], len(q), k, params))
        seen = _visible(params, self.queries[None], q.shape[1], k.shape[2])[0]
        if name == "summary_keys":
            part, seen = "summary", seen.repeat_interleave(unit, 2)[..., : self.length]
        elif name is None and not self.is_stock:  # growing_memory lists each token's own entries as one block
            part, seen = "memory", seen if params.only is None else seen.unflatten(2, (self.length, -1)).any(2)
            seen = seen[..., seen.any(1).any(0)]
        else:
            part = "selected" if params.only else "window" if params.span.width < self.length else "full"
        n_global = getattr(config, "num_global_heads", 0) * (not config.is_dense(layer))  # mosrah's
        if not self.is_stock and (others := config.num_attention_heads + n_global - len(seen)):  # local heads are first
            blank = seen.new_zeros(others, *seen.shape[1:])
            seen = torch.cat([seen, blank] if name == "window_keys" else [blank, seen])
        self._add(layer, part, seen)

    def _routed(self, routes: Tensor, n_heads: int, k: Tensor, params: AttentionParams) -> Tensor:
        """(L, Q, T), from a call whose rows are heads, each over its own tokens. `routes` counts heads from 1."""
        routed = (routes[0, 0, : self.length].cpu() == torch.arange(1, n_heads + 1)[:, None, None]).any(2)
        rank = (routed.cumsum(1) - 1).clamp(min=0)
        seen = _visible(params, rank[:, self.queries], 1, k.shape[2])[:, 0]
        seen = seen.gather(2, rank[:, None].expand(-1, len(self.queries), -1))
        return seen & routed[:, None] & routed[:, self.queries, None]

    def _buffer_of(self, k: Tensor) -> tuple[str | None, int]:
        """The name of the cache's buffer that these keys lie in, if any, and the tokens per entry."""
        for store in self.cache.attention_layers:
            for name, part in store.parts.items():
                if isinstance(part, Buffer) and part.value is not None and _address(part.value) == _address(k):
                    return name, part.unit
        return None, 1

    def _add(self, layer: int, part: str, seen: Tensor) -> None:
        reads = self.reads.setdefault(layer, {})
        reads[part] = reads[part] | seen if part in reads else seen


def _address(x: Tensor) -> tuple[torch.device, int]:
    return x.device, x.untyped_storage().data_ptr()


def _visible(params: AttentionParams, queries: Tensor, heads: int, n_keys: int) -> Tensor:
    """(rows, heads, Q, n_keys) on the CPU, for each row's queries (rows, Q). Only calls with one row list blocks."""

    def chosen(blocks: Blocks | None) -> Blocks | None:
        return blocks and Blocks(blocks.ids[:, :, queries[0].to(blocks.ids.device)].cpu(), blocks.size)

    lo, hi = (x.cpu().expand(len(queries), -1).gather(1, queries) for x in (params.span.lo, params.span.hi))
    params = params._replace(span=Span(lo, hi), only=chosen(params.only), skip=chosen(params.skip))
    return visible_keys(params, torch.arange(n_keys), heads).expand(-1, heads, -1, -1)
