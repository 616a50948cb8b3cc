"""Attention over listed blocks, gathering each block's queries.

A group's few heads make a poor matrix product, but the many queries that chose one block make a good one (Flash Sparse
Attention, arXiv 2508.18224).
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..types import EMPTY, AttentionParams, Partial, accumulation_dtype
from .tile import Tiles

_TILE = 32  # queries per tile


class _Visit(NamedTuple):
    """A run of one row's queries for one list and key head. Tiles hold queries that chose the same block."""

    here: tuple[int, slice, slice]  # row, query heads, queries
    there: tuple[int, int]  # row, key head
    blocks: Tensor  # (tiles,)
    members: Tensor  # (tiles, G, _TILE): rows of the run's flattened (G, t) queries
    lo: Tensor  # (tiles, 1, _TILE, 1): each member's span, counted from the block's start
    hi: Tensor
    seats: Tensor  # (G, t, n): where each list entry sits in `members`; an unused one sits past the end
    step: int  # tiles that are worked at once

    def slabs(self, size: int) -> Iterator[tuple[slice, Tensor]]:
        within = torch.arange(size, device=self.lo.device, dtype=self.lo.dtype)
        for first in range(0, len(self.blocks), self.step):
            slab = slice(first, first + self.step)
            yield slab, (within >= self.lo[slab]) & (within < self.hi[slab])

    def gather(self, table: Tensor, slab: slice) -> Tensor:
        """(G * t, ...) -> (tiles, 1, G, _TILE, ...)"""
        members = self.members[slab]
        return table.index_select(0, members.flatten()).unflatten(0, members.shape).unsqueeze(1)


def _visits(q: Tensor, k: Tensor, params: AttentionParams) -> Iterator[_Visit]:
    assert params.only is not None
    all_ids, size = params.only
    batch, heads, length, head_size = q.shape
    units = max(k.shape[1], all_ids.shape[1])
    group, n_listed = heads // units, all_ids.shape[3]
    partial_budget, slab_budget = (2**22, 2**19) if q.device.type == "cpu" else (2**28, 2**26)
    # Long enough that an average block fills a tile, however long the context.
    run = max(partial_budget // (group * n_listed * head_size), _TILE * k.shape[2] // (size * n_listed), 1)
    group_ids = torch.arange(group, device=q.device)[:, None]
    for row, unit, first in itertools.product(range(batch), range(units), range(0, length, run)):
        queries = slice(first, first + run)
        ids = all_ids[row, unit * all_ids.shape[1] // units, queries]
        span = params.span.part(slice(row, row + 1), queries)
        lo, hi = span.lo[0], span.hi[0]
        used = (ids >= 0) & (ids * size < hi[:, None]) & ((ids + 1) * size > lo[:, None])
        entries = used.flatten().nonzero()[:, 0]
        if not len(entries):
            continue
        chosen, order = ids.flatten()[entries].sort(stable=True)
        entries, counts = entries[order], chosen.bincount()
        n_tiles = (counts + _TILE - 1) // _TILE
        blocks = torch.repeat_interleave(n_tiles)
        spare = n_tiles * _TILE - counts
        places = torch.arange(len(entries), device=q.device) + (spare.cumsum(0) - spare)[chosen]
        member = entries.new_full((len(blocks) * _TILE,), -1).index_copy_(0, places, entries // n_listed)
        member = member.view(-1, 1, _TILE)
        base = blocks[:, None, None] * size
        seats = entries.new_full((ids.numel(),), len(blocks) * _TILE).index_copy_(0, entries, places)
        yield _Visit(
            (row, slice(unit * group, (unit + 1) * group), queries),
            (row, unit * k.shape[1] // units),
            blocks,
            member.clamp(min=0) + group_ids * len(ids),
            (lo[member] - base).int()[..., None],
            (hi[member] - base).where(member >= 0, 0).int()[..., None],
            ((seats // _TILE * group + group_ids) * _TILE + seats % _TILE).view(group, -1, n_listed),
            max(1, slab_budget // (group * _TILE * max(size, head_size))),
        )


def _in_blocks(x: Tensor, size: int) -> Tensor:
    """(N, D) -> (blocks, 1, size, D)"""
    return F.pad(x.to(accumulation_dtype(x.dtype)), (0, 0, 0, -len(x) % size)).view(-1, 1, size, x.shape[1])


def attend_by_block(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, result: Partial) -> None:
    assert params.only is not None
    tiles, size = Tiles(params, q.device), params.only.size
    scratch = result.lse.new_empty(0)  # reused, since fresh pages cost more than the work done on them
    for visit in _visits(q, k, params):
        table = q[visit.here].to(result.lse.dtype).flatten(0, 1)
        keys, values = _in_blocks(k[visit.there], size), _in_blocks(v[visit.there], size)
        lse = table.new_full((len(visit.blocks) + 1, 1, *visit.members.shape[1:]), EMPTY)
        needed = lse.numel() * q.shape[3]
        if len(scratch) < needed:
            scratch = scratch.new_empty(needed * 3 // 2)
        out = scratch[:needed].view(*lse.shape, -1)
        out[-1] = 0
        for slab, visible in visit.slabs(size):
            tile_k, tile_v = (x.index_select(0, visit.blocks[slab]) for x in (keys, values))
            out[:-1][slab], lse[:-1][slab] = tiles.forward(visit.gather(table, slab), tile_k, tile_v, visible)
        listed = lse.flatten()[visit.seats]
        shares = listed.softmax(-1)
        merged = F.embedding_bag(
            visit.seats.flatten(0, 1), out.flatten(0, 3), per_sample_weights=shares.flatten(0, 1), mode="sum"
        )
        result.out[visit.here] = merged.unflatten(0, listed.shape[:2])
        result.lse[visit.here] = listed.amax(-1) - shares.amax(-1).log_()


def attend_by_block_backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, per_query: list[Tensor], grads: list[Tensor]
) -> None:
    assert params.only is not None
    tiles, size = Tiles(params, q.device), params.only.size
    for visit in _visits(q, k, params):
        tables = [x[visit.here].to(grads[0].dtype).flatten(0, 1) for x in (q, *per_query)]
        keys, values = _in_blocks(k[visit.there], size), _in_blocks(v[visit.there], size)
        d_q, d_keys, d_values = (x.new_zeros(x.shape) for x in (tables[0], keys, values))
        for slab, visible in visit.slabs(size):
            blocks = visit.blocks[slab]
            tile_q, *tile_rest = (visit.gather(table, slab) for table in tables)
            shares = tiles.backward(tile_q, keys[blocks], values[blocks], visible, *tile_rest)
            d_q.index_add_(0, visit.members[slab].flatten(), shares[0].flatten(0, 3))
            d_keys.index_add_(0, blocks, shares[1])
            d_values.index_add_(0, blocks, shares[2])
        grads[0][visit.here] = d_q.unflatten(0, visit.seats.shape[:2])
        grads[1][visit.there] += d_keys.flatten(0, 2)[: k.shape[2]]
        grads[2][visit.there] += d_values.flatten(0, 2)[: k.shape[2]]
