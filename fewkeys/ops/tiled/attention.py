"""Picks the tiling for an attention call."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..types import EMPTY, AttentionParams, Partial, accumulation_dtype
from .band import attend_band, attend_band_backward
from .by_block import attend_by_block, attend_by_block_backward
from .by_query import attend_by_query, attend_by_query_backward


def _tiling(q: Tensor, k: Tensor, params: AttentionParams) -> tuple[Callable[..., None], Callable[..., None]]:
    if params.only is None:
        return attend_band, attend_band_backward
    if params.only.size >= 8 and params.only.are_shared(k.shape[2]):
        return attend_by_block, attend_by_block_backward
    return attend_by_query, attend_by_query_backward


def attend_tiled(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Partial:
    result = Partial(torch.zeros_like(q), q.new_full(q.shape[:3], EMPTY, dtype=accumulation_dtype(q.dtype)))
    _tiling(q, k, params)[0](q, k, v, params, result)
    result.out.mul_((result.lse > EMPTY / 2)[..., None].to(q.dtype))
    return result


def attend_tiled_backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, result: Partial, grad: Partial
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = result.lse.dtype
    delta = (grad.out.to(dtype) * result.out).sum(-1) - grad.lse
    grads = [x.new_zeros(x.shape, dtype=dtype) for x in (q, k, v)]
    _tiling(q, k, params)[1](q, k, v, params, [grad.out, result.lse, delta], grads)
    return grads[0].to(q.dtype), grads[1].to(k.dtype), grads[2].to(v.dtype)
