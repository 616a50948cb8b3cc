"""Loads, stores and online softmax that the kernels share. Inside a kernel, logits and statistics are in base 2."""

import triton
import triton.language as tl

from ..types import EMPTY

EMPTY_LSE = tl.constexpr(EMPTY)
LOG2E = tl.constexpr(1.4426950408889634)
INT_MAX = tl.constexpr(2**31 - 1)


@triton.jit
def vectors_at(x: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Pointers to the first elements of head vectors. Offsets are 64-bit."""
    x += row.to(tl.int64) * strides[0]
    return x + head.to(tl.int64) * strides[1] + tl.cast(position, tl.int64) * strides[2]


@triton.jit
def elements(vectors: tl.tensor, valid: tl.tensor, D: tl.constexpr, PADDED_D: tl.constexpr) -> tl.tuple:
    columns = tl.arange(0, PADDED_D)[None, :]
    mask = valid[:, None]
    if D != PADDED_D:
        mask = mask & (columns < D)
    return vectors[:, None] + columns, mask


@triton.jit
def load_vectors(vectors: tl.tensor, valid: tl.tensor, D: tl.constexpr, PADDED_D: tl.constexpr) -> tl.tensor:
    pointers, mask = elements(vectors, valid, D, PADDED_D)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def load_tile(
    x: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor, first: tl.tensor, valid: tl.tensor,
    D: tl.constexpr, PADDED_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(KEYS, PADDED_D): one head's vectors from position `first` on. Without strides, x is a TMA descriptor."""
    if strides is None:
        return x.load([row, head, first, 0]).reshape(valid.shape[0], PADDED_D)
    else:
        offsets = tl.arange(0, valid.shape[0]) * strides[2]
        return load_vectors(vectors_at(x, strides, row, head, first) + offsets, valid, D, PADDED_D)


@triton.jit
def store_vectors(vectors: tl.tensor, values: tl.tensor, valid: tl.tensor, D: tl.constexpr) -> None:
    pointers, mask = elements(vectors, valid, D, values.shape[1])
    tl.store(pointers, values.to(vectors.dtype.element_ty), mask)


@triton.jit
def add_to_vectors(vectors: tl.tensor, values: tl.tensor, valid: tl.tensor, D: tl.constexpr) -> None:
    pointers, mask = elements(vectors, valid, D, values.shape[1])
    tl.atomic_add(pointers, values, mask, sem="relaxed")


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, acc, input_precision="ieee")


@triton.jit
def softmax_start(ROWS: tl.constexpr, PADDED_D: tl.constexpr) -> tl.tuple:
    """The running maximum, sum and output."""
    return tl.full([ROWS], EMPTY_LSE, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, PADDED_D], tl.float32)


@triton.jit
def softmax_step(
    dots: tl.tensor, v: tl.tensor, scale: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, out: tl.tensor
) -> tl.tuple:
    """One step of online softmax over dots (ROWS, KEYS), -inf where masked. Without `v`, keeps only the statistics."""
    new_max = tl.maximum(row_max, tl.max(dots, 1) * (scale * LOG2E))
    weights = tl.exp2(dots * (scale * LOG2E) - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    if v is not None:
        out = matmul(weights, v, out * rescale[:, None])
    return new_max, row_sum * rescale + tl.sum(weights, 1), out


@triton.jit
def softmax_store(
    out_at: tl.tensor,
    lse_at: tl.tensor,
    vector_ids: tl.tensor,
    valid: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    out: tl.tensor,
    D: tl.constexpr,
) -> None:
    """Stores the normalised output and the natural log-sum-exp, which is EMPTY for a row that saw nothing."""
    nonempty = row_sum != 0
    row_sum = tl.where(nonempty, row_sum, 1.0)
    tl.store(lse_at + vector_ids, tl.where(nonempty, (row_max + tl.log2(row_sum)) / LOG2E, EMPTY_LSE), valid)
    if out_at is not None:
        store_vectors(out_at + vector_ids * D, out * (1.0 / row_sum)[:, None], valid, D)


@triton.jit
def load_upstream(
    upstream: tl.tuple,
    base: tl.tensor,
    vector_ids: tl.tensor,
    valid: tl.tensor,
    D: tl.constexpr,
    PADDED_D: tl.constexpr,
) -> tl.tuple:
    """At base + vector_ids: the output's gradient, the log-sum-exp in base 2, and delta = out . d_out - d_lse."""
    d_out = load_vectors(upstream[0] + base * D + vector_ids * D, valid, D, PADDED_D)
    lse = tl.load(upstream[1] + base + vector_ids, valid, other=-EMPTY_LSE) * LOG2E
    return d_out, lse, tl.load(upstream[2] + base + vector_ids, valid, other=0.0)


@triton.jit
def softmax_gradient(
    dots: tl.tensor, d_weights: tl.tensor, lse: tl.tensor, delta: tl.tensor, scale: tl.tensor
) -> tl.tuple:
    """The weights, and the gradient of the logits."""
    weights = tl.exp2(dots * (scale * LOG2E) - lse)
    return weights, weights * (d_weights - delta)


@triton.jit
def mask_outside(dots: tl.tensor, keys: tl.tensor, lo: tl.tensor, hi: tl.tensor) -> tl.tensor:
    return tl.where((keys >= lo) & (keys < hi), dots, -float("inf"))


@triton.jit
def split_range(first: tl.tensor, stop: tl.tensor, split: tl.tensor, splits: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """One split's part of a range, in whole steps."""
    size = tl.cdiv(tl.cdiv(tl.maximum(stop - first, 0), STEP), splits) * STEP
    return first + split * size, tl.minimum(first + (split + 1) * size, stop)
