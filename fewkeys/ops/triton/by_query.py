"""Attention over listed blocks, with one program per query. Suits decoding and very small blocks."""

import triton
import triton.language as tl
from torch import Tensor

from ..types import AttentionParams
from .combine import SplitBuffers
from .launch import bounds, group_part, head_sizes, key_gradients, padded, splits_for, strided, tile_for
from .tile_math import (
    add_to_vectors,
    load_upstream,
    load_vectors,
    matmul,
    softmax_gradient,
    softmax_start,
    softmax_step,
    softmax_store,
    split_range,
    store_vectors,
    vectors_at,
)


@triton.jit(do_not_specialize=["span_step", "n_listed", "length", "n_keys", "n_vectors", "splits"])
def _by_query_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple, v_at: tl.tensor, v_strides: tl.tuple,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor, ids_at: tl.tensor, n_listed: tl.tensor,
    scale: tl.tensor, length: tl.tensor, n_keys: tl.tensor,
    out_at: tl.tensor, lse_at: tl.tensor, upstream: tl.tuple, d_k_at: tl.tensor, d_v_at: tl.tensor,
    n_vectors: tl.tensor, splits: tl.tensor,
    H: tl.constexpr, HKV: tl.constexpr, LISTS: tl.constexpr, G: tl.constexpr, SIZE: tl.constexpr,
    D: tl.constexpr, PADDED_D: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Attention of one query's G heads over the keys of its blocks, ids (B, LISTS, T, n_listed), within its span.

    Stores out (splits, B, T, H, D) and lse (splits, B, T, H). Given `upstream` (d_out, lse, delta), stores the query's
    gradient in `out` instead, and adds to d_k and d_v (B, HKV, N, D).
    """
    split, program = tl.program_id(0) % splits, tl.program_id(0) // splits
    query, row, first_head = program % length, program // length // (H // G), program // length % (H // G) * G
    kv_head, members = first_head // (H // HKV), tl.arange(0, ROWS)
    head, valid = first_head + members, members < G
    vector_ids = (row.to(tl.int64) * length + query) * H + head
    ids_at += ((row.to(tl.int64) * LISTS + first_head // (H // LISTS)) * length + query) * n_listed
    lo, hi = (
        tl.load(lo_at + row.to(tl.int64) * span_step + query),
        tl.load(hi_at + row.to(tl.int64) * span_step + query),
    )
    q = load_vectors(vectors_at(q_at, q_strides, row, head, query), valid, D, PADDED_D)
    if upstream is not None:
        d_out, lse, delta = load_upstream(upstream, 0, vector_ids, valid, D, PADDED_D)
    row_max, row_sum, out = softmax_start(ROWS, PADDED_D)
    start, stop = split_range(0, tl.where(hi > lo, n_listed * SIZE, 0), split, splits, KEYS)
    for first in range(start, stop, KEYS):
        listed = first + tl.arange(0, KEYS)
        keys = tl.load(ids_at + listed // SIZE, listed < stop, other=-1) * SIZE + listed % SIZE
        seen = (keys >= lo) & (keys < hi)
        k = load_vectors(vectors_at(k_at, k_strides, row, kv_head, keys), seen, D, PADDED_D)
        v = load_vectors(vectors_at(v_at, v_strides, row, kv_head, keys), seen, D, PADDED_D)
        dots = tl.where(seen[None, :], matmul(q, tl.trans(k)), -float("inf"))
        if upstream is None:
            row_max, row_sum, out = softmax_step(dots, v, scale, row_max, row_sum, out)
        else:
            weights, d_logits = softmax_gradient(dots, matmul(d_out, tl.trans(v)), lse[:, None], delta[:, None], scale)
            out = matmul(d_logits, k, out)
            key_offsets = ((row.to(tl.int64) * HKV + kv_head) * n_keys + keys) * D
            add_to_vectors(d_k_at + key_offsets, matmul(tl.trans(d_logits), q) * scale, seen, D)
            add_to_vectors(d_v_at + key_offsets, matmul(tl.trans(weights), d_out), seen, D)
    if upstream is None:
        softmax_store(out_at, lse_at, vector_ids + split.to(tl.int64) * n_vectors, valid, row_max, row_sum, out, D)
    else:
        store_vectors(out_at + vector_ids * D, out * scale, valid, D)


def _arguments(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams
) -> tuple[int, list[object], dict[str, int]]:
    assert params.only is not None
    (batch, heads, length, _), (ids, size) = q.shape, params.only
    group = group_part(heads // max(k.shape[1], ids.shape[1]), 32)
    options = tile_for(kernel, q)._replace(rows=padded(group)).options() | head_sizes(q)
    options |= {"H": heads, "HKV": k.shape[1], "LISTS": ids.shape[1], "G": group, "SIZE": size}
    inputs = [
        *strided(q, k, v),
        *bounds(params.span),
        ids.contiguous(),
        ids.shape[3],
        params.scale,
        length,
        k.shape[2],
    ]
    return batch * heads // group * length, inputs, options


def attend_by_query(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, out: Tensor, lse: Tensor) -> None:
    assert params.only is not None
    programs, inputs, options = _arguments("step" if q.shape[2] == 1 else "by query", q, k, v, params)
    splits = splits_for(programs, params.only.ids.shape[3] * params.only.size // options["KEYS"], q.device)
    with SplitBuffers(splits, out, lse) as parts:
        _by_query_kernel[(programs * splits,)](*inputs, *parts, None, None, None, lse.numel(), splits, **options)


def attend_by_query_backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, upstream: tuple[Tensor, ...], d_q: Tensor
) -> tuple[Tensor, ...]:
    grads = key_gradients(k)
    programs, inputs, options = _arguments("by query backward", q, k, v, params)
    _by_query_kernel[(programs,)](*inputs, d_q, None, upstream, *grads, 0, 1, **options)
    return grads
