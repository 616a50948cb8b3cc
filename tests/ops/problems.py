"""Random inputs for the primitives."""

from typing import NamedTuple

import torch

from fewkeys.ops.layout import Layout


class Shape(NamedTuple):
    queries: int = 70
    past: int = 0
    kv_heads: int = 2
    group: int = 3
    head_size: int = 16
    ragged: bool = False


def make_layout(shape, device, alignment=1):
    """Two rows. A ragged layout has padding at both ends and in the middle, and two documents in a row."""
    length = shape.past + shape.queries
    live = torch.ones(2, length, dtype=torch.bool, device=device)
    starts = torch.zeros_like(live)
    if shape.ragged:
        live[0, : length // 3] = live[0, -1] = live[1, length // 2 : length // 2 + 3] = False
        starts[1, length // 4] = True
    return Layout.without_past(live, starts, alignment).last(shape.queries)


def make_tensors(shape, n_keys, device, seed=0):
    """q, k and v in float64, on values that every type holds exactly, with the strides that models give them."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*size):
        return (torch.randn(*size, shape.head_size, generator=generator) * 32).round().div(32).double().to(device)

    q = draw(2, shape.queries, shape.kv_heads * shape.group).transpose(1, 2)
    return q, draw(2, shape.kv_heads, n_keys), draw(2, n_keys, shape.kv_heads).transpose(1, 2)


def make_lists(shape, lists, count, n_blocks, device):
    """Distinct blocks, some unused and some outside the query's span."""
    order = torch.rand(2, lists, shape.queries, n_blocks + 2, generator=torch.Generator().manual_seed(1)).argsort(-1)
    return (order[..., :count] - 2).clamp(min=-1).int().to(device)
