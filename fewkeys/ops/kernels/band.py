"""Attention over spans, for prefill and, with split keys, for decoding.

A tile's rows are consecutive (query, head of the group) pairs, so any group size fills it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import Reading, Span
from .combine import Parts
from .launch import bounds, cdiv, head_sizes, padded, splits_for, strided, tile_for
from .tile_math import (
    FAR,
    add_to_vectors,
    hide_outside,
    load_upstream,
    load_vectors,
    product,
    share_of,
    softmax_gradient,
    softmax_start,
    softmax_step,
    softmax_store,
    store_vectors,
    vectors_at,
)

_SIZES = ["span_step", "length", "n_keys", "n_places", "splits", "n_skipped"]


@triton.jit
def _rows(
    first: tl.tensor,
    row: tl.tensor,
    kv_head: tl.tensor,
    length: tl.tensor,
    HKV: tl.constexpr,
    G: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """A tile's queries, their heads, their places among all (B, T, H), and which of them exist."""
    pairs = first + tl.arange(0, ROWS)
    query, head = pairs // G, kv_head * G + pairs % G
    return query, head, (row.to(tl.int64) * length + query) * (HKV * G) + head, query < length


@triton.jit
def _reach(lo: tl.tensor, hi: tl.tensor, split: tl.tensor, splits: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """Four marks along the keys. Between the middle two, every row that sees anything sees all."""
    sees = hi > lo
    first, stop = share_of(tl.min(tl.where(sees, lo, FAR // 2)), tl.max(tl.where(sees, hi, 0)), split, splits, KEYS)
    stop = tl.maximum(stop, first)
    open_from = first + tl.cdiv(tl.maximum(tl.max(tl.where(sees, lo, 0)) - first, 0), KEYS) * KEYS
    open_from = tl.minimum(open_from, stop)
    open_to = open_from + tl.maximum(tl.minimum(tl.min(tl.where(sees, hi, FAR)), stop) - open_from, 0) // KEYS * KEYS
    return first, open_from, open_to, stop


@triton.jit
def _load_skipped(
    skip: tl.tensor,
    unit: tl.tensor,
    query: tl.tensor,
    valid: tl.tensor,
    length: tl.tensor,
    n_skipped: tl.tensor,
    LISTED: tl.constexpr,
) -> tl.tensor:
    entries = tl.arange(0, LISTED)[None, :]
    lists = skip + (unit.to(tl.int64) * length + query) * n_skipped
    return tl.load(lists[:, None] + entries, valid[:, None] & (entries < n_skipped), other=-1)


@triton.jit
def _is_skipped(skipped: tl.tensor, first: tl.tensor, SKIP_SIZE: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """(rows, KEYS), by way of one bit for each block that the tile touches."""
    base = first // SKIP_SIZE
    near = skipped - base
    bits = tl.sum(tl.where((near >= 0) & (near < 32), 1 << (near & 31), 0), 1)
    return (bits[:, None] & (1 << ((first + tl.arange(0, KEYS)) // SKIP_SIZE - base))[None, :]) != 0


@triton.jit(do_not_specialize=_SIZES)
def _band_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple, v_at: tl.tensor, v_strides: tl.tuple,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor, skip: tl.tensor, n_skipped: tl.tensor,
    out_at: tl.tensor, lse_at: tl.tensor, upstream: tl.tuple,
    scale: tl.tensor, length: tl.tensor, n_places: tl.tensor, splits: tl.tensor,
    HKV: tl.constexpr, G: tl.constexpr, D: tl.constexpr, WIDE_D: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SKIP_SIZE: tl.constexpr, LISTED: tl.constexpr,
) -> None:  # fmt: skip
    """Walks a tile of queries along its keys: for the output, or, given `upstream`, for the queries' gradient."""
    n_tiles = tl.cdiv(length * G, ROWS)
    split, program = tl.program_id(0) % splits, tl.program_id(0) // splits
    unit, tile = program // n_tiles, n_tiles - 1 - program % n_tiles  # the longest first
    row, kv_head = unit // HKV, unit % HKV
    query, head, places, valid = _rows(tile * ROWS, row, kv_head, length, HKV, G, ROWS)
    lo = tl.load(lo_at + row.to(tl.int64) * span_step + query, valid, other=0)
    hi = tl.load(hi_at + row.to(tl.int64) * span_step + query, valid, other=0)
    q = load_vectors(vectors_at(q_at, q_strides, row, head, query), valid, D, WIDE_D)
    if skip is not None:
        skipped = _load_skipped(skip, unit, query, valid, length, n_skipped, LISTED)
    if upstream is not None:
        d_out, lse, delta = load_upstream(upstream, places, valid, D, WIDE_D)
    top, total, out = softmax_start(ROWS, WIDE_D)
    marks = _reach(lo, hi, split, splits, KEYS)
    for phase in tl.static_range(3):
        for first in range(marks[phase], marks[phase + 1], KEYS):
            keys = first + tl.arange(0, KEYS)
            stored = tl.full([KEYS], True, tl.int1) if phase == 1 else keys < marks[3]
            k = load_vectors(vectors_at(k_at, k_strides, row, kv_head, keys), stored, D, WIDE_D)
            dots = product(q, tl.trans(k))
            if phase != 1:
                dots = hide_outside(dots, keys[None, :], lo[:, None], hi[:, None])
            if skip is not None:
                dots = tl.where(_is_skipped(skipped, first, SKIP_SIZE, KEYS), -float("inf"), dots)
            if out_at is None:
                top, total, out = softmax_step(dots, None, scale, top, total, out)
            else:
                v = load_vectors(vectors_at(v_at, v_strides, row, kv_head, keys), stored, D, WIDE_D)
                if upstream is None:
                    top, total, out = softmax_step(dots, v, scale, top, total, out)
                else:
                    d_logits = softmax_gradient(dots, product(d_out, tl.trans(v)), lse[:, None], delta[:, None], scale)[
                        1
                    ]
                    out = product(d_logits, k, out)
    if upstream is None:
        sees = hi > lo  # the others took part in the unmasked phase
        places += split.to(tl.int64) * n_places
        softmax_store(
            out_at, lse_at, places, valid, top, tl.where(sees, total, 0.0), tl.where(sees[:, None], out, 0.0), D
        )
    else:
        store_vectors(out_at + places * D, out * scale, valid, D)


@triton.jit(do_not_specialize=_SIZES)
def _band_keys_backward_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple, v_at: tl.tensor, v_strides: tl.tuple,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor, skip: tl.tensor, n_skipped: tl.tensor,
    d_k_at: tl.tensor, d_v_at: tl.tensor, upstream: tl.tuple, readers: tl.tensor,
    scale: tl.tensor, length: tl.tensor, n_keys: tl.tensor, splits: tl.tensor,
    HKV: tl.constexpr, G: tl.constexpr, D: tl.constexpr, WIDE_D: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    SKIP_SIZE: tl.constexpr, LISTED: tl.constexpr,
) -> None:  # fmt: skip
    """Walks a tile of keys along the queries that read it."""
    n_tiles = tl.cdiv(n_keys, KEYS)
    split, program = tl.program_id(0) % splits, tl.program_id(0) // splits
    unit, tile = program // n_tiles, program % n_tiles
    row, kv_head = unit // HKV, unit % HKV
    keys = tile * KEYS + tl.arange(0, KEYS)
    stored = keys < n_keys
    k = load_vectors(vectors_at(k_at, k_strides, row, kv_head, keys), stored, D, WIDE_D)
    v = load_vectors(vectors_at(v_at, v_strides, row, kv_head, keys), stored, D, WIDE_D)
    readers += (tl.where(span_step > 0, row, 0) * n_tiles + tile) * 4
    first, stop = share_of(tl.load(readers) * G, tl.load(readers + 3) * G, split, splits, ROWS)
    stop = tl.maximum(stop, first)
    open_from = tl.minimum(first + tl.cdiv(tl.maximum(tl.load(readers + 1) * G - first, 0), ROWS) * ROWS, stop)
    open_to = open_from + tl.maximum(tl.minimum(tl.load(readers + 2) * G, stop) - open_from, 0) // ROWS * ROWS
    marks = (first, open_from, open_to, stop)
    d_k, d_v = tl.zeros([KEYS, WIDE_D], tl.float32), tl.zeros([KEYS, WIDE_D], tl.float32)
    for phase in tl.static_range(3):
        for pair in range(marks[phase], marks[phase + 1], ROWS):
            query, head, places, valid = _rows(pair, row, kv_head, length, HKV, G, ROWS)
            if phase == 1:
                valid = tl.full([ROWS], True, tl.int1)
            q = load_vectors(vectors_at(q_at, q_strides, row, head, query), valid, D, WIDE_D)
            d_out, lse, delta = load_upstream(upstream, places, valid, D, WIDE_D)
            dots = product(k, tl.trans(q))
            if phase != 1:
                lo = tl.load(lo_at + row.to(tl.int64) * span_step + query, valid, other=0)
                hi = tl.load(hi_at + row.to(tl.int64) * span_step + query, valid, other=0)
                dots = hide_outside(dots, keys[:, None], lo[None, :], hi[None, :])
            if skip is not None:
                skipped = _load_skipped(skip, unit, query, valid, length, n_skipped, LISTED)
                dots = tl.where(tl.trans(_is_skipped(skipped, tile * KEYS, SKIP_SIZE, KEYS)), -float("inf"), dots)
            weights, d_logits = softmax_gradient(dots, product(v, tl.trans(d_out)), lse[None, :], delta[None, :], scale)
            d_v = product(weights, d_out, d_v)
            d_k = product(d_logits, q, d_k)
    if stop > first:
        key_places = (unit.to(tl.int64) * n_keys + keys) * D
        add_to_vectors(d_k_at + key_places, d_k * scale, stored, D)
        add_to_vectors(d_v_at + key_places, d_v, stored, D)


def _readers(span: Span, n_keys: int, keys: int) -> Tensor:
    """(rows, tiles, 4): marks along the queries for each tile of keys. Those between the middle two see all of it."""

    def search() -> Tensor:
        sees = span.hi > span.lo
        lo, hi = (torch.stack([span.lo, span.hi]) * sees).cummax(2).values
        firsts = torch.arange(0, n_keys, keys, device=lo.device, dtype=lo.dtype).repeat(len(lo), 1)
        marks = [(hi, firsts + 1), (hi, firsts + keys), (lo, firsts + 1), (lo, firsts + keys)]
        return torch.stack([torch.searchsorted(bound, key, out_int32=True) for bound, key in marks], 2)

    return span.once(("readers", n_keys, keys), search)


def _arguments(kernel: str, q: Tensor, k: Tensor, v: Tensor, reading: Reading) -> tuple[list[object], dict[str, int]]:
    group, tile = q.shape[1] // k.shape[1], tile_for(kernel, q)
    ids, skip_size, n_skipped = None, 1, 0
    if reading.skip is not None:
        ids, skip_size = reading.skip.ids.contiguous(), reading.skip.size
        n_skipped = ids.shape[3]
        # A tile may touch 32 blocks, and starts anywhere.
        tile = tile._replace(keys=min(tile.keys, padded(31 * skip_size + 2) // 2))
    options = tile._replace(rows=min(tile.rows, padded(q.shape[2] * group))).options() | head_sizes(q)
    options |= {"HKV": k.shape[1], "G": group, "SKIP_SIZE": skip_size, "LISTED": padded(max(n_skipped, 1))}
    return [*strided(q, k, v), *bounds(reading.span), ids, n_skipped], options


def attend_band(q: Tensor, k: Tensor, v: Tensor, reading: Reading, out: Tensor | None, lse: Tensor) -> None:
    """Fills the token-major `lse`, and `out` unless it is None."""
    batch, heads, length, _ = q.shape
    pairs = length * heads // k.shape[1]
    kernel = "step" if pairs <= 32 else "narrow band" if reading.span.width < 1024 else "band"
    arguments, options = _arguments(kernel, q, k, v, reading)
    programs = batch * k.shape[1] * cdiv(pairs, options["ROWS"])
    splits = splits_for(programs, min(k.shape[2], reading.span.width + length) // options["KEYS"], q.device)
    with Parts(splits, out, lse) as parts:
        _band_kernel[(programs * splits,)](
            *arguments, *parts, None, reading.scale, length, lse.numel(), splits, **options
        )


def attend_band_backward(
    q: Tensor, k: Tensor, v: Tensor, reading: Reading, upstream: tuple[Tensor, ...], grads: tuple[Tensor, ...]
) -> None:
    batch, heads, length, _ = q.shape
    units, pairs, n_keys = batch * k.shape[1], length * heads // k.shape[1], k.shape[2]
    arguments, options = _arguments("band dq", q, k, v, reading)
    grid = (units * cdiv(pairs, options["ROWS"]),)
    _band_kernel[grid](*arguments, grads[0], None, upstream, reading.scale, length, 0, 1, **options)

    arguments, options = _arguments("band dkv", q, k, v, reading)
    programs = units * cdiv(n_keys, options["KEYS"])
    splits = splits_for(programs, pairs // options["ROWS"] // 8, q.device, waves=16)
    readers = _readers(reading.span, n_keys, options["KEYS"])
    _band_keys_backward_kernel[(programs * splits,)](
        *arguments, *grads[1:], upstream, readers, reading.scale, length, n_keys, splits, **options
    )
