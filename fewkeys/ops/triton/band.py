"""FlashAttention over a range of keys per query: for prefill and, with the keys split over programs, for decoding.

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
    chunks_with_bitmasks,
    listed_blocks,
    load_span,
    split_by_masking,
    tile_rows,
)
from .bitmask import bitmask_row, mask_by_bitmask
from .combine import SplitBuffers
from .launch import cdiv, splits_for
from .tile_math import (
    INT_MAX,
    load_tile,
    load_upstream,
    load_vectors,
    mask_outside,
    matmul,
    softmax_gradient,
    softmax_start,
    softmax_step,
    softmax_store,
    split_range,
    store_vectors,
    vectors_at,
)


@triton.jit(do_not_specialize=SIZES)
def _band_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple, v_at: tl.tensor, v_strides: tl.tuple,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor, bitmask_at: tl.tensor, n_words: tl.tensor,
    scale: tl.tensor, length: tl.tensor, n_keys: tl.tensor,
    out_at: tl.tensor, lse_at: tl.tensor, dots_at: tl.tensor, upstream: tl.tuple,
    n_vectors: tl.tensor, splits: tl.tensor,
    H: tl.constexpr, HKV: tl.constexpr, G: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
    LISTS: tl.constexpr, BIT_KEYS: tl.constexpr, KEEP: tl.constexpr,
) -> None:  # fmt: skip
    """Attention of one tile of q (B, H, T, D) over the keys lo <= j < hi of k and v (B, HKV, N, D).

    Stores out (splits, B, T, H, D), lse (splits, B, T, H) and the dot products (B, T, H, N), each if its pointer is
    given. Given `upstream` (d_out, lse, delta), stores the queries' gradient in `out` instead.
    """
    n_tiles = tl.cdiv(length, ROWS // G)
    split, program = tl.program_id(0) % splits, tl.program_id(0) // splits
    head_set, tile = program // n_tiles, n_tiles - 1 - program % n_tiles  # the longest first
    row, first_head = head_set // (H // G), head_set % (H // G) * G
    kv_head = first_head // (H // HKV)
    query, group_head, valid = tile_rows(G, ROWS)
    query, head = tile * (ROWS // G) + query, first_head + group_head
    valid &= query < length
    vector_ids = (row.to(tl.int64) * length + query) * H + head
    lo, hi = load_span(lo_at, hi_at, span_step, row, query, valid)
    q = load_vectors(vectors_at(q_at, q_strides, row, head, query), valid, D, PADDED_D)
    if bitmask_at is not None:
        bitmask = bitmask_row(bitmask_at, n_words, row, head, query, length, H, LISTS)
    if upstream is not None:
        d_out, lse, delta = load_upstream(upstream, 0, vector_ids, valid, D, PADDED_D)
    row_max, row_sum, out = softmax_start(ROWS, PADDED_D)
    sees = hi > lo
    start = tl.min(tl.where(sees, lo, INT_MAX // 2))
    if bitmask_at is not None:
        start = start // KEYS * KEYS
    start, stop = split_range(start, tl.max(tl.where(sees, hi, 0)), split, splits, KEYS)
    phases = split_by_masking(start, tl.max(tl.where(sees, lo, 0)), tl.min(tl.where(sees, hi, INT_MAX)), stop, KEYS)
    for phase in tl.static_range(3):
        for first in range(phases[phase], phases[phase + 1], KEYS):
            keys = first + tl.arange(0, KEYS)
            stored = tl.full([KEYS], True, tl.int1) if phase == 1 else keys < stop
            k = load_tile(k_at, k_strides, row, kv_head, first, stored, D, PADDED_D)
            dots = matmul(q, tl.trans(k))
            if phase != 1:
                dots = mask_outside(dots, keys[None, :], lo[:, None], hi[:, None])
            if bitmask_at is not None:
                dots = mask_by_bitmask(dots, bitmask, n_words, valid, lo, first, BIT_KEYS, KEEP)
            if dots_at is not None:
                tl.store(dots_at + vector_ids[:, None] * n_keys + keys[None, :], dots, valid[:, None] & stored[None, :])
            if out_at is None:
                row_max, row_sum, out = softmax_step(dots, None, scale, row_max, row_sum, out)
            else:
                v = load_tile(v_at, v_strides, row, kv_head, first, stored, D, PADDED_D)
                if upstream is None:
                    row_max, row_sum, out = softmax_step(dots, v, scale, row_max, row_sum, out)
                else:
                    d_weights = matmul(d_out, tl.trans(v))
                    out = matmul(softmax_gradient(dots, d_weights, lse[:, None], delta[:, None], scale)[1], k, out)
    if upstream is None:
        row_sum, out = tl.where(sees, row_sum, 0.0), tl.where(sees[:, None], out, 0.0)  # the middle phase has no mask
        softmax_store(out_at, lse_at, vector_ids + split.to(tl.int64) * n_vectors, valid, row_max, row_sum, out, D)
    else:
        store_vectors(out_at + vector_ids * D, out * scale, valid, D)


def _programs(q: Tensor, options: dict[str, int]) -> int:
    return q.shape[0] * q.shape[1] // options["G"] * cdiv(q.shape[2], options["ROWS"] // options["G"])


def attend_band(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, out: Tensor, lse: Tensor) -> None:
    if listed_blocks(params) is None:
        return launch_band(q, k, v, params, out, lse)
    for rows, queries, part, bitmask in chunks_with_bitmasks(params, k.shape[2]):
        launch_band(
            q[rows, :, queries], k[rows], v[rows], part, out[rows, queries], lse[rows, queries], bitmask=bitmask
        )


def launch_band(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: AttentionParams,
    out: Tensor | None,
    lse: Tensor,
    dots: Tensor | None = None,
    bitmask: Tensor | None = None,
) -> None:
    """Fills `lse`, and those of `out` and `dots` (B, T, H, N) that are given. All are token-major."""
    few = q.shape[2] * q.shape[1] // k.shape[1] <= 32
    wide_kernel = "band" if bitmask is None else "masked band"
    kernel = "statistics" if out is None else "narrow band" if params.span.width <= 512 else wide_kernel
    arguments, options = band_arguments("step" if few else kernel, q, k, v, params, bitmask)
    programs = _programs(q, options)
    splits = splits_for(programs, min(k.shape[2], params.span.width + q.shape[2]) // options["KEYS"], q.device)
    with SplitBuffers(splits, out, lse) as parts:
        _band_kernel[(programs * splits,)](*arguments, *parts, dots, None, lse.numel(), splits, **options)


def band_query_gradient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: AttentionParams,
    bitmask: Tensor | None,
    upstream: tuple[Tensor, ...],
    d_q: Tensor,
) -> None:
    arguments, options = band_arguments("band dq", q, k, v, params, bitmask)
    _band_kernel[(_programs(q, options),)](*arguments, d_q, None, None, upstream, 0, 1, **options)
