"""Attention over listed blocks, walking each block along the queries that chose it (arXiv 2508.18224).

List entries are sorted by block and dealt out in equal runs, so a popular block is shared among many programs, and
a group of any size fills the tiles. Each entry gives a partial result, and `combine` merges those of a query.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import EMPTY, Reading
from .combine import combine
from .launch import bounds, cdiv, head_sizes, padded, pieces, strided, tile_for
from .tile_math import (
    LOG2E,
    NOTHING,
    add_to_vectors,
    hide_outside,
    load_upstream,
    load_vectors,
    product,
    softmax_gradient,
    softmax_store,
    store_vectors,
    vectors_at,
)

_PAIRS_PER_PROGRAM = 1024


@triton.jit(do_not_specialize=["span_step", "n_entries", "n_blocks", "n_keys", "length", "n_rows"])
def _by_block_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple, v_at: tl.tensor, v_strides: tl.tuple,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor, blocks_at: tl.tensor, entries_at: tl.tensor,
    parts_at: tl.tensor, part_lse_at: tl.tensor, upstream: tl.tuple, d_k_at: tl.tensor, d_v_at: tl.tensor,
    scale: tl.tensor, n_entries: tl.tensor, n_blocks: tl.tensor, n_keys: tl.tensor, length: tl.tensor, n_rows: tl.tensor,
    H: tl.constexpr, HKV: tl.constexpr, G: tl.constexpr, LISTED: tl.constexpr, SIZE: tl.constexpr, RUN: tl.constexpr,
    D: tl.constexpr, WIDE_D: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Partial outputs, or, given `upstream`, partial query gradients and the keys' and values' own."""
    position = tl.program_id(0) * RUN
    run = position + tl.arange(0, RUN)
    unused = n_rows * (H // G) * n_blocks
    run_blocks = tl.load(blocks_at + run, run < n_entries, other=0).to(tl.int32)
    run_blocks = tl.where(run < n_entries, run_blocks, unused)
    end = position + tl.sum((run_blocks < unused).to(tl.int32))
    while position < end:
        block = tl.load(blocks_at + position).to(tl.int32)
        count = tl.sum((run_blocks == block).to(tl.int32))
        unit = block // n_blocks
        row, first_head = unit // (H // G), unit % (H // G) * G
        kv_head, within = first_head // (H // HKV), tl.arange(0, KEYS)
        keys = block % n_blocks * SIZE + within
        stored = (within < SIZE) & (keys < n_keys)
        k = load_vectors(vectors_at(k_at, k_strides, row, kv_head, keys), stored, D, WIDE_D)
        v = load_vectors(vectors_at(v_at, v_strides, row, kv_head, keys), stored, D, WIDE_D)
        keys = tl.where(stored, keys, -1)
        d_k, d_v = tl.zeros([KEYS, WIDE_D], tl.float32), tl.zeros([KEYS, WIDE_D], tl.float32)
        for first in range(0, count * G, ROWS):
            pairs = first + tl.arange(0, ROWS)
            valid = pairs < count * G
            entry = tl.load(entries_at + position + pairs // G, valid, other=0).to(tl.int32) - unit * length * LISTED
            query, head = entry // LISTED, first_head + pairs % G
            places = (row * length + query) * H + head
            part_places = (entry % LISTED * (n_rows * length * H) + places).to(tl.int64)
            lo = tl.load(lo_at + row * span_step + query, valid, other=0)
            hi = tl.load(hi_at + row * span_step + query, valid, other=0)
            q = load_vectors(vectors_at(q_at, q_strides, row, head, query), valid, D, WIDE_D)
            if upstream is None:
                dots = hide_outside(product(q, tl.trans(k)), keys[None, :], lo[:, None], hi[:, None])
                top = tl.maximum(tl.max(dots, 1) * (scale * LOG2E), NOTHING)
                weights = tl.exp2(dots * (scale * LOG2E) - top[:, None])
                softmax_store(
                    parts_at, part_lse_at, part_places, valid, top, tl.sum(weights, 1), product(weights, v), D
                )
            else:
                d_out, lse, delta = load_upstream(upstream, places.to(tl.int64), valid, D, WIDE_D)
                dots = hide_outside(product(k, tl.trans(q)), keys[:, None], lo[None, :], hi[None, :])
                weights, d_logits = softmax_gradient(
                    dots, product(v, tl.trans(d_out)), lse[None, :], delta[None, :], scale
                )
                d_logits = (d_logits * scale).to(q.dtype)
                d_v = product(weights, d_out, d_v)
                d_k = product(d_logits, q, d_k)
                store_vectors(parts_at + part_places * D, product(tl.trans(d_logits), k), valid, D)
                tl.store(part_lse_at + part_places, 0.0, valid)
        if upstream is not None:
            key_places = ((row.to(tl.int64) * HKV + kv_head) * n_keys + keys) * D
            add_to_vectors(d_k_at + key_places, d_k, stored, D)
            add_to_vectors(d_v_at + key_places, d_v, stored, D)
        position += count


def fits_by_block(q: Tensor, size: int) -> bool:
    """Whether one tile holds a block."""
    return 8 < size <= 128 and padded(size) * padded(q.shape[3]) * q.element_size() <= 2**14


def _sorted_entries(ids: Tensor, units: int, n_blocks: int) -> tuple[Tensor, Tensor]:
    """The entries of (rows, lists, t, n), ordered by row, unit and block, with the unused ones last."""
    unused = len(ids) * units * n_blocks
    bases = torch.arange(0, unused, n_blocks, device=ids.device, dtype=ids.dtype).view(-1, units, 1, 1)
    blocks = torch.where((ids >= 0) & (ids < n_blocks), ids + bases, unused)
    return blocks.flatten().to(torch.int16 if unused < 2**15 else torch.int32).sort()


def _walk(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    reading: Reading,
    out: Tensor,
    lse: Tensor | None,
    upstream: tuple[Tensor, ...] = (),
    key_grads: tuple[Tensor, ...] = (),
) -> None:
    assert reading.only is not None
    (batch, heads, length, head_size), (ids, size), n_keys = q.shape, reading.only, k.shape[2]
    units, n_listed, n_blocks = max(k.shape[1], ids.shape[1]), ids.shape[3], cdiv(n_keys, size)
    group = heads // units
    run = padded(_PAIRS_PER_PROGRAM // group)
    tile = tile_for("by block backward" if upstream else "by block", q)._replace(keys=padded(size))
    options = tile.options() | head_sizes(q)
    options |= {"H": heads, "HKV": k.shape[1], "G": group, "LISTED": n_listed, "SIZE": size, "RUN": run}
    for rows, queries in pieces(batch, length, n_listed * heads * head_size * q.element_size()):
        piece = out[rows, queries]
        blocks, entries = _sorted_entries(ids[rows, :, queries], units, n_blocks)
        parts = piece.new_empty(n_listed, *piece.shape)
        part_lse = piece.new_full(parts.shape[:-1], EMPTY, dtype=torch.float32)
        _by_block_kernel[(cdiv(len(entries), run),)](
            *strided(q[rows, :, queries], k[rows], v[rows]),
            *bounds(reading.span.part(rows, queries)),
            *(blocks, entries, parts, part_lse),
            tuple(x[rows, queries] for x in upstream) or None,
            *([x[rows] for x in key_grads] or (None, None)),
            *(reading.scale, len(entries), n_blocks, n_keys, piece.shape[1], len(piece)),
            **options,
        )
        combine(parts, part_lse, piece, None if lse is None else lse[rows, queries])
        del parts  # before the next piece allocates its own


def attend_by_block(q: Tensor, k: Tensor, v: Tensor, reading: Reading, out: Tensor, lse: Tensor) -> None:
    _walk(q, k, v, reading, out, lse)


def attend_by_block_backward(
    q: Tensor, k: Tensor, v: Tensor, reading: Reading, upstream: tuple[Tensor, ...], grads: tuple[Tensor, ...]
) -> None:
    _walk(q, k, v, reading, grads[0], None, upstream, grads[1:])
