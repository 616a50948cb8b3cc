"""Picks the kernel for an attention call."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..types import AttentionParams, Blocks, Partial, Span
from .band import attend_band, launch_band
from .band_backward import attend_band_backward
from .by_block import attend_by_block, attend_by_block_backward, fits_by_block
from .by_query import attend_by_query, attend_by_query_backward
from .launch import token_major
from .mix import vector_dots

_PARTIAL_COST = 128  # of a block's partial result
_GATHER_COST = 64  # of a key that one head gathers for itself


def _masking_is_cheaper(q: Tensor, k: Tensor, span: Span, blocks: Blocks, by_block: bool) -> bool:
    """Whether to read whole spans under a mask. Costs are in keys of such a span, estimated on an H100."""
    (_, lists, length, n_listed), n_keys = blocks.ids.shape, k.shape[2]
    mean_width = min(span.width, n_keys - min(length, n_keys) // 2)
    sharing_heads = min(q.shape[1] // max(k.shape[1], lists), 16)
    block_cost = _PARTIAL_COST + blocks.size if by_block else blocks.size * _GATHER_COST // sharing_heads
    return length >= 16 and mean_width <= n_listed * block_cost


def _kernels(
    q: Tensor, k: Tensor, params: AttentionParams
) -> tuple[Callable[..., None], Callable[..., tuple[Tensor, ...]]]:
    blocks = params.only
    by_block = blocks is not None and blocks.are_shared(k.shape[2]) and fits_by_block(q, blocks.size)
    if blocks is None or _masking_is_cheaper(q, k, params.span, blocks, by_block):
        return attend_band, attend_band_backward
    return (attend_by_block, attend_by_block_backward) if by_block else (attend_by_query, attend_by_query_backward)


def _empty_result(q: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, length, head_size = q.shape
    return q.new_empty(batch, length, heads, head_size), q.new_empty(batch, length, heads, dtype=torch.float32)


def attend_with_dots(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> tuple[Tensor, Tensor, Tensor]:
    """A band's output, log-sum-exp and dot products (B, T, H, N). All are token-major."""
    out, lse = _empty_result(q)
    dots = lse.new_empty(*lse.shape, k.shape[2])
    with torch.cuda.device_of(q):
        launch_band(q, k, v, params, out, lse, dots)
    return out, lse, dots


def attend_triton(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Partial:
    out, lse = _empty_result(q)
    with torch.cuda.device_of(q):
        _kernels(q, k, params)[0](q, k, v, params, out, lse)
    return Partial(out.transpose(1, 2), lse.transpose(1, 2))


def attend_triton_backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, result: Partial, grad: Partial
) -> tuple[Tensor, Tensor, Tensor]:
    d_out = token_major(grad.out)
    delta = vector_dots(token_major(result.out), d_out).sub_(grad.lse.transpose(1, 2))
    d_q = torch.empty_like(d_out)
    with torch.cuda.device_of(q):
        d_k, d_v = _kernels(q, k, params)[1](q, k, v, params, (d_out, token_major(result.lse), delta), d_q)
    return d_q.transpose(1, 2), d_k.to(k.dtype), d_v.to(v.dtype)
