"""What the primitives take and return.

Shapes throughout: B rows, H query heads, Hkv key heads, T queries, N keys, D head size.
Queries are (B, H, T, D), keys and values (B, Hkv, N, D), with any strides but a dense last dimension.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The log-sum-exp of a query that sees nothing. Finite, so that merging such parts makes no NaN.
EMPTY = -1e30

# Exponentials underflow near 2 ** -100, so summed probabilities below this may tie where they should not. A query
# whose top-k reaches so low is ranked by their logarithms instead, which costs more.
MIN_PROBABILITY = 2.0**-64


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of softmax statistics."""
    return torch.promote_types(dtype, torch.float32)


class Memo:
    """Caches values that every layer of a forward would otherwise compute again."""

    def __init__(self) -> None:
        self._memo: dict[Hashable, Any] = {}

    def once[Result](self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]


class Span(Memo):
    """Query t of row b sees the keys lo[b, t] <= j < hi[b, t].

    The bounds are (B, T), or (1, T) where all rows agree. Among the queries that see anything, neither falls along a
    row. No query sees more than `width` keys.
    """

    def __init__(self, lo: Tensor, hi: Tensor, width: int = 2**30) -> None:
        super().__init__()
        if lo.shape != hi.shape:
            lo, hi = torch.broadcast_tensors(lo, hi)
        self.lo, self.hi = lo.int().contiguous(), hi.int().contiguous()
        self.width = width

    def covers(self, keys: Tensor) -> Tensor:
        """Which of `keys`, broadcastable to (B, heads, T, n), each query sees."""
        return (keys >= self.lo[:, None, :, None]) & (keys < self.hi[:, None, :, None])

    def part(self, rows: slice, queries: slice) -> Span:
        rows = rows if len(self.lo) > 1 else slice(None)
        if self.lo[rows, queries].shape == self.lo.shape:
            return self
        return Span(self.lo[rows, queries], self.hi[rows, queries], width=self.width)


class Blocks(NamedTuple):
    """Lists of distinct key blocks. Block n holds the keys from n * size up to (n + 1) * size."""

    ids: Tensor  # (B, lists, T, n) int32, negative where unused; a list serves H / lists neighbouring heads
    size: int

    def are_shared(self, n_keys: int) -> bool:
        """Whether enough queries list an average block to make it pay to work block by block."""
        length, n_listed = self.ids.shape[2:]
        return self.size <= n_keys and length >= 32 and length * n_listed * self.size >= 8 * n_keys


class Picks(NamedTuple):
    """Lists of single keys: the best ones, and then a sample that stands in for the others."""

    ids: Tensor  # (B, lists, T, n) int32, negative where unused
    n_best: int
    log_weight: Tensor  # (B or 1, 1, T) float32: what a sampled key adds to its logit


class Partial(NamedTuple):
    """Attention over some of the keys, with the log-sum-exp by which such parts merge exactly."""

    out: Tensor  # (B, H, T, D), zero for a query that sees nothing
    lse: Tensor  # (B, H, T)


class AttentionParams(NamedTuple):
    """Everything about an attention call but its queries, keys and values."""

    span: Span
    scale: float
    only: Blocks | None = None  # read just these blocks of the span
    skip: Blocks | None = None  # read the span without these blocks; one list per key head
    dropout: float = 0.0
    seed: int = 0


class ScoringHeads(NamedTuple):
    """Query heads that score keys for a selection."""

    q: Tensor
    k: Tensor
    span: Span  # the keys under each head's softmax
    offset: Tensor | None = None  # (B, 1): key j is candidate j + offset
    lse: Tensor | None = None  # over the span, if the caller has it already
    dots: Tensor | None = None  # (B, T, H, N): q . k likewise, given only along with `lse`


class TopK(NamedTuple):
    """A top-k's candidates, its k (`count`), and how they are scored."""

    candidates: Span  # in units of `pool` keys; the last of the scoring heads see them all
    count: int  # type: ignore[assignment]  # hides tuple.count, which nothing needs
    lists: int | None  # probabilities are summed over H / lists heads; None ranks each head's own logits
    pool: int = 1  # a candidate's score is the sum over this many keys


class Probes(NamedTuple):
    """J sets of P queries, each of which takes a full softmax. P is a multiple of 4."""

    q: Tensor  # (J, P, D)
    kv_heads: Tensor  # (J,)
    stops: Tensor  # (J, P): a probe sees the keys before this one
    far: Tensor  # (J, 2): a range of keys, from one multiple of 64 to another
