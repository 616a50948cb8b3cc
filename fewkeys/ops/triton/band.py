"""Attention over spans, for prefill and, with split keys, for decoding.

A tile's rows are the G heads of a group for each of a few neighbouring queries, so any group size fills it. Lists of
blocks, to skip or to keep, act as a mask.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..types import AttentionParams
from .band_tiles import (
    SIZES,
    band_arguments,
    listed_blocks,
    load_span,
    marked_pieces,
    phases_between,
    tile_rows,
)
from .combine import Parts
from .launch import cdiv, splits_for
from .marks import hide_by_marks, marks_of
from .tile_math import (
    FAR,
    hide_outside,
    load_run,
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


@triton.jit(do_not_specialize=SIZES)
def _band_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple, v_at: tl.tensor, v_strides: tl.tuple,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor, marks_at: tl.tensor, n_words: tl.tensor,
    scale: tl.tensor, length: tl.tensor, n_keys: tl.tensor,
    out_at: tl.tensor, lse_at: tl.tensor, dots_at: tl.tensor, upstream: tl.tuple,
    n_places: tl.tensor, splits: tl.tensor,
    H: tl.constexpr, HKV: tl.constexpr, G: tl.constexpr, D: tl.constexpr, WIDE_D: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
    LISTS: tl.constexpr, GRAIN: tl.constexpr, KEEP: tl.constexpr,
) -> None:  # fmt: skip
    """Walks a tile of queries along its keys: for the output, or, given `upstream`, for the queries' gradient."""
    n_tiles = tl.cdiv(length, ROWS // G)
    split, program = tl.program_id(0) % splits, tl.program_id(0) // splits
    unit, tile = program // n_tiles, n_tiles - 1 - program % n_tiles  # the longest first
    row, first_head = unit // (H // G), unit % (H // G) * G
    kv_head = first_head // (H // HKV)
    query, member, valid = tile_rows(G, ROWS)
    query, head = tile * (ROWS // G) + query, first_head + member
    valid &= query < length
    places = (row.to(tl.int64) * length + query) * H + head
    lo, hi = load_span(lo_at, hi_at, span_step, row, query, valid)
    q = load_vectors(vectors_at(q_at, q_strides, row, head, query), valid, D, WIDE_D)
    if marks_at is not None:
        marks = marks_of(marks_at, n_words, row, head, query, length, H, LISTS)
    if upstream is not None:
        d_out, lse, delta = load_upstream(upstream, 0, places, valid, D, WIDE_D)
    top, total, out = softmax_start(ROWS, WIDE_D)
    sees = hi > lo
    start = tl.min(tl.where(sees, lo, FAR // 2))
    if marks_at is not None:
        start = start // KEYS * KEYS
    start, stop = share_of(start, tl.max(tl.where(sees, hi, 0)), split, splits, KEYS)
    phases = phases_between(start, tl.max(tl.where(sees, lo, 0)), tl.min(tl.where(sees, hi, FAR)), stop, KEYS)
    for phase in tl.static_range(3):
        for first in range(phases[phase], phases[phase + 1], KEYS):
            keys = first + tl.arange(0, KEYS)
            stored = tl.full([KEYS], True, tl.int1) if phase == 1 else keys < stop
            k = load_run(k_at, k_strides, row, kv_head, first, stored, D, WIDE_D)
            dots = product(q, tl.trans(k))
            if phase != 1:
                dots = hide_outside(dots, keys[None, :], lo[:, None], hi[:, None])
            if marks_at is not None:
                dots = hide_by_marks(dots, marks, n_words, valid, lo, first, GRAIN, KEEP)
            if dots_at is not None:
                tl.store(dots_at + places[:, None] * n_keys + keys[None, :], dots, valid[:, None] & stored[None, :])
            if out_at is None:
                top, total, out = softmax_step(dots, None, scale, top, total, out)
            else:
                v = load_run(v_at, v_strides, row, kv_head, first, stored, D, WIDE_D)
                if upstream is None:
                    top, total, out = softmax_step(dots, v, scale, top, total, out)
                else:
                    d_weights = product(d_out, tl.trans(v))
                    out = product(softmax_gradient(dots, d_weights, lse[:, None], delta[:, None], scale)[1], k, out)
    if upstream is None:
        total, out = tl.where(sees, total, 0.0), tl.where(sees[:, None], out, 0.0)  # the middle phase has no mask
        softmax_store(out_at, lse_at, places + split.to(tl.int64) * n_places, valid, top, total, out, D)
    else:
        store_vectors(out_at + places * D, out * scale, valid, D)


def _programs(q: Tensor, options: dict[str, int]) -> int:
    return q.shape[0] * q.shape[1] // options["G"] * cdiv(q.shape[2], options["ROWS"] // options["G"])


def attend_band(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, out: Tensor, lse: Tensor) -> None:
    if listed_blocks(params) is None:
        return walk_band(q, k, v, params, out, lse)
    for rows, queries, part, marks in marked_pieces(params, k.shape[2]):
        walk_band(q[rows, :, queries], k[rows], v[rows], part, out[rows, queries], lse[rows, queries], marks=marks)


def walk_band(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: AttentionParams,
    out: Tensor | None,
    lse: Tensor,
    dots: Tensor | None = None,
    marks: Tensor | None = None,
) -> None:
    """Fills `lse`, and those of `out` and `dots` (B, T, H, N) that are given. All are token-major."""
    few = q.shape[2] * q.shape[1] // k.shape[1] <= 32
    wide_kernel = "band" if marks is None else "masked band"
    kernel = "statistics" if out is None else "narrow band" if params.span.width <= 512 else wide_kernel
    arguments, options = band_arguments("step" if few else kernel, q, k, v, params, marks)
    programs = _programs(q, options)
    splits = splits_for(programs, min(k.shape[2], params.span.width + q.shape[2]) // options["KEYS"], q.device)
    with Parts(splits, out, lse) as parts:
        _band_kernel[(programs * splits,)](*arguments, *parts, dots, None, lse.numel(), splits, **options)


def band_query_gradient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: AttentionParams,
    marks: Tensor | None,
    upstream: tuple[Tensor, ...],
    d_q: Tensor,
) -> None:
    arguments, options = band_arguments("band dq", q, k, v, params, marks)
    _band_kernel[(_programs(q, options),)](*arguments, d_q, None, None, upstream, 0, 1, **options)
