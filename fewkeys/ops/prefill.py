"""Sparse attention for a long prompt, in which each tile of queries shares one sample of the keys.

Per-query picks must be gathered query by query, which costs as much as dense attention. A shared list is gathered once
and then multiplied at full speed. For each tile of queries and each KV head:

1. A few of each head's queries, the probes, take a full softmax: some evenly spaced, and those least like the rest,
   such as a number in prose. Where the probes attend to few distant keys, as in retrieval, the head's other queries
   will want other keys, so half of them probe too. A key's score is the root mean square of the probes'
   probabilities, raised to its neighbours' mean score, since the next query often wants the next key.
2. A key is drawn with probability min(1, score * sqrt(position) / threshold), and weighted by the inverse, up to 8. So
   the keys that matter are all read, and a sample stands in for the others. The square root lets the number of keys
   grow with the context, while their share falls.
3. The first 64 keys (the attention sinks), the tile's own and the 128 before it are always read.

A token's output depends on the later queries of its tile, so no loss or score may be computed this way. Thresholds
follow XAttention (arXiv 2503.16428), and sampling the remainder follows vAttention (arXiv 2510.05688).
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import Layout
from .primitives import Primitives
from .tiles import HEAD_STEP, SINKS, TILE, WINDOW, Draw, ProbeSets, Tiles
from .types import Span, accumulation_dtype

_STRIDE, _FINE_STRIDE = 16, 2  # a head has one probe in this many queries
_OUTLIERS = 4  # further probes per head
# A head probes at the fine stride if its probes' squared probabilities over distant keys sum, on average, to more.
_PEAKED = 0.015
DENSE_TAIL = 32  # a document's last tokens are read densely: they hold the question, and give the first new token
# A CPU takes as many tiles at once as its cache holds. A GPU needs more, to have work while Python launches the next.
_CPU_TILES, _GPU_SCORES = 16, 2**26


class Sampling(NamedTuple):
    threshold: float  # 0 reads every key
    dense_below: int  # tokens before this index in their document are read densely
    n_following: Sequence[int]  # by row, or for all: the open document's tokens that later forwards will read
    seed: int  # decorrelates the layers' samples
    first_head: int = 0  # under tensor parallelism, the KV heads that earlier processes hold
    fewest_logits: int = 0  # per head: a document's tiles in one forward are read densely if that takes fewer


class _Tiling(NamedTuple):
    """What decides the tiles, besides the layout. Layers mostly agree on it."""

    batch: int
    dense_below: int
    n_following: tuple[int, ...]
    fewest_logits: int
    at_once: int


class _Group(NamedTuple):
    """Consecutive tiles of one document."""

    row: int
    columns: slice | Tensor
    keys: slice  # slots
    first: int  # the first query's index in the document


class _Plan(NamedTuple):
    groups: list[_Group]
    dense: list[tuple[slice, Span]]  # the runs of columns in which some row has a token outside the tiles
    n_read: Tensor  # by those tokens, and in the tiles' windows


def sampled_attention(
    ops: Primitives, q: Tensor, k: Tensor, v: Tensor, layout: Layout, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """(B, H, T, D), and the keys that the live queries read, summed. Probes count as half, since they read no values.

    Tiles count from the start of their document. One that is not wholly in this forward is read densely.
    """
    dense_below = sampling.dense_below if sampling.threshold else layout.n_slots
    at_once = _CPU_TILES if q.is_cpu else max(_GPU_SCORES // (k.shape[1] * layout.n_slots), 1)
    tiling = _Tiling(len(q), dense_below, tuple(sampling.n_following), sampling.fewest_logits, at_once)
    plan = layout.once(tiling, lambda: _plan(layout, tiling))  # only the first layer waits for the device
    if not plan.groups:
        return ops.window(q, k, v, layout), plan.n_read
    out = q.new_empty(q.transpose(1, 2).shape).transpose(1, 2)
    for run, span in plan.dense:
        if layout.plain and layout.fresh and run.start == 0:  # fused attention can take these
            out[:, :, run] = ops.window(q[:, :, run], k[:, :, run], v[:, :, run], _beginning(layout, run.stop))
        else:
            out[:, :, run] = ops.band(q[:, :, run], k, v, span).out
    n_read = plan.n_read.double()
    for row, columns, keys, first in plan.groups:
        tiles, own_out = Tiles(q[row][:, columns], k[row, :, keys], v[row, :, keys]), out[row][:, columns]
        scores, n_probed = _scores(ops, tiles)
        draw = Draw(sampling.threshold, first // TILE + 1009 * sampling.seed + HEAD_STEP * sampling.first_head)
        n_drawn = ops.sampled(tiles, scores, draw, own_out)
        if isinstance(columns, Tensor):
            out[row][:, columns] = own_out
        n_read = n_read.add(n_drawn, alpha=TILE / k.shape[1]).add(n_probed, alpha=0.5 / q.shape[1])
    return out, n_read.round().long()


def _beginning(layout: Layout, length: int) -> Layout:
    return layout.once(("beginning", length), lambda: Layout.without_past(layout.live[:, :length], None))


def _plan(layout: Layout, tiling: _Tiling) -> _Plan:
    span = layout.span()
    widths = (span.hi - span.lo).clamp(min=0).expand(tiling.batch, -1)
    if tiling.dense_below + TILE > layout.n_slots or not (groups := list(_groups(layout, tiling))):
        return _Plan([], [], widths.sum())
    in_tiles = torch.zeros_like(widths, dtype=torch.bool)
    for group in groups:
        in_tiles[group.row, group.columns] = True
    is_dense = torch.nn.functional.pad(~in_tiles.all(0), (1, 1))
    edges, outside = is_dense.diff().nonzero()[:, 0].tolist(), Span(span.lo, span.hi * ~in_tiles, span.width)
    dense = [(run, outside.part(slice(None), run)) for run in map(slice, edges[::2], edges[1::2], strict=True)]
    return _Plan(groups, dense, torch.where(in_tiles, WINDOW + layout.index % TILE + 1, widths).sum())


def _groups(layout: Layout, tiling: _Tiling) -> Iterator[_Group]:
    batch, dense_below, n_following, fewest_logits, at_once = tiling
    live, starts, index = (x.cpu().expand(batch, -1) for x in (layout.live, layout.start, layout.index))
    for row in range(batch):
        candidates = live[row] & (index[row] >= max(dense_below, WINDOW + SINKS))
        for start in starts[row][candidates].unique().tolist():
            columns = (candidates & (starts[row] == start)).nonzero()[:, 0]
            first, stop = int(index[row, columns[0]]), int(index[row, columns[-1]]) + 1
            following = n_following[row % len(n_following)] if start == starts[row, -1] else 0
            stop = min(stop, stop + following - DENSE_TAIL) // TILE * TILE
            if (stop - first) * (stop + first) // 2 < fewest_logits:
                continue
            for tile in range(-(-first // TILE) * TILE, stop, at_once * TILE):
                own = columns[tile - first : min(tile + at_once * TILE, stop) - first]
                run = slice(int(own[0]), int(own[-1]) + 1)
                here = run if run.stop - run.start == len(own) else own.to(layout.live.device)
                yield _Group(row, here, slice(start, start + tile + len(own)), tile)


def _scores(ops: Primitives, tiles: Tiles) -> tuple[Tensor, Tensor]:
    """Each key's RMS attention probability under each tile's probes (Hkv, tiles, N), and the logits that this took."""
    q, kind = tiles.grouped, accumulation_dtype(tiles.q.dtype)
    kv_heads, group, n_tiles = q.shape[:3]
    heads = torch.arange(group, device=q.device)[:, None]  # they probe at different queries
    even = torch.arange(0, TILE, _STRIDE, device=q.device) + (2 * heads + 1) * _STRIDE // (2 * group)
    distances = torch.linalg.vector_norm(q - q.mean(3, keepdim=True), dim=4, dtype=kind).transpose(1, 2)
    places = torch.cat([even.expand(kv_heads, n_tiles, -1, -1), distances.topk(_OUTLIERS).indices], 3)
    squares = q.new_zeros(kv_heads, n_tiles, tiles.k.shape[1], dtype=kind)
    coarse = ProbeSets(
        (heads * TILE + places).flatten(2)[:, :, None], q.new_ones(kv_heads, n_tiles, 1, dtype=torch.bool)
    )
    is_peaked = ops.probe(tiles, coarse, squares).view_as(places).mean(3) > _PEAKED
    fine = heads * TILE + torch.arange(1, TILE, _FINE_STRIDE, device=q.device)
    ops.probe(tiles, ProbeSets(fine.expand(kv_heads, n_tiles, -1, -1), is_peaked), squares)
    n_probes = places.shape[3] + fine.shape[1] * is_peaked
    middles = torch.arange(tiles.first + TILE // 2, tiles.k.shape[1], TILE, device=q.device)
    return squares.sqrt_(), (n_probes * middles[:, None]).sum()
