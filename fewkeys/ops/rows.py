"""Gathers and scatters whole head vectors by position."""

import math

import torch
from torch import Tensor


def take(x: Tensor, positions: Tensor) -> Tensor:
    """x[b, h, positions[b, h, n]] for x (B, heads, N, D) and positions broadcastable to (B, heads, n)."""
    batch, heads, _, size = x.shape
    if torch.compiler.is_compiling() or x.requires_grad or x.is_cuda or x.stride(3) != 1 or positions.shape[-1] < 32:
        return x.gather(2, positions.long()[..., None].expand(batch, heads, -1, size))
    if positions.numel() == positions.shape[-1] and x.is_contiguous():
        return x.index_select(2, positions.flatten())
    # On a CPU, copying rows of a flat table is several times faster than gathering elements.
    if math.gcd(*x.stride()[:3], size) != size:
        x = x.contiguous()
    row_step, head_step, key_step = (stride // size for stride in x.stride()[:3])
    rows, head_ids = torch.arange(batch, device=x.device), torch.arange(heads, device=x.device)
    index = (rows[:, None, None] * row_step + head_ids[:, None] * head_step) + positions * key_step
    extent = (batch - 1) * row_step + (heads - 1) * head_step + (x.shape[2] - 1) * key_step + 1
    return x.as_strided((extent, size), (size, 1)).index_select(0, index.flatten()).view(batch, heads, -1, size)


def put_(x: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    """x[b, :, positions[b, n]] = values[b, :, n], in place. Positions are (B, n) or (1, n)."""
    if not torch.compiler.is_compiling() and len(positions) == 1:  # fewer operators per decode step
        return x.index_copy_(2, positions[0].long(), values)
    # Indexing, because a scatter copies the whole of x, both when compiled and in half precision on a CPU.
    rows, heads = (torch.arange(size, device=x.device) for size in x.shape[:2])
    return x.index_put_((rows[:, None, None], heads[:, None], positions[:, None]), values)


def place(values: Tensor, positions: Tensor, live: Tensor, length: int) -> Tensor:
    """(B, heads, length, D): zeros, with the live values at their positions."""
    batch, heads, _, size = values.shape
    spare_end = values.new_zeros(batch, heads, length + 1, size)  # takes what is not live
    return put_(spare_end, torch.where(live, positions, length), values)[:, :, :length]
