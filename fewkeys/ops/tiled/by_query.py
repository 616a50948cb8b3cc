"""Attention over listed blocks, gathering each query's keys. Suits decoding and very small blocks."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..rows import take
from ..types import AttentionParams, Partial
from .tile import Tiles


def _tiles(q: Tensor, k: Tensor, params: AttentionParams) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Slices of t queries, their keys' positions (B, Hkv, -1), and the mask (B, head sets * t, 1, n)."""
    assert params.only is not None
    ids, size = params.only
    batch, kv_heads, n_keys, head_size = k.shape
    head_sets = max(kv_heads, ids.shape[1])  # sets of heads with one key head and one list
    within = torch.arange(min(size, n_keys), device=q.device, dtype=ids.dtype)
    budget = 2**21 if q.device.type == "cpu" else 2**27
    tile = max(1, budget // (batch * head_sets * ids.shape[3] * len(within) * head_size))
    for first in range(0, q.shape[2], tile):
        queries = slice(first, first + tile)
        keys = (ids[:, :, queries, :, None] * size + within).flatten(3)
        visible = params.span.part(slice(None), queries).covers(keys).expand(-1, head_sets, -1, -1)
        keys = keys.clamp_(0, n_keys - 1).expand(-1, head_sets, -1, -1)
        yield queries, keys.reshape(batch, kv_heads, -1), visible.flatten(1, 2)[:, :, None]


def _as_tiles(x: Tensor, queries: slice, visible: Tensor) -> Tensor:
    """(B, H, T, ...) -> (B, head sets * t, G, 1, ...)"""
    x = x[:, :, queries]
    return x.unflatten(1, (visible.shape[1] // x.shape[2], -1)).transpose(2, 3).flatten(1, 2).unsqueeze(3)


def _write(x: Tensor, queries: slice, tiled: Tensor) -> None:
    x = x[:, :, queries]
    x.unflatten(1, (-1, tiled.shape[2])).copy_(tiled.squeeze(3).unflatten(1, (-1, x.shape[2])).transpose(2, 3))


def _gather(x: Tensor, keys: Tensor, visible: Tensor) -> Tensor:
    return take(x, keys).view(*visible.shape[:2], visible.shape[3], -1)


def attend_by_query(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, result: Partial) -> None:
    tiles = Tiles(params, q.device)
    for queries, keys, visible in _tiles(q, k, params):
        tile_k, tile_v = _gather(k, keys, visible), _gather(v, keys, visible)
        part = tiles.forward(_as_tiles(q, queries, visible), tile_k, tile_v, visible)
        for whole, values in zip(result, part, strict=True):
            _write(whole, queries, values)


def attend_by_query_backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, per_query: list[Tensor], grads: list[Tensor]
) -> None:
    tiles = Tiles(params, q.device)
    batch, kv_heads, n_keys, head_size = k.shape
    bases = torch.arange(batch * kv_heads, device=q.device).view(batch, kv_heads, 1) * n_keys
    for queries, keys, visible in _tiles(q, k, params):
        tile_q, *tile_rest = (_as_tiles(x, queries, visible) for x in (q, *per_query))
        d_q, *parts = tiles.backward(tile_q, _gather(k, keys, visible), _gather(v, keys, visible), visible, *tile_rest)
        _write(grads[0], queries, d_q)
        for grad, part_grad in zip(grads[1:], parts, strict=True):
            grad.view(-1, head_size).index_add_(0, (bases + keys).flatten(), part_grad.view(-1, head_size))
