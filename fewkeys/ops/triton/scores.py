"""Scores for a top-k, and the maximum of each segment of them."""

import triton
import triton.language as tl
from torch import Tensor

from ..types import ScoringHeads, TopK
from .band_tiles import load_span
from .launch import Tile, bounds, cdiv, head_sizes, power_of_two, splits_for, strided, tile_sources
from .tile_math import EMPTY_LSE, INT_MAX, LOG2E, load_tile, load_vectors, mask_outside, matmul, split_range, vectors_at


@triton.jit
def _logsumexp2(x: tl.tensor) -> tl.tensor:
    """(a, n, b) -> (a, b): log2 of the sum of 2 ** x."""
    row_max = tl.maximum(tl.max(x, 1), EMPTY_LSE)
    return row_max + tl.log2(tl.sum(tl.exp2(x - row_max[:, None, :]), 1))


@triton.jit
def _logaddexp2(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    row_max = tl.maximum(tl.maximum(a, b), EMPTY_LSE)
    return row_max + tl.log2(tl.exp2(a - row_max) + tl.exp2(b - row_max))


@triton.jit(do_not_specialize=["span_step", "seen_step", "offset_step", "length", "n_keys", "splits"])
def _score_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple, lse_at: tl.tensor, dots_at: tl.tensor,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor,
    seen_lo_at: tl.tensor, seen_hi_at: tl.tensor, seen_step: tl.tensor, offset_at: tl.tensor, offset_step: tl.tensor,
    scores_at: tl.tensor, maxima_at: tl.tensor, width: tl.tensor,
    scale: tl.tensor, length: tl.tensor, n_keys: tl.tensor, splits: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, PADDED_G: tl.constexpr, KV_PER_SET: tl.constexpr, QUERIES: tl.constexpr,
    POOL: tl.constexpr, PADDED_POOL: tl.constexpr, SEGMENT: tl.constexpr,
    D: tl.constexpr, PADDED_D: tl.constexpr, KEYS: tl.constexpr, LOG: tl.constexpr,
) -> None:  # fmt: skip
    """Stores scores (B, lists, T, width) for QUERIES queries, and the maximum of each SEGMENT of them.

    A score is one head's dot product with a key. Given `lse_at`, it is the softmax probability summed over a head set
    and POOL keys, or with LOG, the log2 of that. Given a span `seen`, the heads see only that, and add to the scores
    that are there. Tiles are keys by (head, query), because summing over heads then stays within a thread.
    """
    HEAD_SETS: tl.constexpr = H // (G * KV_PER_SET)
    STEP: tl.constexpr = KEYS // PADDED_POOL
    ZERO: tl.constexpr = EMPTY_LSE if LOG else 0.0
    n_tiles = tl.cdiv(length, QUERIES)
    split, program = tl.program_id(0) % splits, tl.program_id(0) // splits
    tile = n_tiles - 1 - program % n_tiles
    row = program // n_tiles // HEAD_SETS
    head_set = program // n_tiles % HEAD_SETS
    columns = tl.arange(0, PADDED_G * QUERIES)
    group_head, query = columns // QUERIES, tile * QUERIES + columns % QUERIES
    valid, first_head = (group_head < G) & (query < length), head_set * KV_PER_SET * G
    vector_ids = (row.to(tl.int64) * length + query) * H + first_head + group_head
    q_vectors = vectors_at(q_at, q_strides, row, first_head + group_head, query)
    if lse_at is None:
        scored, exists = query, valid
        out_rows = (row.to(tl.int64) * H + first_head + group_head) * length + query
    else:
        scored = tile * QUERIES + tl.arange(0, QUERIES)
        exists = scored < length
        out_rows = (row.to(tl.int64) * HEAD_SETS + head_set) * length + scored
    lo, hi = load_span(lo_at, hi_at, span_step, row, scored, exists)
    start, stop = tl.min(tl.where(hi > lo, lo, INT_MAX // 2)), tl.max(tl.where(hi > lo, hi, 0))
    out_rows = tl.multiple_of(out_rows * width - lo // STEP * STEP, STEP)
    offset = 0
    if offset_at is not None:
        offset = tl.load(offset_at + row * offset_step).to(tl.int32)
    if seen_lo_at is not None:
        seen_lo, seen_hi = load_span(seen_lo_at, seen_hi_at, seen_step, row, query, valid)
        start = tl.maximum(start, (tl.min(tl.where(seen_hi > seen_lo, seen_lo, INT_MAX // 2)) + offset) // POOL)
    start, stop = split_range(start // STEP * STEP, stop, split, splits, STEP)
    if KV_PER_SET == 1:
        q = load_vectors(q_vectors, valid, D, PADDED_D)
        if lse_at is not None:
            lse = tl.load(lse_at + vector_ids, valid, other=-EMPTY_LSE) * LOG2E

    for first in range(start, stop, STEP):
        first_key, within = first * POOL - offset, tl.arange(0, KEYS) % PADDED_POOL
        keys = first_key + tl.arange(0, KEYS) // PADDED_POOL * POOL + within
        stored = (within < POOL) & (keys >= 0) & (keys < n_keys)
        scores = tl.full([KEYS, scored.shape[0]], ZERO, tl.float32)
        for n in range(KV_PER_SET):
            kv_head = head_set * KV_PER_SET + n
            if KV_PER_SET > 1:
                lse = tl.load(lse_at + n * G + vector_ids, valid, other=-EMPTY_LSE) * LOG2E
            if dots_at is not None:
                at = dots_at + (vector_ids + n * G)[None, :] * n_keys + keys[:, None]
                dots = tl.load(at, stored[:, None] & valid[None, :], other=0.0)
            else:
                if KV_PER_SET > 1:
                    q = load_vectors(q_vectors + tl.cast(n * G, tl.int64) * q_strides[1], valid, D, PADDED_D)
                if POOL == PADDED_POOL:
                    k = load_tile(k_at, k_strides, row, kv_head, first_key, stored, D, PADDED_D)
                else:
                    k = load_vectors(vectors_at(k_at, k_strides, row, kv_head, keys), stored, D, PADDED_D)
                dots = matmul(k, tl.trans(q))
            if lse_at is None:
                scores = dots
            else:
                if seen_lo_at is not None:
                    dots = mask_outside(dots, keys[:, None], seen_lo[None, :], seen_hi[None, :])
                exponents = dots * (scale * LOG2E) - lse[None, :]
                if LOG:
                    scores = _logaddexp2(scores, _logsumexp2(tl.reshape(exponents, [KEYS, PADDED_G, QUERIES])))
                else:
                    scores += tl.sum(tl.reshape(tl.exp2(exponents), [KEYS, PADDED_G, QUERIES]), 1)
        if POOL != PADDED_POOL:
            scores = tl.where(stored[:, None], scores, ZERO)
        if POOL == 1:
            pooled = scores
        elif LOG:
            pooled = _logsumexp2(tl.reshape(scores, [STEP, PADDED_POOL, QUERIES]))
        else:
            pooled = tl.sum(tl.reshape(scores, [STEP, PADDED_POOL, QUERIES]), 1)
        candidates = tl.multiple_of(first, STEP) + tl.arange(0, STEP)[:, None]
        wanted = ((first + STEP > lo) & (first < hi) & (hi > lo))[None, :]
        if seen_lo_at is not None:
            earlier = tl.load(scores_at + out_rows[None, :] + candidates, wanted, other=0.0)
            pooled = _logaddexp2(pooled, earlier) if LOG else pooled + earlier
            tl.debug_barrier()  # several warps may load a score, and one of them stores it
        tl.store(scores_at + out_rows[None, :] + candidates, pooled, wanted)
        if maxima_at is not None:
            pooled = mask_outside(pooled, candidates, lo[None, :], hi[None, :])
            maxima = tl.max(tl.reshape(pooled, [STEP // SEGMENT, SEGMENT, scored.shape[0]]), 1)
            segments = first // SEGMENT + tl.arange(0, STEP // SEGMENT)[:, None]
            tl.store(maxima_at + (out_rows // SEGMENT)[None, :] + segments, maxima, wanted)


def score(
    scorer: ScoringHeads,
    dots: Tensor | None,
    adds: bool,
    topk: TopK,
    scale: float,
    tile: Tile,
    scores: Tensor,
    maxima: Tensor | None,
    log: bool,
) -> None:
    """Fills, or adds to, `scores` (B, lists, T, width). The scorer's log-sum-exp, and any `dots`, are token-major."""
    q, k, span, offset, lse, _ = scorer
    batch, heads, length, _ = q.shape
    group, head_sets, padded_pool = heads // k.shape[1], topk.lists or k.shape[1], power_of_two(topk.pool)
    padded_group = power_of_two(group)
    queries = min(max(tile.rows // padded_group, 1), power_of_two(length))
    if dots is None:
        queries = max(queries, cdiv(16, padded_group))
    programs = batch * head_sets * cdiv(length, queries)
    splits = splits_for(programs, scores.shape[3] * padded_pool // tile.keys, q.device, waves=8, most=1024)
    keys = tile_sources(tile.keys, k) if length > 1 and padded_pool == topk.pool else strided(k)
    _score_kernel[(programs * splits,)](
        *(*strided(q), *keys, lse, dots, *bounds(topk.candidates), *(bounds(span) if adds else (None, None, 0))),
        *(offset, int(offset is not None and len(offset) > 1), scores, maxima, scores.shape[3]),
        *(scale, length, k.shape[2], splits),
        **{"H": heads, "G": group, "PADDED_G": padded_group, "KV_PER_SET": k.shape[1] // head_sets, "QUERIES": queries},
        **{"POOL": topk.pool, "PADDED_POOL": padded_pool, "KEYS": tile.keys, "LOG": log, **head_sizes(q)},
        SEGMENT=1 if maxima is None else scores.shape[3] // maxima.shape[3],
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
