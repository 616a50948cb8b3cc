"""Picks the kernel for an attention call."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..types import Blocks, Partial, Reading, Span
from .band import attend_band
from .band_backward import attend_band_backward
from .by_block import attend_by_block, attend_by_block_backward, fits_by_block
from .by_query import attend_by_query, attend_by_query_backward
from .launch import token_major
from .mix import vector_dots


def _lists_half_the_span(blocks: Blocks, span: Span) -> bool:
    """Then reading the whole span under a mask costs less than gathering."""
    length, n_listed = blocks.ids.shape[2:]
    return length >= 16 and n_listed <= 128 and span.width <= 2 * n_listed * blocks.size


def _kernels(q: Tensor, k: Tensor, reading: Reading) -> tuple[Callable[..., None], Callable[..., tuple[Tensor, ...]]]:
    if reading.only is None or _lists_half_the_span(reading.only, reading.span):
        return attend_band, attend_band_backward
    if reading.only.are_shared(k.shape[2]) and fits_by_block(q, reading.only.size):
        return attend_by_block, attend_by_block_backward
    return attend_by_query, attend_by_query_backward


def attend_triton(q: Tensor, k: Tensor, v: Tensor, reading: Reading) -> Partial:
    batch, heads, length, head_size = q.shape
    out, lse = q.new_empty(batch, length, heads, head_size), q.new_empty(batch, length, heads, dtype=torch.float32)
    with torch.cuda.device_of(q):
        _kernels(q, k, reading)[0](q, k, v, reading, out, lse)
    return Partial(out.transpose(1, 2), lse.transpose(1, 2))


def attend_triton_backward(
    q: Tensor, k: Tensor, v: Tensor, reading: Reading, result: Partial, grad: Partial
) -> tuple[Tensor, Tensor, Tensor]:
    d_out = token_major(grad.out)
    delta = vector_dots(token_major(result.out), d_out).sub_(grad.lse.transpose(1, 2))
    d_q = torch.empty_like(d_out)
    with torch.cuda.device_of(q):
        d_k, d_v = _kernels(q, k, reading)[1](q, k, v, reading, (d_out, token_major(result.lse), delta), d_q)
    return d_q.transpose(1, 2), d_k.to(k.dtype), d_v.to(v.dtype)
