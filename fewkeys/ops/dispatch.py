"""Mixture-of-experts dispatch and combine for routed heads: copies each token to its K heads, and sums what comes back.

A place is one row of the buffer that holds all heads' tokens. Each direction is the other's gradient, so both are
gathers, with no atomic adds.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .modes import is_transformed


class Routes(NamedTuple):
    tokens: Tensor  # (places,): the token at each place; an unused place names any
    places: Tensor  # (tokens, K)
    live: Tensor  # (tokens, 1); the places of the others are arbitrary


def _move(x: Tensor, routes: Routes, to_heads: bool) -> Tensor:
    if to_heads:
        return x.index_select(0, routes.tokens)
    if x.is_cuda or is_transformed(x):  # embedding_bag is several times slower on a GPU, and has no forward mode
        by_place = x.index_select(0, routes.places.flatten()).view(*routes.places.shape, -1)
        return by_place.sum(1, dtype=x.dtype).mul_(routes.live)
    counted = routes.live.to(x.dtype).expand_as(routes.places)
    return F.embedding_bag(routes.places, x.contiguous(), per_sample_weights=counted, mode="sum")


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, routes: Routes, to_heads: bool) -> Tensor:
        ctx.routes, ctx.to_heads = routes, to_heads
        return _move(x, routes, to_heads)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return move(grad, ctx.routes, not ctx.to_heads), None, None


def move(x: Tensor, routes: Routes, to_heads: bool) -> Tensor:
    """(tokens, d) -> (places, d), or back. What happens in between must ignore the unused places."""
    if torch.is_grad_enabled() and not is_transformed(x):
        return _Move.apply(x, routes, to_heads)
    return _move(x, routes, to_heads)
