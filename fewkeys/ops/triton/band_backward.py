"""The gradients of attention over spans."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import AttentionParams, Span
from .band import band_query_gradient
from .band_tiles import (
    SIZES,
    band_arguments,
    chunks_with_bitmasks,
    listed_blocks,
    load_span,
    split_by_masking,
    tile_rows,
)
from .bitmask import bitmask_row, mask_by_bitmask
from .launch import cdiv, key_gradients, splits_for
from .tile_math import (
    add_to_vectors,
    load_tile,
    load_upstream,
    load_vectors,
    mask_outside,
    matmul,
    softmax_gradient,
    split_range,
    store_vectors,
    vectors_at,
)


@triton.jit(do_not_specialize=SIZES)
def _band_keys_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple, v_at: tl.tensor, v_strides: tl.tuple,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor, bitmask_at: tl.tensor, n_words: tl.tensor,
    scale: tl.tensor, length: tl.tensor, n_keys: tl.tensor,
    d_k_at: tl.tensor, d_v_at: tl.tensor, upstream: tl.tuple, query_ranges: tl.tensor, splits: tl.tensor,
    H: tl.constexpr, HKV: tl.constexpr, G: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
    LISTS: tl.constexpr, BIT_KEYS: tl.constexpr, KEEP: tl.constexpr, EXCLUSIVE: tl.constexpr,
) -> None:  # fmt: skip
    """d_k and d_v (B, HKV, N, D) for one tile of keys, summed over G heads of the queries that see it.

    `upstream` is the token-major d_out, lse and delta. Unless the program is the tile's only one (EXCLUSIVE), it adds
    its results atomically.
    """
    n_tiles = tl.cdiv(n_keys, KEYS)
    split, program = tl.program_id(0) % splits, tl.program_id(0) // splits
    head_set, tile = program // n_tiles, program % n_tiles
    row, first_head = head_set // (H // G), head_set % (H // G) * G
    kv_head, keys = first_head // (H // HKV), tile * KEYS + tl.arange(0, KEYS)
    stored = keys < n_keys
    k = load_tile(k_at, k_strides, row, kv_head, tile * KEYS, stored, D, PADDED_D)
    v = load_tile(v_at, v_strides, row, kv_head, tile * KEYS, stored, D, PADDED_D)
    query_ranges += (tl.where(span_step > 0, row, 0) * n_tiles + tile) * 4
    start, stop = split_range(tl.load(query_ranges), tl.load(query_ranges + 3), split, splits, ROWS // G)
    phases = split_by_masking(start, tl.load(query_ranges + 1), tl.load(query_ranges + 2), stop, ROWS // G)
    query_step, group_head, used = tile_rows(G, ROWS)
    q_offsets = query_step * q_strides[2] + group_head.to(tl.int64) * q_strides[1]
    d_k, d_v = tl.zeros([KEYS, PADDED_D], tl.float32), tl.zeros([KEYS, PADDED_D], tl.float32)
    for phase in tl.static_range(3):
        for first in range(phases[phase], phases[phase + 1], ROWS // G):
            valid = used if phase == 1 else used & (first + query_step < stop)
            q = load_vectors(vectors_at(q_at, q_strides, row, first_head, first) + q_offsets, valid, D, PADDED_D)
            first_vector = (row.to(tl.int64) * length + first) * H + first_head
            d_out, lse, delta = load_upstream(upstream, first_vector, query_step * H + group_head, valid, D, PADDED_D)
            dots = matmul(k, tl.trans(q))
            if phase != 1 or bitmask_at is not None:
                lo, hi = load_span(lo_at, hi_at, span_step, row, first + query_step, valid)
            if phase != 1:
                dots = mask_outside(dots, keys[:, None], lo[None, :], hi[None, :])
            if bitmask_at is not None:
                bitmask = bitmask_row(
                    bitmask_at, n_words, row, first_head + group_head, first + query_step, length, H, LISTS
                )
                dots = tl.trans(
                    mask_by_bitmask(tl.trans(dots), bitmask, n_words, valid, lo, tile * KEYS, BIT_KEYS, KEEP)
                )
            d_weights = matmul(v, tl.trans(d_out))
            weights, d_logits = softmax_gradient(dots, d_weights, lse[None, :], delta[None, :], scale)
            d_v = matmul(weights, d_out, d_v)
            d_k = matmul(d_logits, q, d_k)
    key_offsets = ((row.to(tl.int64) * HKV + kv_head) * n_keys + keys) * D
    if EXCLUSIVE:
        store_vectors(d_k_at + key_offsets, d_k * scale, stored, D)
        store_vectors(d_v_at + key_offsets, d_v, stored, D)
    elif stop > start:
        add_to_vectors(d_k_at + key_offsets, d_k * scale, stored, D)
        add_to_vectors(d_v_at + key_offsets, d_v, stored, D)


def _query_ranges(span: Span, n_keys: int, keys: int) -> Tensor:
    """(rows, tiles, 4): edges of the queries that see each tile of keys. Those between the middle two see all of it."""

    def search() -> Tensor:
        sees = span.hi > span.lo
        lo, hi = (torch.stack([span.lo, span.hi]) * sees).cummax(2).values
        firsts = torch.arange(0, n_keys, keys, device=lo.device, dtype=lo.dtype).repeat(len(lo), 1)
        searches = [(hi, firsts + 1), (hi, firsts + keys), (lo, firsts + 1), (lo, firsts + keys)]
        return torch.stack([torch.searchsorted(bound, key, out_int32=True) for bound, key in searches], 2)

    return span.once(("query_ranges", n_keys, keys), search)


def attend_band_backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, upstream: tuple[Tensor, ...], d_q: Tensor
) -> tuple[Tensor, ...]:
    if listed_blocks(params) is None:
        return _gradients(q, k, v, params, None, upstream, d_q)
    grads = key_gradients(k)
    for rows, queries, part, bitmask in chunks_with_bitmasks(params, k.shape[2]):
        own = tuple(x[rows, queries] for x in upstream), d_q[rows, queries], tuple(x[rows] for x in grads)
        _gradients(q[rows, :, queries], k[rows], v[rows], part, bitmask, *own)
    return grads


def _gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: AttentionParams,
    bitmask: Tensor | None,
    upstream: tuple[Tensor, ...],
    d_q: Tensor,
    grads: tuple[Tensor, ...] = (),
) -> tuple[Tensor, ...]:
    """Fills `d_q`, and returns the gradients of the keys and values, added to `grads` if those are given."""
    band_query_gradient(q, k, v, params, bitmask, upstream, d_q)
    arguments, options = band_arguments("band dkv", q, k, v, params, bitmask)
    (batch, heads, length, _), n_keys, group = q.shape, k.shape[2], options["G"]
    programs = batch * heads // group * cdiv(n_keys, options["KEYS"])
    splits = splits_for(programs, length * group // options["ROWS"] // 8, q.device, waves=16)
    exclusive = not grads and splits == 1 and group == heads // k.shape[1]
    grads = (k.new_empty(k.shape), v.new_empty(v.shape)) if exclusive else grads or key_gradients(k)
    query_ranges = _query_ranges(params.span, n_keys, options["KEYS"])
    _band_keys_kernel[(programs * splits,)](
        *arguments, *grads, upstream, query_ranges, splits, EXCLUSIVE=exclusive, **options
    )
    return grads
