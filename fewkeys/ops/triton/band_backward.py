"""The gradients of attention over spans."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import AttentionParams, Span
from .band import band_query_gradient
from .band_tiles import SIZES, band_arguments, listed_blocks, load_span, marked_pieces, phases_between, tile_rows
from .launch import cdiv, key_gradients, splits_for
from .marks import hide_by_marks, marks_of
from .tile_math import (
    add_to_vectors,
    hide_outside,
    load_run,
    load_upstream,
    load_vectors,
    product,
    share_of,
    softmax_gradient,
    store_vectors,
    vectors_at,
)


@triton.jit(do_not_specialize=SIZES)
def _band_keys_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple, v_at: tl.tensor, v_strides: tl.tuple,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor, marks_at: tl.tensor, n_words: tl.tensor,
    scale: tl.tensor, length: tl.tensor, n_keys: tl.tensor,
    d_k_at: tl.tensor, d_v_at: tl.tensor, upstream: tl.tuple, readers: tl.tensor, splits: tl.tensor,
    H: tl.constexpr, HKV: tl.constexpr, G: tl.constexpr, D: tl.constexpr, WIDE_D: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
    LISTS: tl.constexpr, GRAIN: tl.constexpr, KEEP: tl.constexpr, ALONE: tl.constexpr,
) -> None:  # fmt: skip
    """Walks a tile of keys along the queries that read it. Unless it is `ALONE` with them, it adds its results."""
    n_tiles = tl.cdiv(n_keys, KEYS)
    split, program = tl.program_id(0) % splits, tl.program_id(0) // splits
    unit, tile = program // n_tiles, program % n_tiles
    row, first_head = unit // (H // G), unit % (H // G) * G
    kv_head, keys = first_head // (H // HKV), tile * KEYS + tl.arange(0, KEYS)
    stored = keys < n_keys
    k = load_run(k_at, k_strides, row, kv_head, tile * KEYS, stored, D, WIDE_D)
    v = load_run(v_at, v_strides, row, kv_head, tile * KEYS, stored, D, WIDE_D)
    readers += (tl.where(span_step > 0, row, 0) * n_tiles + tile) * 4
    start, stop = share_of(tl.load(readers), tl.load(readers + 3), split, splits, ROWS // G)
    phases = phases_between(start, tl.load(readers + 1), tl.load(readers + 2), stop, ROWS // G)
    later, member, used = tile_rows(G, ROWS)
    q_offsets = later * q_strides[2] + member.to(tl.int64) * q_strides[1]
    d_k, d_v = tl.zeros([KEYS, WIDE_D], tl.float32), tl.zeros([KEYS, WIDE_D], tl.float32)
    for phase in tl.static_range(3):
        for first in range(phases[phase], phases[phase + 1], ROWS // G):
            valid = used if phase == 1 else used & (first + later < stop)
            q = load_vectors(vectors_at(q_at, q_strides, row, first_head, first) + q_offsets, valid, D, WIDE_D)
            first_place = (row.to(tl.int64) * length + first) * H + first_head
            d_out, lse, delta = load_upstream(upstream, first_place, later * H + member, valid, D, WIDE_D)
            dots = product(k, tl.trans(q))
            if phase != 1 or marks_at is not None:
                lo, hi = load_span(lo_at, hi_at, span_step, row, first + later, valid)
            if phase != 1:
                dots = hide_outside(dots, keys[:, None], lo[None, :], hi[None, :])
            if marks_at is not None:
                marks = marks_of(marks_at, n_words, row, first_head + member, first + later, length, H, LISTS)
                dots = tl.trans(hide_by_marks(tl.trans(dots), marks, n_words, valid, lo, tile * KEYS, GRAIN, KEEP))
            d_weights = product(v, tl.trans(d_out))
            weights, d_logits = softmax_gradient(dots, d_weights, lse[None, :], delta[None, :], scale)
            d_v = product(weights, d_out, d_v)
            d_k = product(d_logits, q, d_k)
    key_places = ((row.to(tl.int64) * HKV + kv_head) * n_keys + keys) * D
    if ALONE:
        store_vectors(d_k_at + key_places, d_k * scale, stored, D)
        store_vectors(d_v_at + key_places, d_v, stored, D)
    elif stop > start:
        add_to_vectors(d_k_at + key_places, d_k * scale, stored, D)
        add_to_vectors(d_v_at + key_places, d_v, stored, D)


def _readers(span: Span, n_keys: int, keys: int) -> Tensor:
    """(rows, tiles, 4): bounds on the queries of each tile of keys. Those between the middle two see all of it."""

    def search() -> Tensor:
        sees = span.hi > span.lo
        lo, hi = (torch.stack([span.lo, span.hi]) * sees).cummax(2).values
        firsts = torch.arange(0, n_keys, keys, device=lo.device, dtype=lo.dtype).repeat(len(lo), 1)
        marks = [(hi, firsts + 1), (hi, firsts + keys), (lo, firsts + 1), (lo, firsts + keys)]
        return torch.stack([torch.searchsorted(bound, key, out_int32=True) for bound, key in marks], 2)

    return span.once(("readers", n_keys, keys), search)


def attend_band_backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, upstream: tuple[Tensor, ...], d_q: Tensor
) -> tuple[Tensor, ...]:
    if listed_blocks(params) is None:
        return _gradients(q, k, v, params, None, upstream, d_q)
    grads = key_gradients(k)
    for rows, queries, part, marks in marked_pieces(params, k.shape[2]):
        own = tuple(x[rows, queries] for x in upstream), d_q[rows, queries], tuple(x[rows] for x in grads)
        _gradients(q[rows, :, queries], k[rows], v[rows], part, marks, *own)
    return grads


def _gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: AttentionParams,
    marks: Tensor | None,
    upstream: tuple[Tensor, ...],
    d_q: Tensor,
    grads: tuple[Tensor, ...] = (),
) -> tuple[Tensor, ...]:
    """Fills `d_q`, and returns the gradients of the keys and values, added to `grads` if those are given."""
    band_query_gradient(q, k, v, params, marks, upstream, d_q)
    arguments, options = band_arguments("band dkv", q, k, v, params, marks)
    (batch, heads, length, _), n_keys, group = q.shape, k.shape[2], options["G"]
    programs = batch * heads // group * cdiv(n_keys, options["KEYS"])
    splits = splits_for(programs, length * group // options["ROWS"] // 8, q.device, waves=16)
    alone = not grads and splits == 1 and group == heads // k.shape[1]
    grads = (k.new_empty(k.shape), v.new_empty(v.shape)) if alone else grads or key_gradients(k)
    readers = _readers(params.span, n_keys, options["KEYS"])
    _band_keys_kernel[(programs * splits,)](*arguments, *grads, upstream, readers, splits, ALONE=alone, **options)
    return grads
