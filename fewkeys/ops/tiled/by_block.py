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

from ..quantization import dequantize
from ..types import EMPTY, AttentionParams, Partial, accumulation_dtype
from .tile import Tiles

_TILE = 32  # queries per tile


class _SortedQueries(NamedTuple):
    """A chunk of t queries of one row, list and KV head, sorted into tiles of queries that chose the same block."""

    query_index: tuple[int, slice, slice]  # row, query heads, queries
    key_index: tuple[int, int]  # row, key head
    blocks: Tensor  # (tiles,)
    query_rows: Tensor  # (tiles, G, _TILE): rows of the chunk's flattened (G, t) queries
    lo: Tensor  # (tiles, 1, _TILE, 1): each query's span, counted from the block's start
    hi: Tensor
    entry_rows: Tensor  # (G, t, n): where each list entry sits in `query_rows`; an unused one sits past the end
    step: int  # tiles per matrix product

    def tile_ranges(self, size: int) -> Iterator[tuple[slice, Tensor]]:
        within = torch.arange(size, device=self.lo.device, dtype=self.lo.dtype)
        for first in range(0, len(self.blocks), self.step):
            tile_range = slice(first, first + self.step)
            yield tile_range, (within >= self.lo[tile_range]) & (within < self.hi[tile_range])

    def gather(self, table: Tensor, tile_range: slice) -> Tensor:
        """(G * t, ...) -> (tiles, 1, G, _TILE, ...)"""
        query_rows = self.query_rows[tile_range]
        return table.index_select(0, query_rows.flatten()).unflatten(0, query_rows.shape).unsqueeze(1)


def _sorted_chunks(q: Tensor, k: Tensor, params: AttentionParams) -> Iterator[_SortedQueries]:
    """Sorts list entries by block, a chunk of queries at a time. A head set is the G heads with one KV head and one
    list.
    """
    assert params.only is not None
    all_ids, size = params.only
    batch, heads, length, head_size = q.shape
    head_sets = max(k.shape[1], all_ids.shape[1])
    group, n_listed = heads // head_sets, all_ids.shape[3]
    partial_budget, tile_budget = (2**22, 2**19) if q.device.type == "cpu" else (2**28, 2**26)
    # Long enough that an average block fills a tile, however long the context.
    chunk_length = max(partial_budget // (group * n_listed * head_size), _TILE * k.shape[2] // (size * n_listed), 1)
    group_ids = torch.arange(group, device=q.device)[:, None]
    for row, head_set, first in itertools.product(range(batch), range(head_sets), range(0, length, chunk_length)):
        queries = slice(first, first + chunk_length)
        ids = all_ids[row, head_set * all_ids.shape[1] // head_sets, queries]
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
        targets = torch.arange(len(entries), device=q.device) + (spare.cumsum(0) - spare)[chosen]
        query_ids = entries.new_full((len(blocks) * _TILE,), -1).index_copy_(0, targets, entries // n_listed)
        query_ids = query_ids.view(-1, 1, _TILE)
        base = blocks[:, None, None] * size
        entry_rows = entries.new_full((ids.numel(),), len(blocks) * _TILE).index_copy_(0, entries, targets)
        yield _SortedQueries(
            (row, slice(head_set * group, (head_set + 1) * group), queries),
            (row, head_set * k.shape[1] // head_sets),
            blocks,
            query_ids.clamp(min=0) + group_ids * len(ids),
            (lo[query_ids] - base).int()[..., None],
            (hi[query_ids] - base).where(query_ids >= 0, 0).int()[..., None],
            ((entry_rows // _TILE * group + group_ids) * _TILE + entry_rows % _TILE).view(group, -1, n_listed),
            max(1, tile_budget // (group * _TILE * max(size, head_size))),
        )


def _in_blocks(x: Tensor, size: int) -> Tensor:
    """(N, D) -> (blocks, 1, size, D)"""
    return F.pad(x.to(accumulation_dtype(x.dtype)), (0, 0, 0, -len(x) % size)).view(-1, 1, size, x.shape[1])


def attend_by_block(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, result: Partial) -> None:
    assert params.only is not None
    tiles, size = Tiles(params, q.device), params.only.size
    scratch = result.lse.new_empty(0)  # reused, since fresh pages cost more than the work done on them
    for chunk in _sorted_chunks(q, k, params):
        table = q[chunk.query_index].to(result.lse.dtype).flatten(0, 1)
        keys, values = (_in_blocks(dequantize(x[chunk.key_index], q.dtype), size) for x in (k, v))
        lse = table.new_full((len(chunk.blocks) + 1, 1, *chunk.query_rows.shape[1:]), EMPTY)
        needed = lse.numel() * q.shape[3]
        if len(scratch) < needed:
            scratch = scratch.new_empty(needed * 3 // 2)
        out = scratch[:needed].view(*lse.shape, -1)
        out[-1] = 0
        for tile_range, visible in chunk.tile_ranges(size):
            tile_k, tile_v = (x.index_select(0, chunk.blocks[tile_range]) for x in (keys, values))
            out[:-1][tile_range], lse[:-1][tile_range] = tiles.forward(
                chunk.gather(table, tile_range), tile_k, tile_v, visible
            )
        listed = lse.flatten()[chunk.entry_rows]
        weights = listed.softmax(-1)
        merged = F.embedding_bag(
            chunk.entry_rows.flatten(0, 1), out.flatten(0, 3), per_sample_weights=weights.flatten(0, 1), mode="sum"
        )
        result.out[chunk.query_index] = merged.unflatten(0, listed.shape[:2])
        result.lse[chunk.query_index] = listed.amax(-1) - weights.amax(-1).log_()


def attend_by_block_backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, per_query: list[Tensor], grads: list[Tensor]
) -> None:
    assert params.only is not None
    tiles, size = Tiles(params, q.device), params.only.size
    for chunk in _sorted_chunks(q, k, params):
        tables = [x[chunk.query_index].to(grads[0].dtype).flatten(0, 1) for x in (q, *per_query)]
        keys, values = _in_blocks(k[chunk.key_index], size), _in_blocks(v[chunk.key_index], size)
        d_q, d_keys, d_values = (x.new_zeros(x.shape) for x in (tables[0], keys, values))
        for tile_range, visible in chunk.tile_ranges(size):
            blocks = chunk.blocks[tile_range]
            tile_q, *tile_rest = (chunk.gather(table, tile_range) for table in tables)
            tile_grads = tiles.backward(tile_q, keys[blocks], values[blocks], visible, *tile_rest)
            d_q.index_add_(0, chunk.query_rows[tile_range].flatten(), tile_grads[0].flatten(0, 3))
            d_keys.index_add_(0, blocks, tile_grads[1])
            d_values.index_add_(0, blocks, tile_grads[2])
        grads[0][chunk.query_index] = d_q.unflatten(0, chunk.entry_rows.shape[:2])
        grads[1][chunk.key_index] += d_keys.flatten(0, 2)[: k.shape[2]]
        grads[2][chunk.key_index] += d_values.flatten(0, 2)[: k.shape[2]]
