"""The squared attention probabilities that sets of probes give each key. See `Primitives.probe`.

One pass over the keys finds each probe's log-sum-exp, and a second sums the squares. Both take the wanted sets as one
list per KV head, whose length stays on the device.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tiles import SINKS, TILE, WINDOW, ProbeSets, Tiles
from .launch import cdiv, head_sizes, padded, strided, tile_for, tile_sources
from .tile_math import (
    EMPTY_LSE,
    INT_MAX,
    LOG2E,
    load_tile,
    load_vectors,
    matmul,
    store_vectors,
    vectors_at,
)

_TILE, _WINDOW, _SINKS = tl.constexpr(TILE), tl.constexpr(WINDOW), tl.constexpr(SINKS)
_SIZES = ["first_tile", "n_tiles"]  # not worth a compilation each


@triton.jit(do_not_specialize=_SIZES)
def _probe_statistics_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple,
    queries_at: tl.tensor, order_at: tl.tensor, ends_at: tl.tensor,
    listed_at: tl.tensor, lse_at: tl.tensor, far_sums_at: tl.tensor,
    scale: tl.tensor, first_tile: tl.tensor, n_tiles: tl.tensor,
    HKV: tl.constexpr, S: tl.constexpr, P: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """For ROWS probes of one KV head's list, stores their vectors and base-2 log-sum-exps in the list's order, and
    their sums over the far keys in that of `queries`.
    """
    first_query = first_tile * _TILE
    kv_head, n_sets = tl.program_id(0) % HKV, n_tiles * S
    n_probes = tl.load(ends_at + (kv_head + 1) * n_tiles - 1).to(tl.int32) * P
    block = tl.cdiv(n_probes, ROWS) - 1 - tl.program_id(0) // HKV  # the longest first
    if block >= 0:
        probe = block * ROWS + tl.arange(0, ROWS)
        valid, head_first = probe < n_probes, kv_head.to(tl.int64) * n_sets
        set_id = tl.load(order_at + head_first + tl.minimum(probe, n_probes - 1) // P).to(tl.int32)
        in_queries, in_list = (head_first + set_id) * P + probe % P, head_first * P + probe
        query, tile_start = tl.load(queries_at + in_queries).to(tl.int32), set_id // S * _TILE
        q = load_vectors(
            vectors_at(q_at, q_strides, kv_head, query // _TILE, tile_start + query % _TILE), valid, D, PADDED_D
        )
        store_vectors(listed_at + in_list * D, q, valid, D)
        stops, far_stops = first_query + tile_start + query % _TILE + 1, first_query + tile_start - _WINDOW
        # All keys of the middle phase are far from every probe, and need no mask.
        MIDDLE: tl.constexpr = (_SINKS + KEYS - 1) // KEYS * KEYS
        stop, end_of_middle = tl.max(stops), tl.maximum(tl.min(far_stops) // KEYS * KEYS, MIDDLE)
        phases = 0, MIDDLE, end_of_middle, stop
        row_max = tl.full([ROWS], EMPTY_LSE, tl.float32)
        row_sum, far_sum = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
        for phase in tl.static_range(3):
            for first in range(phases[phase], phases[phase + 1], KEYS):
                keys = first + tl.arange(0, KEYS)
                stored = tl.full([KEYS], True, tl.int1) if phase == 1 else keys < stop
                dots = matmul(q, tl.trans(load_tile(k_at, k_strides, kv_head * 0, kv_head, first, stored, D, PADDED_D)))
                if phase != 1:
                    dots = tl.where(keys[None, :] < stops[:, None], dots, -float("inf"))
                new_max = tl.maximum(row_max, tl.max(dots, 1) * (scale * LOG2E))
                weights, rescale = tl.exp2(dots * (scale * LOG2E) - new_max[:, None]), tl.exp2(row_max - new_max)
                row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
                if phase != 1:
                    weights = tl.where((keys[None, :] >= _SINKS) & (keys[None, :] < far_stops[:, None]), weights, 0.0)
                far_sum = far_sum * rescale * rescale + tl.sum(weights * weights, 1)
        tl.store(lse_at + in_list, row_max + tl.log2(row_sum), valid)
        tl.store(far_sums_at + in_queries, far_sum / (row_sum * row_sum), valid)


@triton.jit(do_not_specialize=_SIZES)
def _probe_squares_kernel(
    k_at: tl.tensor, k_strides: tl.tuple, order_at: tl.tensor, ends_at: tl.tensor,
    listed_at: tl.tensor, lse_at: tl.tensor, squares_at: tl.tensor,
    scale: tl.tensor, first_tile: tl.tensor, n_tiles: tl.tensor,
    HKV: tl.constexpr, S: tl.constexpr, P: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds to `squares` for KEYS keys, from the listed sets of every later tile.

    No other program adds to these keys, so the sums have a fixed order.
    """
    first_query = first_tile * _TILE
    kv_head, first = tl.program_id(0) % HKV, tl.program_id(0) // HKV * KEYS
    keys, n_keys = first + tl.arange(0, KEYS), first_query + n_tiles * _TILE
    k = load_tile(k_at, k_strides, kv_head * 0, kv_head, first, keys < n_keys, D, PADDED_D)
    n_earlier = tl.maximum(first - first_query + _TILE, 0) // _TILE  # tiles that start at or before these keys
    ends_at += kv_head * n_tiles - 1
    begin, end = (
        tl.load(ends_at + n_earlier, n_earlier > 0, other=0).to(tl.int32),
        tl.load(ends_at + n_tiles).to(tl.int32),
    )
    head_first = kv_head.to(tl.int64) * n_tiles * S
    PARTS: tl.constexpr = (P + ROWS - 1) // ROWS
    for part in range(begin * PARTS, end * PARTS):
        places = part % PARTS * ROWS + tl.arange(0, ROWS)
        in_list, valid = (head_first + part // PARTS) * P + places, places < P
        dots = matmul(k, tl.trans(load_vectors(listed_at + in_list * D, valid, D, PADDED_D)))
        lse = tl.load(lse_at + in_list, valid, other=INT_MAX)
        squares = tl.sum(tl.exp2(dots * (2 * scale * LOG2E) - 2 * lse[None, :]), 1) * (1.0 / (S * P))
        tile = tl.load(order_at + head_first + part // PARTS).to(tl.int32) // S
        row_at = squares_at + (kv_head.to(tl.int64) * n_tiles + tile) * n_keys
        tl.atomic_add(row_at + keys, squares, keys < first_query + tile * _TILE, sem="relaxed")


def probe_triton(tiles: Tiles, sets: ProbeSets, squares: Tensor, scale: float) -> Tensor:
    q, k = tiles.q.unflatten(0, (len(tiles.k), -1)), tiles.k[None]
    kv_heads, n_tiles, n_sets, size = shape = sets.queries.shape
    order = sets.wanted.flatten(1).sort(descending=True, stable=True).indices  # the wanted sets, by tile
    ends = sets.wanted.sum(2).cumsum(1)  # of each tile's sets in that list
    listed, (lse, far_sums) = q.new_empty(*shape, q.shape[3]), squares.new_empty(2, *shape).unbind()
    sizes, options = (scale, tiles.first // TILE, n_tiles), head_sizes(q) | {"HKV": kv_heads, "S": n_sets, "P": size}
    with torch.cuda.device_of(q):
        tile = tile_for("probe statistics", q)
        inputs = *strided(q), *tile_sources(tile.keys, k), sets.queries.contiguous(), order, ends
        programs = kv_heads * cdiv(shape[1:].numel(), tile.rows)
        _probe_statistics_kernel[(programs,)](*inputs, listed, lse, far_sums, *sizes, **options, **tile.options())
        tile = tile_for("probe squares", q)
        options |= tile._replace(rows=min(tile.rows, padded(size))).options()
        programs = kv_heads * cdiv(k.shape[2] - TILE, tile.keys)
        _probe_squares_kernel[(programs,)](*strided(k), order, ends, listed, lse, squares, *sizes, **options)
    return far_sums
