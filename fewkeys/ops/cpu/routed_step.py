"""A decode step of MoSRAH's routed path: each of a token's heads projects it, stores it, attends and projects back."""

from typing import Any

import torch
from torch import Tensor

from ..layout import Layout
from .language import Value, constant, loop, maximum, where
from .launch import LANES, dense, launch, tasks
from .linear import vector_product
from .memory import Array, scratch
from .one_query import add_values, clear, dots, softmax
from .row_topk import RowTopK


class _Router:
    """As in modeling/routing.py, but a token's heads come in rising order."""

    def __init__(self, n_heads: Value, count: Value) -> None:
        self.n_heads, self.count, self.row_topk = n_heads, count, RowTopK(n_heads, count)
        self.heads, self.weights = scratch("i32", count), scratch("float", n_heads + LANES)

    def route(self, logits: Array, bounds: Array, most_tokens: Value) -> None:
        """Among the heads that hold at most `most_tokens` of the document."""
        for head in loop(0, self.n_heads):
            is_free = bounds.at(head)[1] - bounds.at(head)[0] <= most_tokens
            logit = maximum(logits[head] + 0.0, torch.finfo(torch.float32).min)  # no NaN, and no negative zero
            self.weights[head] = where(is_free, logit, -float("inf"))
        self.row_topk.write(self.weights, constant(0), self.n_heads, self.heads)
        for n in loop(0, self.count):
            self.weights[n] = logits[self.heads[n]]
        softmax(self.weights, self.count, 1)


def _rotate(x: Array, cos: Array, sin: Array, out: Array, size: int) -> None:
    for n in loop(0, size):
        out[n] = x[n] * cos[n] + x[(n + size // 2) % size] * sin[n]


def _step(out: Array, routes: Array, keys: Array, values: Array, bounds: Array, *rest: Any, sizes: Any) -> None:
    round_length, past, x, logits, cos, sin, starts, stops, q_proj, k_proj, v_proj, o_proj = rest
    (width, size), n_heads, count = sizes, logits.shape[2], out.shape[1]
    router, scores = _Router(n_heads, count), scratch("float", keys.shape[2] + LANES)
    projected, query, sums = (scratch("float", size + LANES) for _ in range(3))
    for task in tasks(out.shape[0] * count):
        batch, turn = task // count, task % count
        index = stops.at(batch)[0] - starts.at(batch)[0] - 1
        # Each finished round has given every head one token.
        router.route(logits.at(batch, 0), past.at(batch), index // round_length)
        routes.at(batch, 0)[turn] = head = router.heads[turn]
        k, v = (stored.at(batch * n_heads + head, 0) for stored in (keys, values))
        first, slot, token = past.at(batch, head)[0], past.at(batch, head)[1], x.at(batch, 0)
        bounds.at(batch, head)[1] = slot + 1
        for matrix, target in (q_proj, query), (k_proj, k.at(slot)):
            vector_product(projected, 0, token, matrix.at(head), size)
            _rotate(projected, cos.at(batch, 0, 0), sin.at(batch, 0, 0), target, size)
        vector_product(v.at(slot), 0, token, v_proj.at(head), size)
        n_keys = slot + 1 - first
        dots(scores, 0, query, lambda n, k=k, first=first: k.at(first + n), n_keys, size)  # type: ignore[misc]
        softmax(scores, n_keys, size**-0.5)
        clear(sums, size)
        add_values(sums, scores, 0, lambda n, v=v, first=first: v.at(first + n), n_keys, size)  # type: ignore[misc]
        for column in range(0, size, LANES):
            sums.write(column, sums.read(column, LANES) * router.weights[turn])
        vector_product(out.at(batch, turn), 0, sums, o_proj.at(head), width)


def routed_step_llvm(
    x: Tensor,
    logits: Tensor,
    rotation: tuple[Tensor, Tensor],
    weights: list[Tensor],
    stored: tuple[Tensor, Tensor, Tensor],
    layout: Layout,
    count: int,
    round_length: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """For x (B, 1, d) and the router's `logits` (B, 1, L): the output, the heads (B, 1, count) and their new bounds.

    `weights` are those of Q, K, V and the output. `stored` has the keys and values (B * L, 1, N, D), with room for one
    more in every head, and the heads' bounds (B, L, 2). Rounds of length 1 leave every head free.
    """
    (batch, _, width), (keys, values, past) = x.shape, stored
    out, bounds = x.new_empty(batch, count, width, dtype=torch.float32), past.clone()
    heads = past.new_empty(batch, 1, count)
    inputs = past, x, logits, *rotation, layout.start, layout.stop, *map(dense, weights)
    launch(_step, out, heads, keys, values, bounds, round_length, *inputs, sizes=(width, keys.shape[3]))
    return out.sum(1, keepdim=True).to(x.dtype), heads, bounds
