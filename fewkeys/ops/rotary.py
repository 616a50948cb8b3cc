"""Applies rotary position embeddings (RoPE) to queries and keys."""

import torch
from torch import Tensor

from .backends import resolve_backend


def rotate(x: Tensor, cos: Tensor, sin: Tensor, backend: str) -> Tensor:
    """x is (B, H, T, D). The others are (B or 1, 1, T, D), and the first half of `sin` is negated."""
    may_fuse = (x.is_cuda or backend == "triton") and not torch.compiler.is_compiling()
    if may_fuse and resolve_backend(backend, x, 0.0, x.shape[2]) == "triton":
        from .triton.rotary import rotate_triton

        return rotate_triton(x, cos, sin)
    if x.shape[2] == 1:  # fewer operators
        swapped = x.roll(x.shape[3] // 2, 3)
    else:
        first, second = x.transpose(1, 2).chunk(2, -1)  # joined token-major, as the projections leave it
        swapped = torch.cat([second, first], -1).transpose(1, 2)
    if cos.dtype != x.dtype:
        cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    return (x * cos).addcmul_(swapped, sin)
