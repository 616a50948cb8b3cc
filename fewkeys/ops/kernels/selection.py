"""Top-k selection: scores for a bounded piece of the queries, then their best.

A long row is searched in two steps. The scoring kernel keeps the maximum of each run of candidates, and only the runs
with the best maxima are read again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tiled.selection import select_tiled
from ..types import Ballot, Reading, Span, Voters
from .band import attend_band
from .launch import bounds, cdiv, head_sizes, padded, pieces, splits_for, strided, tile_for, token_major
from .tile_math import FAR, LOG2E, NOTHING, hide_outside, load_vectors, product, share_of, vectors_at
from .top import MAX_WIDTH, top


@triton.jit
def _voters(
    q_at: tl.tensor, q_strides: tl.tuple, lse_at: tl.tensor, row: tl.tensor, head: tl.tensor, query: tl.tensor,
    valid: tl.tensor, length: tl.tensor, H: tl.constexpr, D: tl.constexpr, WIDE_D: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    lse = tl.zeros(query.shape, tl.float32)
    if lse_at is not None:
        lse = tl.load(lse_at + (row.to(tl.int64) * length + query) * H + head, valid, other=-NOTHING) * LOG2E
    return load_vectors(vectors_at(q_at, q_strides, row, head, query), valid, D, WIDE_D), lse


@triton.jit(do_not_specialize=["span_step", "seen_step", "offset_step", "length", "n_keys", "splits"])
def _score_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple, lse_at: tl.tensor,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor,
    seen_lo_at: tl.tensor, seen_hi_at: tl.tensor, seen_step: tl.tensor, offset_at: tl.tensor, offset_step: tl.tensor,
    scores_at: tl.tensor, maxima_at: tl.tensor, width: tl.tensor,
    scale: tl.tensor, length: tl.tensor, n_keys: tl.tensor, splits: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, WIDE_G: tl.constexpr, KV_PER_UNIT: tl.constexpr, QUERIES: tl.constexpr,
    POOL: tl.constexpr, WIDE_POOL: tl.constexpr, RUN: tl.constexpr,
    D: tl.constexpr, WIDE_D: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Each head's dot products, or, given `lse_at`, a unit's summed probabilities.

    Given a span `seen`, the voters see only that, and add to scores that are already there. Tiles are keys by
    (head, query), because summing over heads then stays within a thread.
    """
    UNITS: tl.constexpr = H // (G * KV_PER_UNIT)
    STEP: tl.constexpr = KEYS // WIDE_POOL
    n_tiles = tl.cdiv(length, QUERIES)
    split, program = tl.program_id(0) % splits, tl.program_id(0) // splits
    tile, row, unit = n_tiles - 1 - program % n_tiles, program // n_tiles // UNITS, program // n_tiles % UNITS
    columns = tl.arange(0, WIDE_G * QUERIES)
    member, query = columns // QUERIES, tile * QUERIES + columns % QUERIES
    valid = (member < G) & (query < length)
    if lse_at is None:
        scored, exists = query, valid
        out_rows = (row.to(tl.int64) * H + unit * G + member) * length + query
    else:
        scored = tile * QUERIES + tl.arange(0, QUERIES)
        exists = scored < length
        out_rows = (row.to(tl.int64) * UNITS + unit) * length + scored
    lo = tl.load(lo_at + row * span_step + scored, exists, other=0)
    hi = tl.load(hi_at + row * span_step + scored, exists, other=0)
    start, stop = tl.min(tl.where(hi > lo, lo, FAR // 2)), tl.max(tl.where(hi > lo, hi, 0))
    offset = 0
    if offset_at is not None:
        offset = tl.load(offset_at + row * offset_step).to(tl.int32)
    if seen_lo_at is not None:
        seen_lo = tl.load(seen_lo_at + row * seen_step + query, valid, other=0)
        seen_hi = tl.load(seen_hi_at + row * seen_step + query, valid, other=0)
        start = tl.maximum(start, (tl.min(tl.where(seen_hi > seen_lo, seen_lo, FAR // 2)) + offset) // POOL)
    start, stop = share_of(start // STEP * STEP, stop, split, splits, STEP)
    if KV_PER_UNIT == 1:
        q, lse = _voters(q_at, q_strides, lse_at, row, unit * G + member, query, valid, length, H, D, WIDE_D)

    for first in range(start, stop, STEP):
        within = tl.arange(0, KEYS) % WIDE_POOL
        keys = (first + tl.arange(0, KEYS) // WIDE_POOL) * POOL + within - offset
        stored = (within < POOL) & (keys >= 0) & (keys < n_keys)
        scores = tl.zeros([KEYS, scored.shape[0]], tl.float32)
        for n in range(KV_PER_UNIT):
            kv_head = unit * KV_PER_UNIT + n
            if KV_PER_UNIT > 1:
                q, lse = _voters(q_at, q_strides, lse_at, row, kv_head * G + member, query, valid, length, H, D, WIDE_D)
            k = load_vectors(vectors_at(k_at, k_strides, row, kv_head, keys), stored, D, WIDE_D)
            dots = product(k, tl.trans(q))
            if lse_at is None:
                scores = dots
            else:
                if seen_lo_at is not None:
                    dots = hide_outside(dots, keys[:, None], seen_lo[None, :], seen_hi[None, :])
                votes = tl.exp2(dots * (scale * LOG2E) - lse[None, :])
                scores += tl.sum(tl.reshape(votes, [KEYS, WIDE_G, QUERIES]), 1)
        if POOL != WIDE_POOL:
            scores = tl.where(stored[:, None], scores, 0.0)
        if POOL > 1:
            pooled = tl.sum(tl.reshape(scores, [STEP, WIDE_POOL, QUERIES]), 1)
        else:
            pooled = scores
        candidates = tl.multiple_of(first, STEP) + tl.arange(0, STEP)[:, None]
        pointers = scores_at + out_rows[None, :] * width + candidates
        if seen_lo_at is not None:
            pooled += tl.load(pointers, exists[None, :], other=0.0)
        tl.store(pointers, pooled, exists[None, :])
        if maxima_at is not None:
            pooled = hide_outside(pooled, candidates, lo[None, :], hi[None, :])
            maxima = tl.max(tl.reshape(pooled, [STEP // RUN, RUN, scored.shape[0]]), 1)
            runs = first // RUN + tl.arange(0, STEP // RUN)[:, None]
            tl.store(maxima_at + out_rows[None, :] * (width // RUN) + runs, maxima, exists[None, :])


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _lse(voter: Voters, scale: float) -> Tensor:
    """Token-major."""
    if voter.lse is not None:
        return token_major(voter.lse)
    lse = voter.q.new_empty(voter.q.transpose(1, 2).shape[:3], dtype=torch.float32)
    attend_band(voter.q, voter.k, voter.k, Reading(voter.span, scale), None, lse)
    return lse


def _score(
    voter: Voters, adds: bool, ballot: Ballot, scale: float, keys: int, scores: Tensor, maxima: Tensor | None
) -> None:
    q, k, span, offset, lse = voter
    batch, heads, length, _ = q.shape
    tile, group = tile_for("scores" if length > 1 else "step", q), heads // k.shape[1]
    wide_group, units = _power_of_two(group), ballot.lists or k.shape[1]
    queries = max(min(tile.rows // wide_group, _power_of_two(length)), cdiv(16, wide_group))
    programs = batch * units * cdiv(length, queries)
    splits = splits_for(programs, k.shape[2] // keys, q.device, waves=4, most=1024)
    _score_kernel[(programs * splits,)](
        *(*strided(q, k), lse, *bounds(ballot.candidates), *(bounds(span) if adds else (None, None, 0))),
        *(offset, int(offset is not None and len(offset) > 1), scores, maxima, scores.shape[3]),
        *(scale, length, k.shape[2], splits),
        **{"H": heads, "G": group, "WIDE_G": wide_group, "KV_PER_UNIT": k.shape[1] // units, "QUERIES": queries},
        **{"POOL": ballot.pool, "WIDE_POOL": _power_of_two(ballot.pool), "KEYS": keys, **head_sizes(q)},
        RUN=1 if maxima is None else scores.shape[3] // maxima.shape[3],
        num_warps=tile.warps,
        num_stages=tile.stages if k.shape[1] == units else min(tile.stages, 3),
    )


def select_triton(voters: list[Voters], ballot: Ballot, scale: float) -> Tensor:
    q, k = voters[-1].q, voters[-1].k
    (batch, heads, length, _), count = q.shape, ballot.count
    tile = tile_for("scores" if length > 1 else "step", q)
    step = tile.keys // _power_of_two(ballot.pool)  # candidates per tile
    width = cdiv(k.shape[2] // ballot.pool, 128) * 128
    # The run that leaves the two searches the least to hold.
    run = min((1 << n for n in range(max(step, 1).bit_length())), key=lambda r: width // r + count * r * (r > 1))
    run = 1 if width <= 2048 else run
    if not step or max(width // run, count * run) > MAX_WIDTH or heads // k.shape[1] > 64:
        return select_tiled(voters, ballot, scale)  # too large for one program's registers

    lists = ballot.lists or heads
    picks = q.new_empty(batch, lists, length, count, dtype=torch.int32)
    with torch.cuda.device_of(q):
        statistics = [None if ballot.lists is None else _lse(voter, scale) for voter in voters]
        for rows, queries in pieces(batch, length, lists * width * 4):
            candidates, target = ballot.candidates.part(rows, queries), picks[rows, :, queries]
            scores = q.new_empty(*target.shape[:3], width, dtype=torch.float32)
            maxima = scores.new_empty(*target.shape[:3], width // run) if run > 1 else None
            for n in reversed(range(len(voters))):
                piece = _piece(voters[n], statistics[n], rows, queries)
                _score(
                    piece, n < len(voters) - 1, ballot._replace(candidates=candidates), scale, tile.keys, scores, maxima
                )
            _best(scores, maxima, candidates, target)
            del scores  # before the next piece allocates its own
    return picks


def _piece(voter: Voters, lse: Tensor | None, rows: slice, queries: slice) -> Voters:
    q, k, span, offset, _ = voter
    offset = offset if offset is None or len(offset) == 1 else offset[rows].contiguous()
    return Voters(
        q[rows, :, queries], k[rows], span.part(rows, queries), offset, None if lse is None else lse[rows, queries]
    )


def _best(scores: Tensor, maxima: Tensor | None, candidates: Span, target: Tensor) -> None:
    picks = target if target.is_contiguous() else target.new_empty(target.shape)
    if maxima is None:
        top(scores, candidates, picks)
    else:
        runs, run = torch.empty_like(picks), scores.shape[3] // maxima.shape[3]
        top(maxima, candidates, runs, unit=run)
        top(scores, candidates, picks, runs=runs, run=run)
    if picks is not target:
        target.copy_(picks)
