"""Attention over spans: each tile of queries meets only the keys that it can reach."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..types import EMPTY, AttentionParams, Partial
from .extents import Extent, extents
from .tile import Tiles


def _visits(q: Tensor, params: AttentionParams) -> Iterator[tuple[Extent, slice, Tensor | None]]:
    """Tiles of queries, a run of their keys, and its mask if it needs one."""
    tile, scores_per_head = (128, 2**18) if q.device.type == "cpu" else (1024, 2**22)
    width = scores_per_head // min(tile, q.shape[2])
    for extent in extents(params.span, tile):
        for first in range(extent.first, extent.stop, width):
            stop, visible = min(first + width, extent.stop), None
            if params.skip is not None or first < extent.all_first or stop > extent.all_stop:
                keys = torch.arange(first, stop, device=q.device, dtype=torch.int32)
                visible = params.span.part(extent.rows, extent.queries).covers(keys)
                if params.skip is not None:
                    ids, size = params.skip
                    visible = visible & _unlisted(ids[extent.rows, :, extent.queries], size, first, stop)
            yield extent, slice(first, stop), visible


def _unlisted(ids: Tensor, size: int, first: int, stop: int) -> Tensor:
    base = first // size
    n_blocks = (stop - 1) // size + 1 - base
    flags = ids.new_ones(*ids.shape[:3], n_blocks + 2, dtype=torch.bool)  # the two ends take ids out of range
    flags.scatter_(3, (ids - base).clamp_(-1, n_blocks).long() + 1, False)
    return flags[..., 1:-1].repeat_interleave(size, 3)[..., first - base * size : stop - base * size]


def attend_band(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, result: Partial) -> None:
    tiles = Tiles(params, q.device)
    q, out, lse = (x.unflatten(1, (k.shape[1], -1)) for x in (q, *result))
    for extent, keys, visible in _visits(q[:, 0], params):
        here = extent.rows, slice(None), slice(None), extent.queries
        part = tiles.forward(q[here], k[extent.rows, :, keys], v[extent.rows, :, keys], visible)
        if keys.start == extent.first:
            total = part
        else:
            merged = torch.logaddexp(total.lse, part.lse).clamp_(min=EMPTY)
            share = (part.lse - merged).exp_()[..., None]
            total = Partial(torch.lerp(total.out.to(share.dtype), part.out.to(share.dtype), share), merged)
        if keys.stop == extent.stop:
            out[here], lse[here] = total


def attend_band_backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, per_query: list[Tensor], grads: list[Tensor]
) -> None:
    tiles = Tiles(params, q.device)
    d_q, d_k, d_v = grads
    q, d_q, *per_query = (x.unflatten(1, (k.shape[1], -1)) for x in (q, d_q, *per_query))
    for extent, keys, visible in _visits(q[:, 0], params):
        here, there = (extent.rows, slice(None), slice(None), extent.queries), (extent.rows, slice(None), keys)
        shares = tiles.backward(q[here], k[there], v[there], visible, *(x[here] for x in per_query))
        for grad, share in zip((d_q[here], d_k[there], d_v[there]), shares, strict=True):
            grad += share
