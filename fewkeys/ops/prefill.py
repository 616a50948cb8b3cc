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
import torch.nn.functional as F
from torch import Tensor

from .layout import Layout
from .primitives import Primitives
from .types import EMPTY, Partial, Probes, Span, accumulation_dtype

TILE = 128  # queries
_STRIDE, _FINE_STRIDE = 16, 2  # a head has one probe in this many queries
_OUTLIERS = 4  # further probes per head
# A head probes at the fine stride if its probes' squared probabilities over distant keys sum, on average, to more.
_PEAKED = 0.015
_WINDOW, _SINKS = 128, 64
DENSE_TAIL = 32  # a document's last tokens are read densely: they hold the question, and give the first new token
_MOST_WEIGHT = 8  # of a drawn key: a rare one that the probes misjudged would otherwise swamp the softmax
_TILES_AT_ONCE = 16
_GOLDEN = (5**0.5 - 1) / 2


class Sampling(NamedTuple):
    threshold: float  # 0 reads every key
    dense_below: int  # tokens before this index in their document are read densely
    n_following: Sequence[int]  # by row, or for all: the open document's tokens that later forwards will read
    seed: int  # decorrelates the layers' samples
    first_head: int = 0  # under tensor parallelism, the KV heads that earlier processes hold


def sampled_attention(
    ops: Primitives, q: Tensor, k: Tensor, v: Tensor, layout: Layout, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """(B, H, T, D), and the keys that the live queries read, summed. Probes count as half, since they read no values.

    Tiles count from the start of their document. One that is not wholly in this forward is read densely.
    """
    batch, length = len(q), q.shape[2]
    lo, hi = layout.start.expand(batch, length).clone(), (layout.stop * layout.live).expand(batch, length)
    if not (groups := sampling.threshold and list(_groups_of_tiles(layout, batch, sampling))):
        return ops.window(q, k, v, layout), (hi - lo).clamp(min=0).sum()
    far = Partial(torch.zeros_like(q), q.new_full(q.shape[:3], EMPTY, dtype=accumulation_dtype(q.dtype)))
    n_read = 0.0
    for row, columns, start, first_index in groups:
        tile_starts = first_index + TILE * torch.arange(len(columns) // TILE, device=q.device)
        own_k, own_v = (x[row, :, start : start + first_index + len(columns)] for x in (k, v))
        is_contiguous = int(columns[-1] - columns[0]) == len(columns) - 1
        here = slice(int(columns[0]), int(columns[-1]) + 1) if is_contiguous else columns
        scores, n_probed = _scores(ops, q[row][:, here], own_k, tile_starts)
        probabilities = _sample(scores, tile_starts, sampling)
        far.out[row][:, here], far.lse[row][:, here] = ops.sampled(q[row][:, here], own_k, own_v, probabilities)
        lo[row, here] = (start + tile_starts - _WINDOW).repeat_interleave(TILE)
        n_read += TILE * int(probabilities.count_nonzero()) / k.shape[1] + n_probed / 2 / q.shape[1]
    # `band` needs `lo` never to fall along a row. The dense tail resets it, so that gets a second call.
    is_tail = layout.live & (lo < lo.cummax(1).values)
    out = ops.merge([ops.band(q, k, v, Span(lo, hi * ~is_tail)), far])
    if is_tail.any():
        tail = slice(int(is_tail.any(0).int().argmax()), None)
        out[:, :, tail] += ops.band(q[:, :, tail], k, v, Span(lo[:, tail], (hi * is_tail)[:, tail])).out
    return out, round(n_read) + (hi - lo).clamp(min=0).sum()


def _groups_of_tiles(layout: Layout, batch: int, sampling: Sampling) -> Iterator[tuple[int, Tensor, int, int]]:
    """A row, the columns of consecutive tiles in it, their document's first slot, and their first index in it."""
    live, starts, index = (x.expand(batch, -1) for x in (layout.live, layout.start, layout.index))
    for row in range(batch):
        candidates = live[row] & (index[row] >= max(sampling.dense_below, _WINDOW + _SINKS))
        for start in starts[row][candidates].unique().tolist():
            columns = (candidates & (starts[row] == start)).nonzero()[:, 0]
            first, stop = int(index[row, columns[0]]), int(index[row, columns[-1]]) + 1
            following = sampling.n_following[row % len(sampling.n_following)] if start == starts[row, -1] else 0
            stop = min(stop, stop + following - DENSE_TAIL) // TILE * TILE
            for tile in range(-(-first // TILE) * TILE, stop, _TILES_AT_ONCE * TILE):
                yield row, columns[tile - first : min(tile + _TILES_AT_ONCE * TILE, stop) - first], start, tile


def _scores(ops: Primitives, q: Tensor, k: Tensor, tile_starts: Tensor) -> tuple[Tensor, int]:
    """Each key's RMS attention probability under each tile's probes (Hkv, tiles, N), and the logits that this took.

    q is (H, tiles * TILE, D), and k (Hkv, N, D).
    """
    group, n_tiles = len(q) // len(k), len(tile_starts)
    q = q.unflatten(0, (-1, group)).unflatten(2, (-1, TILE))  # (Hkv, group, tiles, TILE, D)

    def probes(kv_heads: Tensor, tiles: Tensor, heads: Tensor, places: Tensor) -> Probes:
        starts = tile_starts[tiles, None]
        far = torch.cat([torch.full_like(starts, _SINKS), starts - _WINDOW], 1)
        return Probes(q[kv_heads[:, None], heads, tiles[:, None], places], kv_heads, starts + places + 1, far)

    heads = torch.arange(group, device=q.device)[:, None, None]  # they probe at different queries
    even = torch.arange(0, TILE, _STRIDE, device=q.device) + (2 * heads + 1) * _STRIDE // (2 * group)
    distances = torch.linalg.vector_norm(q - q.mean(3, keepdim=True), dim=4, dtype=accumulation_dtype(q.dtype))
    places = torch.cat([even.expand(*q.shape[:3], -1), distances.topk(_OUTLIERS).indices], 3).transpose(1, 2)
    kv_heads, tiles = torch.ones(len(k), n_tiles, device=q.device).nonzero().unbind(1)
    coarse = probes(kv_heads, tiles, heads.repeat_interleave(places.shape[3]), places.flatten(2).flatten(0, 1))
    squares, peakedness = ops.probe(coarse, k)
    kv_heads, tiles, heads = (peakedness.view(len(k), n_tiles, group, -1).mean(3) > _PEAKED).nonzero().unbind(1)
    fine = probes(kv_heads, tiles, heads[:, None], torch.arange(1, TILE, _FINE_STRIDE, device=q.device))
    if len(tiles):
        squares.index_add_(0, kv_heads * n_tiles + tiles, ops.probe(fine, k)[0], alpha=1 / group)
    return squares.sqrt_().unflatten(0, (-1, n_tiles)), int(coarse.stops.sum() + fine.stops.sum())


def _sample(scores: Tensor, tile_starts: Tensor, sampling: Sampling) -> Tensor:
    """(Hkv, tiles, N): one over the weight of each key before a tile's window, or 0 if it was not drawn."""
    first, n_keys = int(tile_starts[0]), int(tile_starts[-1]) - _WINDOW
    means = F.pad(scores[..., : n_keys + 13], (13, 0))
    for gap in 1, 3, 9:  # three sums of three make a centred sum of 27
        means = (means[..., : -2 * gap] + means[..., gap:-gap]).add_(means[..., 2 * gap :])
    thresholds = sampling.threshold * tile_starts[:, None].to(scores.dtype).rsqrt()
    probabilities = torch.maximum(means.div_(27), scores[..., :n_keys], out=means).div_(thresholds).clamp_(max=1)
    probabilities[..., :_SINKS] = 1
    older = torch.arange(first - _WINDOW, n_keys, device=scores.device) < tile_starts[:, None] - _WINDOW
    probabilities[..., first - _WINDOW :] *= older
    # Multiples of the golden ratio spread evenly and need no random state. Each head and tile starts elsewhere.
    head_step = 101
    offset = first // TILE + 1009 * sampling.seed + head_step * sampling.first_head
    steps = torch.arange(n_keys + len(tile_starts) + head_step * len(scores), dtype=torch.float64, device=scores.device)
    uniform = steps.add_(offset).mul_(_GOLDEN).frac_().to(scores.dtype)
    is_drawn = probabilities > uniform.as_strided(probabilities.shape, (head_step, 1, 1))
    return probabilities.clamp_(min=1 / _MOST_WEIGHT).mul_(is_drawn)
