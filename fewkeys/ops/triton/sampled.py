"""Drawing each tile's keys into a list, and FlashAttention over that list and the window. See `Primitives.sampled`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tiles import GOLDEN, HEAD_STEP, MOST_WEIGHT, NEIGHBOURS, SINKS, TILE, WINDOW, Draw, Tiles
from .launch import cdiv, head_sizes, strided, tile_for
from .tile_math import load_tile, load_vectors, matmul, softmax_start, softmax_step, store_vectors, vectors_at

_TILE, _WINDOW, _SINKS, _NEIGHBOURS = map(tl.constexpr, (TILE, WINDOW, SINKS, NEIGHBOURS))
_GOLDEN, _HEAD_STEP, _MOST_WEIGHT = map(tl.constexpr, (GOLDEN, HEAD_STEP, MOST_WEIGHT))
_KEYS_PER_DRAW = 1024


@triton.jit(do_not_specialize=["offset", "first_tile", "n_tiles"])
def _draw_kernel(
    scores_at: tl.tensor, drawn_at: tl.tensor, biases_at: tl.tensor, counts_at: tl.tensor,
    threshold: tl.tensor, offset: tl.tensor, scale: tl.tensor, first_tile: tl.tensor, n_tiles: tl.tensor,
    HKV: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Lists the keys drawn for one KV head and tile, with what to add to their dot products to weight them."""
    first_query = first_tile * _TILE
    kv_head, tile = tl.program_id(0) % HKV, n_tiles - 1 - tl.program_id(0) // HKV  # the longest first
    tile_start, list_id = first_query + tile * _TILE, kv_head.to(tl.int64) * n_tiles + tile
    row, count = list_id * (first_query + n_tiles * _TILE), tl.zeros([], tl.int32)
    gain = tl.sqrt_rn(tile_start.to(tl.float32)) / threshold
    for first in range(0, tile_start - _WINDOW, KEYS):
        keys = first + tl.arange(0, KEYS)
        valid = keys < tile_start - _WINDOW
        is_far, total = valid & (keys >= _SINKS), tl.zeros([KEYS], tl.float32)
        for shift in tl.static_range(-_NEIGHBOURS, _NEIGHBOURS + 1):
            total += tl.load(scores_at + row + keys + shift, is_far, other=0.0)
        scores = tl.maximum(tl.load(scores_at + row + keys, is_far, other=0.0), total / (2 * _NEIGHBOURS + 1))
        probabilities = tl.where(is_far, tl.minimum(scores * gain, 1.0), 1.0)
        multiples = (keys + (offset + tile + _HEAD_STEP * kv_head)).to(tl.float64) * tl.full([], _GOLDEN, tl.float64)
        is_drawn = valid & (probabilities > (multiples - tl.floor(multiples)).to(tl.float32))
        places = row + count + tl.cumsum(is_drawn.to(tl.int32)) - 1
        tl.store(drawn_at + places, keys, is_drawn)
        tl.store(biases_at + places, -tl.log(tl.maximum(probabilities, 1 / _MOST_WEIGHT)) / scale, is_drawn)
        count += tl.sum(is_drawn.to(tl.int32))
    tl.store(counts_at + list_id, count)


@triton.jit(do_not_specialize=["first_tile", "n_tiles"])
def _sampled_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple, v_at: tl.tensor, v_strides: tl.tuple,
    out_at: tl.tensor, out_strides: tl.tuple, drawn_at: tl.tensor, biases_at: tl.tensor, counts_at: tl.tensor,
    scale: tl.tensor, first_tile: tl.tensor, n_tiles: tl.tensor,
    G: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Attention of ROWS of the G * TILE queries that share a list. q and out are (Hkv, G, T, D)."""
    first_query = first_tile * _TILE
    PARTS: tl.constexpr = (G * _TILE + ROWS - 1) // ROWS
    rows, program = tl.program_id(0) % PARTS * ROWS + tl.arange(0, ROWS), tl.program_id(0) // PARTS
    kv_head, tile = program // n_tiles, n_tiles - 1 - program % n_tiles  # one head's keys stay in the L2 cache
    head, query, valid = rows // _TILE, tile * _TILE + rows % _TILE, rows < G * _TILE
    q = load_vectors(vectors_at(q_at, q_strides, kv_head, head, query), valid, D, PADDED_D)
    list_id, zero, everything = kv_head.to(tl.int64) * n_tiles + tile, kv_head * 0, tl.full([KEYS], True, tl.int1)
    row, count = list_id * (first_query + n_tiles * _TILE), tl.load(counts_at + list_id)
    row_max, row_sum, out = softmax_start(ROWS, PADDED_D)
    for first in range(0, count, KEYS):
        places = first + tl.arange(0, KEYS)
        keys = tl.load(drawn_at + row + places, places < count, other=0)
        biases = tl.load(biases_at + row + places, places < count, other=-float("inf"))
        k = load_vectors(vectors_at(k_at, k_strides, zero, kv_head, keys), everything, D, PADDED_D)
        dots = matmul(q, tl.trans(k)) + biases[None, :]
        v = load_vectors(vectors_at(v_at, v_strides, zero, kv_head, keys), everything, D, PADDED_D)
        row_max, row_sum, out = softmax_step(dots, v, scale, row_max, row_sum, out)
    tile_start = first_query + tile * _TILE
    for first in range(tile_start - _WINDOW, tile_start + _TILE, KEYS):
        dots = matmul(q, tl.trans(load_tile(k_at, k_strides, zero, kv_head, first, everything, D, PADDED_D)))
        dots = tl.where((first + tl.arange(0, KEYS))[None, :] <= (first_query + query)[:, None], dots, -float("inf"))
        v = load_tile(v_at, v_strides, zero, kv_head, first, everything, D, PADDED_D)
        row_max, row_sum, out = softmax_step(dots, v, scale, row_max, row_sum, out)
    store_vectors(vectors_at(out_at, out_strides, kv_head, head, query), out * (1.0 / row_sum)[:, None], valid, D)


def attend_sampled_triton(tiles: Tiles, scores: Tensor, draw: Draw, out: Tensor, scale: float) -> Tensor:
    kv_heads, n_tiles, _ = scores.shape
    q, out = (x.unflatten(0, (kv_heads, -1)) for x in (tiles.q, out))
    drawn = torch.empty_like(scores, dtype=torch.int32)
    lists = drawn, torch.empty_like(scores), drawn.new_empty(kv_heads, n_tiles)
    sizes, tile = (scale, tiles.first // TILE, n_tiles), tile_for("sampled", q)
    with torch.cuda.device_of(q):
        _draw_kernel[(kv_heads * n_tiles,)](scores, *lists, *draw, *sizes, HKV=kv_heads, KEYS=_KEYS_PER_DRAW)
        tensors = *strided(q, tiles.k[None], tiles.v[None]), out, out.stride()[:3]
        programs = kv_heads * n_tiles * cdiv(q.shape[1] * TILE, tile.rows)
        _sampled_kernel[(programs,)](*tensors, *lists, *sizes, G=q.shape[1], **head_sizes(q), **tile.options())
    return lists[2].sum()
