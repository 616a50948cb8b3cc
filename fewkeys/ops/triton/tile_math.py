"""Pieces that the kernels share. Inside a kernel, logits and their statistics are in base 2."""

import triton
import triton.language as tl

from ..types import EMPTY

NOTHING = tl.constexpr(EMPTY)
LOG2E = tl.constexpr(1.4426950408889634)
FAR = tl.constexpr(2**31 - 1)


@triton.jit
def vectors_at(x: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Pointers to the first elements of head vectors. Offsets are 64-bit."""
    x += row.to(tl.int64) * strides[0]
    return x + head.to(tl.int64) * strides[1] + tl.cast(place, tl.int64) * strides[2]


@triton.jit
def elements(vectors: tl.tensor, valid: tl.tensor, D: tl.constexpr, WIDE_D: tl.constexpr) -> tl.tuple:
    columns = tl.arange(0, WIDE_D)[None, :]
    mask = valid[:, None]
    if D != WIDE_D:
        mask = mask & (columns < D)
    return vectors[:, None] + columns, mask


@triton.jit
def load_vectors(vectors: tl.tensor, valid: tl.tensor, D: tl.constexpr, WIDE_D: tl.constexpr) -> tl.tensor:
    pointers, mask = elements(vectors, valid, D, WIDE_D)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def load_run(
    x: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor, first: tl.tensor, valid: tl.tensor,
    D: tl.constexpr, WIDE_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Neighbouring vectors of one head. Without strides, x is a descriptor."""
    if strides is None:
        return x.load([row, head, first, 0]).reshape(valid.shape[0], WIDE_D)
    else:
        run = tl.arange(0, valid.shape[0]) * strides[2]
        return load_vectors(vectors_at(x, strides, row, head, first) + run, valid, D, WIDE_D)


@triton.jit
def store_vectors(vectors: tl.tensor, values: tl.tensor, valid: tl.tensor, D: tl.constexpr) -> None:
    pointers, mask = elements(vectors, valid, D, values.shape[1])
    tl.store(pointers, values.to(vectors.dtype.element_ty), mask)


@triton.jit
def add_to_vectors(vectors: tl.tensor, values: tl.tensor, valid: tl.tensor, D: tl.constexpr) -> None:
    pointers, mask = elements(vectors, valid, D, values.shape[1])
    tl.atomic_add(pointers, values, mask, sem="relaxed")


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def softmax_start(ROWS: tl.constexpr, WIDE_D: tl.constexpr) -> tl.tuple:
    """The running maximum, sum and output."""
    return tl.full([ROWS], NOTHING, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDE_D], tl.float32)


@triton.jit
def softmax_step(
    dots: tl.tensor, v: tl.tensor, scale: tl.tensor, top: tl.tensor, total: tl.tensor, out: tl.tensor
) -> tl.tuple:
    """Takes in one more tile of keys, whose hidden dot products are -inf. Without `v`, keeps the statistics only."""
    new_top = tl.maximum(top, tl.max(dots, 1) * (scale * LOG2E))
    weights = tl.exp2(dots * (scale * LOG2E) - new_top[:, None])
    decay = tl.exp2(top - new_top)
    if v is not None:
        out = product(weights, v, out * decay[:, None])
    return new_top, total * decay + tl.sum(weights, 1), out


@triton.jit
def softmax_store(
    out_at: tl.tensor,
    lse_at: tl.tensor,
    places: tl.tensor,
    valid: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    D: tl.constexpr,
) -> None:
    saw = total != 0
    total = tl.where(saw, total, 1.0)
    tl.store(lse_at + places, tl.where(saw, (top + tl.log2(total)) / LOG2E, NOTHING), valid)
    if out_at is not None:
        store_vectors(out_at + places * D, out * (1.0 / total)[:, None], valid, D)


@triton.jit
def load_upstream(
    upstream: tl.tuple, base: tl.tensor, places: tl.tensor, valid: tl.tensor, D: tl.constexpr, WIDE_D: tl.constexpr
) -> tl.tuple:
    """At base + places: the output's gradient, the log-sum-exp in base 2, and delta."""
    d_out = load_vectors(upstream[0] + base * D + places * D, valid, D, WIDE_D)
    lse = tl.load(upstream[1] + base + places, valid, other=-NOTHING) * LOG2E
    return d_out, lse, tl.load(upstream[2] + base + places, valid, other=0.0)


@triton.jit
def softmax_gradient(
    dots: tl.tensor, d_weights: tl.tensor, lse: tl.tensor, delta: tl.tensor, scale: tl.tensor
) -> tl.tuple:
    """The weights, and the gradient of the logits."""
    weights = tl.exp2(dots * (scale * LOG2E) - lse)
    return weights, weights * (d_weights - delta)


@triton.jit
def hide_outside(dots: tl.tensor, keys: tl.tensor, lo: tl.tensor, hi: tl.tensor) -> tl.tensor:
    return tl.where((keys >= lo) & (keys < hi), dots, -float("inf"))


@triton.jit
def share_of(first: tl.tensor, stop: tl.tensor, split: tl.tensor, splits: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """One split's part of a range, in whole steps."""
    size = tl.cdiv(tl.cdiv(tl.maximum(stop - first, 0), STEP), splits) * STEP
    return first + split * size, tl.minimum(first + (split + 1) * size, stop)
