"""Threshold top-k: each head's best keys of a long span, without storing their scores.

Keys go to the buckets in turn, and a first pass keeps each bucket's best score. The k-th best of those is a threshold
that at least k keys reach, and seldom many more. A second pass stores one bit per key for whether it does, and only
those keys are scored again and ranked.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import Span
from .band_tiles import load_span, split_by_masking, tile_rows
from .launch import bounds, cdiv, group_part, head_sizes, padded, strided, tile_for, tile_sources
from .row_topk import find_threshold, ordered_bits
from .tile_math import INT_MAX, load_tile, load_vectors, mask_outside, matmul, split_range, vectors_at

_BUCKETS_PER_PICK = 4


@triton.jit(do_not_specialize=["span_step", "n_words", "length", "n_keys"])
def _scan_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor,
    buckets_at: tl.tensor, thresholds_at: tl.tensor, bits_at: tl.tensor, n_words: tl.tensor,
    length: tl.tensor, n_keys: tl.tensor,
    H: tl.constexpr, HKV: tl.constexpr, G: tl.constexpr, BUCKETS: tl.constexpr,
    D: tl.constexpr, PADDED_D: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Stores the buckets' best dot products (B, H, T, BUCKETS) or, given thresholds (B, H, T), bits (B, H, T, n_words).

    A tile's keys go to its words in turn and in pairs, which is how the threads of a matrix product hold them.
    """
    SPLITS: tl.constexpr = BUCKETS // KEYS
    WORDS: tl.constexpr = KEYS // 32
    STEP: tl.constexpr = BUCKETS if thresholds_at is None else KEYS
    n_tiles = tl.cdiv(length, ROWS // G)
    split, program = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    head_set, tile = program // n_tiles, n_tiles - 1 - program % n_tiles
    row, first_head = head_set // (H // G), head_set % (H // G) * G
    query, group_head, valid = tile_rows(G, ROWS)
    query, head = tile * (ROWS // G) + query, first_head + group_head
    valid &= query < length
    list_ids, within = (row.to(tl.int64) * H + head) * length + query, tl.arange(0, KEYS)
    lo, hi = load_span(lo_at, hi_at, span_step, row, query, valid)
    q = load_vectors(vectors_at(q_at, q_strides, row, head, query), valid, D, PADDED_D)
    sees = hi > lo
    start, stop = tl.min(tl.where(sees, lo, INT_MAX // 2)) // KEYS * KEYS, tl.max(tl.where(sees, hi, 0))
    if thresholds_at is None:
        start += split * KEYS
        best = tl.full([ROWS, KEYS], -float("inf"), tl.float32)
    else:
        start, stop = split_range(start, stop, split, SPLITS, KEYS)
        thresholds = tl.load(thresholds_at + list_ids, valid)
        bits_at += (list_ids * n_words - lo // KEYS * WORDS)[:, None] + tl.arange(0, WORDS)[None, :]
        own_bit = 1 << (within // (2 * WORDS) * 2 + within % 2)
    phases = split_by_masking(start, tl.max(tl.where(sees, lo, 0)), tl.min(tl.where(sees, hi, INT_MAX)), stop, STEP)
    for phase in tl.static_range(3):
        for first in range(phases[phase], phases[phase + 1], STEP):
            stored = tl.full([KEYS], True, tl.int1) if phase == 1 else first + within < stop
            k = load_tile(k_at, k_strides, row, first_head // (H // HKV), first, stored, D, PADDED_D)
            dots = matmul(q, tl.trans(k))
            if phase != 1:
                dots = mask_outside(dots, first + within[None, :], lo[:, None], hi[:, None])
            if thresholds_at is None:
                best = tl.maximum(best, dots)
            else:
                bits = tl.reshape(tl.where(dots >= thresholds[:, None], own_bit[None, :], 0), [ROWS, 16, WORDS, 2])
                wanted = sees if phase == 1 else sees & (first + KEYS > lo) & (first < hi)
                tl.store(bits_at + first // 32, tl.sum(tl.sum(bits, 3), 1), wanted[:, None])
    if thresholds_at is None:
        tl.store(buckets_at + list_ids[:, None] * BUCKETS + split * KEYS + within[None, :], best, valid[:, None])


@triton.jit
def _threshold_kernel(
    buckets_at: tl.tensor, thresholds_at: tl.tensor, COUNT: tl.constexpr, BUCKETS: tl.constexpr
) -> None:
    """Stores in thresholds (lists,) a score that COUNT of one list's buckets (lists, BUCKETS) reach."""
    list_id = tl.program_id(0).to(tl.int64)
    # The floor keeps masked keys below the threshold.
    best = tl.maximum(tl.load(buckets_at + list_id * BUCKETS + tl.arange(0, BUCKETS)), -3e38)
    ranks = ordered_bits(best)
    threshold = find_threshold(ranks, best > -3e38, COUNT)
    few = tl.sum((best > -3e38).to(tl.int32)) < COUNT
    tl.store(thresholds_at + list_id, tl.where(few, -3e38, tl.min(tl.where(ranks >= threshold, best, float("inf")))))


@triton.jit(do_not_specialize=["span_step", "n_words", "length"])
def _rescore_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor,
    bits_at: tl.tensor, n_words: tl.tensor, ids_at: tl.tensor, picks_at: tl.tensor, overflowed_at: tl.tensor,
    length: tl.tensor,
    H: tl.constexpr, HKV: tl.constexpr, COUNT: tl.constexpr, CAPACITY: tl.constexpr, KEYS: tl.constexpr,
    AT_ONCE: tl.constexpr, READ: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr,
) -> None:  # fmt: skip
    """Fills one list of picks (B, H, T, COUNT) with the best of the keys whose bit is set.

    `ids` is scratch for CAPACITY positions and as many scores. More keys than that set `overflowed`.
    """
    WORDS: tl.constexpr = KEYS // 32
    GROUP: tl.constexpr = H // HKV
    program = tl.program_id(0)  # a group's heads run side by side, so that their keys stay in the cache
    query, head_set = program // GROUP % length, program // GROUP // length
    row, kv_head = head_set // HKV, head_set % HKV
    head = kv_head * GROUP + program % GROUP
    list_id = (row.to(tl.int64) * H + head) * length + query
    lo, hi = tl.load(lo_at + row * span_step + query), tl.load(hi_at + row * span_step + query)
    bits_at = bits_at + list_id * n_words
    ids_at = ids_at + list_id * (2 * CAPACITY)
    picks_at = picks_at + list_id * COUNT
    n_found, own_words = 0, tl.where(hi > lo, tl.cdiv(hi, KEYS) - lo // KEYS, 0) * WORDS
    for first in range(0, own_words, READ):
        words = first + tl.arange(0, READ)
        bits = tl.load(bits_at + words, words < own_words, other=0)
        first_keys = (lo // KEYS + words // WORDS) * KEYS + words % WORDS * 2
        n_more = tl.sum((bits != 0).to(tl.int32))
        while n_more > 0:
            lowest = bits & -bits
            bit = ((lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127
            targets = n_found + tl.cumsum((bits != 0).to(tl.int32), 0) - 1
            tl.store(
                ids_at + targets, first_keys + (bit >> 1) * (2 * WORDS) + (bit & 1), (bits != 0) & (targets < CAPACITY)
            )
            n_found, bits = n_found + n_more, bits ^ lowest
            n_more = tl.where(n_found > CAPACITY, 0, tl.sum((bits != 0).to(tl.int32)))
    if n_found > CAPACITY:
        tl.store(overflowed_at, 1)
        n_found = 0
    tl.debug_barrier()

    columns = tl.arange(0, PADDED_D)
    q = tl.load(vectors_at(q_at, q_strides, row, head, query) + columns, columns < D, other=0.0).to(tl.float32)
    for first in range(0, n_found, AT_ONCE):
        entries = first + tl.arange(0, AT_ONCE)
        keys = tl.load(ids_at + entries, entries < n_found, other=0)
        k = load_vectors(vectors_at(k_at, k_strides, row, kv_head, keys), entries < n_found, D, PADDED_D)
        tl.store(ids_at + CAPACITY + entries, ordered_bits(tl.sum(k.to(tl.float32) * q[None, :], 1)), entries < n_found)
    tl.debug_barrier()

    found = tl.arange(0, CAPACITY)
    valid = found < n_found
    ids, ranks = tl.load(ids_at + found, valid, other=0), tl.load(ids_at + CAPACITY + found, valid, other=-INT_MAX - 1)
    threshold = find_threshold(ranks, valid, COUNT)
    better, tied = ranks > threshold, valid & (ranks == threshold)
    n_ties, earliness = COUNT - tl.sum(better.to(tl.int32)), tl.where(tied, -ids, -INT_MAX - 1)
    latest = tl.where(n_ties > 0, find_threshold(earliness, tied, n_ties), INT_MAX)
    picked = better | (tied & (earliness >= latest))
    tl.store(picks_at + tl.cumsum(picked.to(tl.int32), 0) - 1, ids, picked)
    tl.store(picks_at + found, -1, (found >= n_found) & (found < COUNT))


def _sizes(q: Tensor, width: int, count: int) -> tuple[int, int, int]:
    """Keys per tile, buckets, and the words of a query's bits."""
    keys = max(tile_for("threshold", q).keys, 32)
    return keys, max(_BUCKETS_PER_PICK * padded(count), keys), (width // keys + 2) * (keys // 32)


def threshold_topk_bytes(q: Tensor, width: int, count: int) -> int:
    """The scratch memory for each query."""
    _, buckets, n_words = _sizes(q, width, count)
    return q.shape[1] * (buckets + n_words) * 4


def threshold_topk(q: Tensor, k: Tensor, span: Span, picks: Tensor) -> Tensor:
    """Fills `picks` (B, H, T, count). Returns whether that failed, as ties let too many keys reach a threshold."""
    (batch, heads, length, count), n_lists = picks.shape, picks.shape[:3].numel()
    keys, buckets, n_words = _sizes(q, min(span.width, k.shape[2]), count)
    tile = tile_for("threshold", q)._replace(keys=keys)
    group = group_part(heads // k.shape[1], tile.rows)
    best, thresholds = q.new_empty(n_lists, buckets, dtype=torch.float32), q.new_empty(n_lists, dtype=torch.float32)
    bits, overflowed = picks.new_empty(n_lists, n_words), picks.new_zeros(())
    shape = {"H": heads, "HKV": k.shape[1], **head_sizes(q)}

    def scan(*scratch: Tensor | None) -> None:
        _scan_kernel[(batch * heads // group * cdiv(length, tile.rows // group) * buckets // keys,)](
            *(*strided(q), *tile_sources(keys, k), *bounds(span), *scratch, n_words, length, k.shape[2]),
            **{"G": group, "BUCKETS": buckets, **shape, **tile.options()},
        )

    scan(best, None, None)
    _threshold_kernel[(n_lists,)](best, thresholds, count, buckets, num_warps=cdiv(buckets, 1024))
    scan(None, thresholds, bits)
    _rescore_kernel[(n_lists,)](
        *(*strided(q, k), *bounds(span), bits, n_words, best.view(torch.int32), picks, overflowed, length),
        **{"COUNT": count, "CAPACITY": buckets // 2, "KEYS": keys, "AT_ONCE": 32, "READ": 256, **shape},
        num_warps=cdiv(buckets, 1024),
    )
    return overflowed
