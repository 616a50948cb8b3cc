"""What a stock model passes to its layers in place of a mask."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from ..configuration.pretrained import real_window
from ..ops.layout import Layout, document_starts
from ..ops.types import Memo, Span
from .support import refusal

_ALL = slice(None)


class StockMask(Memo):
    """Made once per forward. It carries the token layout, and the picks that layers share."""

    ndim = 4  # transformers leaves a finished mask alone

    def __init__(
        self, live: Tensor, length: int, kv_offset: int, window: int | None, rule: Callable[..., Tensor]
    ) -> None:
        super().__init__()
        self.live, self.length = live, length  # `live` covers the keys, which end with `length` queries
        self.kv_offset, self.window, self.rule = kv_offset, window, rule
        self.picks: dict[int, Tensor] = {}

    def contiguous(self) -> "StockMask":
        return self

    def __getitem__(self, index: Any) -> "StockMask":
        """Gemma 4's last layers keep only the newest queries. We tell that from the queries themselves."""
        queries = index[2] if isinstance(index, tuple) and len(index) == 4 else None
        if not isinstance(queries, slice) or index != (_ALL, _ALL, slice(queries.start, None), _ALL):
            raise _custom_mask()
        return self

    @property
    def dtype(self) -> torch.dtype:
        raise _custom_mask()  # only a layer that goes on to edit its mask asks

    def layout(self, alignment: int, position_ids: Tensor | None, cu_seq_lens: Tensor | None) -> Layout:
        """The layout of all the keys."""

        def build() -> Layout:
            n_past = self.live.shape[1] - self.length
            positions = position_ids if position_ids is not None and position_ids.ndim == 2 else None
            starts = document_starts(self.live[:, n_past:], positions, cu_seq_lens)
            if starts is None and not n_past and self.window != 1:  # some families pass their layers no positions
                starts = self.live & ~self._shows(self._queries() - 1)
            if starts is not None:
                starts = torch.cat([self._past_start(positions, n_past), starts], 1)
            layout = Layout.without_past(self.live, starts, alignment)
            self._check_rule(layout)
            return layout

        return self.once("layout", build)

    def window_span(self, layout: Layout, n_queries: int) -> Span:
        """The source's own sliding window. Like its cache, it counts columns, padding included."""

        def build() -> Span:
            assert self.window is not None
            left_behind = F.pad(layout.stop, (min(self.window, layout.stop.shape[1]), 0))[:, : layout.stop.shape[1]]
            whole = layout.last(n_queries).span()
            return Span(torch.maximum(whole.lo, left_behind[:, -n_queries:]), whole.hi)

        return self.once(("window", n_queries), build)

    def _past_start(self, positions: Tensor | None, n_past: int) -> Tensor:
        """A stock cache forgets documents, but the first live query's position tells where its own began."""
        past = self.live[:, :n_past]
        if positions is None:
            return torch.zeros_like(past)
        first_live = self.live[:, n_past:].int().argmax(1, keepdim=True)
        position = positions.expand(len(past), -1).gather(1, first_live)
        return past & (past.flip(1).cumsum(1).flip(1) == position)

    def _queries(self) -> Tensor:
        """(B, T): the queries' columns."""
        batch, n_keys = self.live.shape
        return torch.arange(n_keys - self.length, n_keys, device=self.live.device).expand(batch, -1)

    def _shows(self, keys: Tensor) -> Tensor:
        """Whether the model's own mask lets each query see one key, given by its column in `keys` (B, T)."""
        batch, n_keys = self.live.shape
        rows = torch.arange(batch, device=keys.device)[:, None].expand_as(keys)
        return self.rule(rows, rows * 0, self._queries() + self.kv_offset, keys.clamp(0, n_keys - 1) + self.kv_offset)

    def _check_rule(self, layout: Layout) -> None:
        """Probes the model's own mask at the edges of what we take each query to see."""
        queries, n_keys = self._queries(), self.live.shape[1]
        opens = layout.opens_document * torch.arange(n_keys, device=queries.device)
        oldest = torch.maximum(opens.cummax(1).values[:, -self.length :], queries - (self.window or n_keys) + 1)
        agrees = self._shows(oldest) & self._shows(queries) & ~(self._shows(queries + 1) & (queries + 1 < n_keys))
        if not (agrees | ~self.live[:, -self.length :]).all():
            raise _custom_mask()


def _custom_mask() -> ValueError:
    return refusal("masks attention by a rule other than causal, sliding, or packed with positions from 0")


@torch.compiler.disable
def stock_mask(
    batch_size: int,
    q_length: int,
    mask_function: Callable[..., Tensor],
    config: PreTrainedConfig,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | None = None,
    **_: Any,
) -> StockMask:
    """The mask function that is registered under our names."""
    if isinstance(attention_mask, StockMask):  # under a static cache, generate has made it already
        return attention_mask
    if use_vmap:
        raise _custom_mask()
    stop = int(q_offset) + q_length
    if attention_mask is None:
        live = torch.ones(batch_size, stop - kv_offset, dtype=torch.bool, device=device)
    elif attention_mask.shape[1] < stop:
        raise ValueError(
            f"attention_mask covers {attention_mask.shape[1]} tokens, but there are {stop} with the cache."
        )
    else:
        live = attention_mask[:, kv_offset:stop]
    return StockMask(live, q_length, int(kv_offset), real_window(local_size, config), mask_function)
