"""How the band kernels lay out and mask their tiles."""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from ..types import AttentionParams, Blocks
from .bitmask import build_bitmask, keys_per_bit, words_per_list
from .launch import bounds, group_part, head_sizes, padded, query_chunks, strided, tile_for, tile_sources

SIZES = ["span_step", "n_words", "length", "n_keys", "n_vectors", "splits"]  # not worth a compilation each


@triton.jit
def tile_rows(G: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Each row's query and head, counted from the tile's first, and whether the row is used."""
    rows = tl.arange(0, ROWS)
    return rows // G, rows % G, tl.full([ROWS], True, tl.int1) if ROWS % G == 0 else rows < ROWS // G * G


@triton.jit
def load_span(
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor, row: tl.tensor, query: tl.tensor, valid: tl.tensor
) -> tl.tuple:
    first = row.to(tl.int64) * span_step
    return tl.load(lo_at + first + query, valid, other=0), tl.load(hi_at + first + query, valid, other=0)


@triton.jit
def split_by_masking(
    start: tl.tensor, unmasked_from: tl.tensor, unmasked_to: tl.tensor, stop: tl.tensor, STEP: tl.constexpr
) -> tl.tuple:
    """Splits a range into a masked start, an unmasked middle of whole steps, and a masked end. Returns the edges."""
    stop = tl.maximum(stop, start)
    unmasked_from = tl.minimum(start + tl.cdiv(tl.maximum(unmasked_from - start, 0), STEP) * STEP, stop)
    return (
        start,
        unmasked_from,
        unmasked_from + tl.maximum(tl.minimum(unmasked_to, stop) - unmasked_from, 0) // STEP * STEP,
        stop,
    )


def listed_blocks(params: AttentionParams) -> Blocks | None:
    return params.skip if params.only is None else params.only


def chunks_with_bitmasks(
    params: AttentionParams, n_keys: int
) -> Iterator[tuple[slice, slice, AttentionParams, Tensor]]:
    """Slices of rows and queries whose block bitmasks fit the scratch memory, with their parameters and bitmasks."""
    blocks = listed_blocks(params)
    assert blocks is not None
    batch, lists, length, _ = blocks.ids.shape
    for rows, queries in query_chunks(batch, length, 2 * lists * words_per_list(blocks, params.span, n_keys) * 4):
        span = params.span.part(rows, queries)
        bitmask = build_bitmask(blocks._replace(ids=blocks.ids[rows, :, queries]), span, n_keys)
        yield rows, queries, params._replace(span=span), bitmask


def band_arguments(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, bitmask: Tensor | None
) -> tuple[list[object], dict[str, int]]:
    tile, blocks = tile_for(kernel, q), listed_blocks(params)
    lists = {"LISTS": 1, "BIT_KEYS": 1, "KEEP": params.only is not None}
    if blocks is not None:
        lists |= {"LISTS": blocks.ids.shape[1], "BIT_KEYS": keys_per_bit(blocks)}
    most_heads = tile.rows if kernel == "band dkv" else max(tile.rows, 32)  # that one has no shared memory to spare
    group = group_part(q.shape[1] // k.shape[1], most_heads)
    tile = tile._replace(rows=max(min(tile.rows, padded(q.shape[2] * group)), padded(group)))
    options = tile.options() | head_sizes(q) | {"H": q.shape[1], "HKV": k.shape[1], "G": group} | lists
    keys_and_values = strided(k, v) if kernel in ("step", "band dkv") else tile_sources(tile.keys, k, v)
    inputs = [*strided(q), *keys_and_values, *bounds(params.span), bitmask, 0 if bitmask is None else bitmask.shape[3]]
    return [*inputs, params.scale, q.shape[2], k.shape[2]], options
