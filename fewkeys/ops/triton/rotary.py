"""RoPE in one pass over memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..modes import refuse_transforms
from .launch import cdiv, padded, strided
from .tile_math import load_vectors, store_vectors, vectors_at


@triton.jit(do_not_specialize=["length", "n_vectors"])
def _rotary_kernel(
    x_at: tl.tensor, x_strides: tl.tuple, cos_at: tl.tensor, cos_strides: tl.tuple,
    sin_at: tl.tensor, sin_strides: tl.tuple, out_at: tl.tensor, direction: tl.tensor,
    length: tl.tensor, n_vectors: tl.tensor,
    H: tl.constexpr, HALF: tl.constexpr, PADDED_HALF: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """out (B, T, H, 2 * HALF) = x (B, H, T, 2 * HALF), with channels c and c + HALF rotated by `direction` * angle."""
    vector_ids = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid, token, head = vector_ids < n_vectors, (vector_ids // H).to(tl.int32), vector_ids % H
    row, query = token // length, token % length
    x = vectors_at(x_at, x_strides, row, head, query)
    first = load_vectors(x, valid, HALF, PADDED_HALF).to(tl.float32)
    second = load_vectors(x + HALF, valid, HALF, PADDED_HALF).to(tl.float32)
    cos = load_vectors(vectors_at(cos_at, cos_strides, row, head, query), valid, HALF, PADDED_HALF)
    sin = load_vectors(vectors_at(sin_at, sin_strides, row, head, query) + HALF, valid, HALF, PADDED_HALF) * direction
    out = out_at + vector_ids * (2 * HALF)
    store_vectors(out, first * cos - second * sin, valid, HALF)
    store_vectors(out + HALF, second * cos + first * sin, valid, HALF)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
    batch, heads, length, size = x.shape
    out, n_vectors, padded_half = x.new_empty(batch, length, heads, size), batch * length * heads, padded(size // 2)
    sizes = {"H": heads, "HALF": size // 2, "PADDED_HALF": padded_half, "ROWS": 1024 // padded_half}
    with torch.cuda.device_of(x):
        _rotary_kernel[(cdiv(n_vectors, sizes["ROWS"]),)](
            *strided(x, cos, sin), out, direction, length, n_vectors, **sizes
        )
    return out.transpose(1, 2)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.direction = direction
        return _rotate(x, cos, sin, direction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return rotate_triton(grad, cos, sin, -ctx.direction), None, None, None


def rotate_triton(x: Tensor, cos: Tensor, sin: Tensor, direction: float = 1.0) -> Tensor:
    """RoPE on x (B, H, T, D). A direction of -1 rotates back, which is the gradient."""
    refuse_transforms(x, cos, sin)
    return (_Rotate.apply if torch.is_grad_enabled() else _rotate)(x, cos, sin, direction)
