"""Attention over listed blocks, looping for each block over the queries that chose it (Flash Sparse Attention, arXiv
2508.18224).

List entries are sorted by block and each program takes equally many, so a popular block is shared among many programs,
and a group of any size fills the tiles. Each entry gives a partial result, and `combine` merges those of a query.
Queries go in chunks that bound the memory of those results, and that keep offsets within 32 bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import AttentionParams, Span
from .combine import combine
from .launch import bounds, cdiv, head_sizes, key_gradients, padded, query_chunks, strided, tile_for, token_major
from .tile_math import (
    EMPTY_LSE,
    LOG2E,
    add_to_vectors,
    load_tile,
    load_upstream,
    load_vectors,
    mask_outside,
    matmul,
    softmax_gradient,
    store_vectors,
)

_PAIRS_PER_PROGRAM = 512


@triton.jit(do_not_specialize=["span_step", "n_entries", "n_blocks", "length", "unused"])
def _label_kernel(
    ids_at: tl.tensor, ids_strides: tl.tuple, lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor,
    labels_at: tl.tensor, part_lse_at: tl.tensor,
    n_entries: tl.tensor, n_blocks: tl.tensor, length: tl.tensor, unused: tl.tensor,
    HEAD_SETS: tl.constexpr, LISTS: tl.constexpr, LISTED: tl.constexpr, SIZE: tl.constexpr, G: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    """Stores a sort key for each list entry, (B, T, HEAD_SETS, LISTED).

    The key orders by row, head set, block, and whether the block needs a mask. An entry outside its query's span gets
    `unused`, and an EMPTY partial result.
    """
    entry = tl.program_id(0) * ENTRIES + tl.arange(0, ENTRIES)
    valid, head_set, token = entry < n_entries, entry // LISTED % HEAD_SETS, entry // (LISTED * HEAD_SETS)
    row, query = token // length, token % length
    lists = row.to(tl.int64) * ids_strides[0] + (head_set // (HEAD_SETS // LISTS)).to(tl.int64) * ids_strides[1]
    block = tl.load(ids_at + lists + query * ids_strides[2] + entry % LISTED, valid)
    lo, hi = tl.load(lo_at + row * span_step + query, valid), tl.load(hi_at + row * span_step + query, valid)
    first = block * SIZE
    used = tl.maximum(first, lo) < tl.minimum(first + SIZE, hi)
    label = ((row * HEAD_SETS + head_set) * n_blocks + block) * 2 + ((first < lo) | (first + SIZE > hi))
    tl.store(labels_at + entry, tl.where(used, label, unused), valid)
    for group_head in range(G):
        tl.store(part_lse_at + entry * G + group_head, EMPTY_LSE, valid & ~used)


@triton.jit(do_not_specialize=["span_step", "n_entries", "n_blocks", "n_keys", "length", "unused"])
def _by_block_kernel(
    q_at: tl.tensor, k_at: tl.tensor, k_strides: tl.tuple, v_at: tl.tensor, v_strides: tl.tuple,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor, labels_at: tl.tensor, entries_at: tl.tensor,
    parts_at: tl.tensor, part_lse_at: tl.tensor, upstream: tl.tuple, d_k_at: tl.tensor, d_v_at: tl.tensor,
    scale: tl.tensor, n_keys: tl.tensor,
    n_entries: tl.tensor, n_blocks: tl.tensor, length: tl.tensor, unused: tl.tensor,
    HEAD_SETS: tl.constexpr, HKV: tl.constexpr, G: tl.constexpr, LISTED: tl.constexpr, SIZE: tl.constexpr,
    ENTRIES: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """For ENTRIES sorted list entries, attention of each one's G heads over its block of SIZE keys.

    q is token-major. Stores parts (n_entries, G, D) and part_lse (n_entries, G). Given `upstream` (d_out, lse, delta),
    stores partial query gradients in `parts` instead, and adds to d_k and d_v (B, HKV, N, D).
    """
    position = tl.program_id(0) * ENTRIES
    own = position + tl.arange(0, ENTRIES)
    labels = tl.where(own < n_entries, tl.load(labels_at + own, own < n_entries).to(tl.int32), unused)
    end = position + tl.sum((labels < unused).to(tl.int32))
    while position < end:
        label = tl.load(labels_at + position).to(tl.int32)
        n_pairs = tl.sum((labels == label).to(tl.int32)) * G
        head_set, first_key = label // 2 // n_blocks, label // 2 % n_blocks * SIZE
        row, kv_head, within = head_set // HEAD_SETS, head_set % HEAD_SETS // (HEAD_SETS // HKV), tl.arange(0, KEYS)
        stored = (within < SIZE) & (first_key + within < n_keys)
        k = load_tile(k_at, k_strides, row, kv_head, first_key, stored, D, PADDED_D)
        v = load_tile(v_at, v_strides, row, kv_head, first_key, stored, D, PADDED_D)
        keys = tl.where(stored, first_key + within, -1)
        d_k, d_v = tl.zeros([KEYS, PADDED_D], tl.float32), tl.zeros([KEYS, PADDED_D], tl.float32)
        for first in range(0, n_pairs, ROWS):
            pairs = first + tl.arange(0, ROWS)
            valid, always = pairs < n_pairs, tl.full([ROWS], True, tl.int1)
            pairs = tl.minimum(pairs, n_pairs - 1).to(tl.uint32)  # spare rows repeat the last, and load unmasked
            entry, group_head = tl.load(entries_at + position + pairs // G).to(tl.uint32), pairs % G
            vector_ids = (entry // LISTED * G + group_head).to(tl.int32)
            part_ids = (entry * G + group_head).to(tl.int32)
            q = load_vectors(q_at + vector_ids * D, always, D, PADDED_D)
            dots = matmul(q, tl.trans(k)) if upstream is None else matmul(k, tl.trans(q))
            if (label % 2 == 1) | (SIZE != KEYS):
                bound = row * (span_step - length) + (entry // (LISTED * HEAD_SETS)).to(tl.int32)
                lo, hi = tl.load(lo_at + bound), tl.load(hi_at + bound)
                if upstream is None:
                    dots = mask_outside(dots, keys[None, :], lo[:, None], hi[:, None])
                else:
                    dots = mask_outside(dots, keys[:, None], lo[None, :], hi[None, :])
            if upstream is None:
                row_max = tl.max(dots, 1) * (scale * LOG2E)
                weights = tl.exp2(dots * (scale * LOG2E) - row_max[:, None])
                row_sum = tl.sum(weights, 1)
                tl.store(part_lse_at + part_ids, (row_max + tl.log2(row_sum)) * (1 / LOG2E), valid)
                store_vectors(parts_at + part_ids * D, matmul(weights * (1 / row_sum)[:, None], v), valid, D)
            else:
                d_out, lse, delta = load_upstream(upstream, 0, vector_ids, always, D, PADDED_D)
                lse, d_weights = tl.where(valid, lse, -EMPTY_LSE), matmul(v, tl.trans(d_out))
                weights, d_logits = softmax_gradient(dots, d_weights, lse[None, :], delta[None, :], scale)
                d_logits = (d_logits * scale).to(q.dtype)
                d_v = matmul(weights, d_out, d_v)
                d_k = matmul(d_logits, q, d_k)
                store_vectors(parts_at + part_ids * D, tl.trans(matmul(tl.trans(k), d_logits)), valid, D)
        if upstream is not None:
            key_offsets = ((row.to(tl.int64) * HKV + kv_head) * n_keys + first_key + within) * D
            add_to_vectors(d_k_at + key_offsets, d_k, stored, D)
            add_to_vectors(d_v_at + key_offsets, d_v, stored, D)
        position += n_pairs // G


def fits_by_block(q: Tensor, size: int) -> bool:
    """Whether one tile holds a block."""
    return 8 < size <= 128 and padded(size) * padded(q.shape[3]) * q.element_size() <= 2**14


def _sorted_entries(
    ids: Tensor, span: Span, part_lse: Tensor, n_blocks: int, options: dict[str, int]
) -> tuple[Tensor, Tensor, tuple[int, ...]]:
    """The labels in order with the unused last, their entries, and the sizes that both kernels take."""
    n_entries, unused = part_lse.shape[:-1].numel(), len(ids) * options["HEAD_SETS"] * n_blocks * 2
    labels = ids.new_empty(n_entries, dtype=torch.int16 if unused < 2**15 else torch.int32)
    sizes = n_entries, n_blocks, ids.shape[2], unused
    shape = {name: options[name] for name in ("HEAD_SETS", "LISTED", "SIZE", "G")}
    _label_kernel[(cdiv(n_entries, 1024),)](
        *strided(ids), *bounds(span), labels, part_lse, *sizes, LISTS=ids.shape[1], ENTRIES=1024, **shape
    )
    return *labels.sort(), sizes


def _launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: AttentionParams,
    out: Tensor,
    lse: Tensor | None,
    upstream: tuple[Tensor, ...] = (),
    key_grads: tuple[Tensor, ...] = (),
) -> None:
    assert params.only is not None
    (batch, heads, length, head_size), (ids, size), n_keys = q.shape, params.only, k.shape[2]
    head_sets, n_listed = max(k.shape[1], ids.shape[1]), ids.shape[3]
    group = heads // head_sets
    tile = tile_for("by block backward" if upstream else "by block", q)._replace(keys=padded(size))
    options = tile.options() | head_sizes(q) | {"HEAD_SETS": head_sets, "HKV": k.shape[1], "G": group}
    options |= {"LISTED": n_listed, "SIZE": size, "ENTRIES": padded(_PAIRS_PER_PROGRAM // group)}
    for rows, queries in query_chunks(batch, length, n_listed * heads * head_size * q.element_size()):
        chunk, span = out[rows, queries], params.span.part(rows, queries)
        parts = chunk.new_empty(chunk.shape[:2].numel() * head_sets, n_listed, group, head_size)
        part_lse = (torch.zeros if upstream else torch.empty)(parts.shape[:3], dtype=torch.float32, device=q.device)
        labels, entries, sizes = _sorted_entries(ids[rows, :, queries], span, part_lse, cdiv(n_keys, size), options)
        _by_block_kernel[(cdiv(len(entries), options["ENTRIES"]),)](
            *(token_major(q[rows, :, queries]), *strided(k[rows], v[rows]), *bounds(span)),
            *(labels, entries, parts, part_lse),
            tuple(x[rows, queries] for x in upstream) or None,
            *([x[rows] for x in key_grads] or (None, None)),
            *(params.scale, n_keys, *sizes),
            **options,
        )
        combine(parts, part_lse, chunk, None if lse is None else lse[rows, queries])
        del parts  # before the next chunk allocates its own


def attend_by_block(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, out: Tensor, lse: Tensor) -> None:
    _launch(q, k, v, params, out, lse)


def attend_by_block_backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, upstream: tuple[Tensor, ...], d_q: Tensor
) -> tuple[Tensor, ...]:
    grads = key_gradients(k)
    _launch(q, k, v, params, d_q, None, upstream, grads)
    return grads
