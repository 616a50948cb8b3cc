"""What a stock model passes to its layers in place of a mask."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.layout import Layout, document_starts
from ..ops.types import Memo, Span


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

    def layout(self, alignment: int, position_ids: Tensor | None, cu_seq_lens: Tensor | None) -> Layout:
        """The layout of all the keys."""

        def build() -> Layout:
            n_past = self.live.shape[1] - self.length
            positions = position_ids if position_ids is not None and position_ids.ndim == 2 else None
            starts = document_starts(self.live[:, n_past:], positions, cu_seq_lens)
            if starts is not None:
                starts = torch.cat([self._past_start(positions, n_past), starts], 1)
            layout = Layout.without_past(self.live, starts, alignment)
            self._check_rule(layout)
            return layout

        return self.once("layout", build)

    def window_span(self, layout: Layout) -> Span:
        """The source's own sliding window. Like its cache, it counts columns, padding included."""

        def build() -> Span:
            assert self.window is not None
            left_behind = F.pad(layout.stop, (min(self.window, layout.stop.shape[1]), 0))[:, : layout.stop.shape[1]]
            whole = layout.last(self.length).span()
            return Span(torch.maximum(whole.lo, left_behind[:, -self.length :]), whole.hi)

        return self.once("window", build)

    def _past_start(self, positions: Tensor | None, n_past: int) -> Tensor:
        """A stock cache forgets documents, but the first live query's position tells where its own began."""
        past = self.live[:, :n_past]
        if positions is None:
            return torch.zeros_like(past)
        first_live = self.live[:, n_past:].int().argmax(1, keepdim=True)
        position = positions.expand(len(past), -1).gather(1, first_live)
        return past & (past.flip(1).cumsum(1).flip(1) == position)

    def _check_rule(self, layout: Layout) -> None:
        """Probes the model's own mask at the edges of what we take each query to see."""
        batch, n_keys = self.live.shape
        columns = torch.arange(n_keys, device=self.live.device)
        queries = columns[-self.length :].expand(batch, -1)
        oldest = (layout.opens_document * columns).cummax(1).values[:, -self.length :]
        oldest = torch.maximum(oldest, queries - (self.window or n_keys) + 1)
        rows = torch.arange(batch, device=columns.device)[:, None].expand_as(queries)

        def shown(keys: Tensor) -> Tensor:
            return self.rule(rows, rows * 0, queries + self.kv_offset, keys.clamp(0, n_keys - 1) + self.kv_offset)

        agrees = shown(oldest) & shown(queries) & ~(shown(queries + 1) & (queries + 1 < n_keys))
        if not (agrees | ~self.live[:, -self.length :]).all():
            raise _custom_mask()


def _custom_mask() -> ValueError:
    return ValueError(
        "This model masks attention by a rule other than causal, sliding or packed with positions from 0 (chunks or "
        'bidirectional parts, say), which sparse attention cannot keep. Use attn_implementation="sdpa".'
    )


@torch.compiler.disable
def stock_mask(
    batch_size: int,
    q_length: int,
    mask_function: Callable[..., Tensor],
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
    return StockMask(live, q_length, int(kv_offset), local_size, mask_function)
