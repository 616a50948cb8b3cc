"""Attention over spans: each tile of queries is multiplied with only the keys that some of them see."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..quantization import is_quantized
from ..types import EMPTY, AttentionParams, Partial
from .key_ranges import KeyRange, key_ranges
from .tile import Tiles, keys_at_once


def _tiles(q: Tensor, k: Tensor, params: AttentionParams) -> Iterator[tuple[KeyRange, slice, Tensor | None]]:
    """Each tile of queries with each slice of its keys, and their mask (rows, Hkv or 1, t, n) if they need one."""
    tile, scores_per_head = (128, 2**18) if q.device.type == "cpu" else (1024, 2**22)
    width = scores_per_head // min(tile, q.shape[2])
    if is_quantized(k):
        width = min(width, keys_at_once(k))
    for key_range in key_ranges(params.span, tile):
        for first in range(key_range.first, key_range.stop, width):
            stop, visible = min(first + width, key_range.stop), None
            if params.skip is not None or first < key_range.all_first or stop > key_range.all_stop:
                keys = torch.arange(first, stop, device=q.device, dtype=torch.int32)
                visible = params.span.part(key_range.rows, key_range.queries).covers(keys)
                if params.skip is not None:
                    ids, size = params.skip
                    visible = visible & _unlisted(ids[key_range.rows, :, key_range.queries], size, first, stop)
            yield key_range, slice(first, stop), visible


def _unlisted(ids: Tensor, size: int, first: int, stop: int) -> Tensor:
    """(rows, lists, t, stop - first): whether each key lies outside the query's listed blocks."""
    base = first // size
    n_blocks = (stop - 1) // size + 1 - base
    flags = ids.new_ones(*ids.shape[:3], n_blocks + 2, dtype=torch.bool)  # the two ends take ids out of range
    flags.scatter_(3, (ids - base).clamp_(-1, n_blocks).long() + 1, False)
    return flags[..., 1:-1].repeat_interleave(size, 3)[..., first - base * size : stop - base * size]


def attend_band(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, result: Partial) -> None:
    tiles = Tiles(params, q.device)
    q, out, lse = (x.unflatten(1, (k.shape[1], -1)) for x in (q, *result))
    for key_range, keys, visible in _tiles(q[:, 0], k, params):
        query_index = key_range.rows, slice(None), slice(None), key_range.queries
        part = tiles.forward(q[query_index], k[key_range.rows, :, keys], v[key_range.rows, :, keys], visible)
        if keys.start == key_range.first:
            total = part
        else:
            merged = torch.logaddexp(total.lse, part.lse).clamp_(min=EMPTY)
            weight = (part.lse - merged).exp_()[..., None]
            total = Partial(torch.lerp(total.out.to(weight.dtype), part.out.to(weight.dtype), weight), merged)
        if keys.stop == key_range.stop:
            out[query_index], lse[query_index] = total


def attend_band_backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, per_query: list[Tensor], grads: list[Tensor]
) -> None:
    tiles = Tiles(params, q.device)
    d_q, d_k, d_v = grads
    q, d_q, *per_query = (x.unflatten(1, (k.shape[1], -1)) for x in (q, d_q, *per_query))
    for key_range, keys, visible in _tiles(q[:, 0], k, params):
        query_index = (key_range.rows, slice(None), slice(None), key_range.queries)
        key_index = (key_range.rows, slice(None), keys)
        parts = tiles.backward(
            q[query_index], k[key_index], v[key_index], visible, *(x[query_index] for x in per_query)
        )
        for grad, part_grad in zip((d_q[query_index], d_k[key_index], d_v[key_index]), parts, strict=True):
            grad += part_grad
