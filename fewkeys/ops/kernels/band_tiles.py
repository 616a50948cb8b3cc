"""How the band kernels lay out and mask their tiles."""

import triton
import triton.language as tl
from torch import Tensor

from ..types import Reading
from .launch import bounds, group_part, head_sizes, in_runs, padded, strided, tile_for

SIZES = ["span_step", "n_listed", "length", "n_keys", "n_places", "splits"]  # not worth a compilation each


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
def marks_between(
    start: tl.tensor, open_from: tl.tensor, open_to: tl.tensor, stop: tl.tensor, STEP: tl.constexpr
) -> tl.tuple:
    """Cuts a walk into three phases, of which the middle one has the whole steps that need no mask."""
    stop = tl.maximum(stop, start)
    open_from = tl.minimum(start + tl.cdiv(tl.maximum(open_from - start, 0), STEP) * STEP, stop)
    return start, open_from, open_from + tl.maximum(tl.minimum(open_to, stop) - open_from, 0) // STEP * STEP, stop


@triton.jit
def load_lists(
    ids_at: tl.tensor, row: tl.tensor, head: tl.tensor, query: tl.tensor, valid: tl.tensor,
    length: tl.tensor, n_listed: tl.tensor, H: tl.constexpr, LISTS: tl.constexpr, LISTED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    entries = tl.arange(0, LISTED)[None, :]
    lists = ids_at + ((row.to(tl.int64) * LISTS + head // (H // LISTS)) * length + query) * n_listed
    return tl.load(lists[:, None] + entries, valid[:, None] & (entries < n_listed), other=-1)


@triton.jit
def hide_by_list(
    dots: tl.tensor, ids: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, KEEP: tl.constexpr
) -> tl.tensor:
    """Masks (rows, keys) by way of one bit for each block that the tile touches."""
    base = first // SIZE
    near = (ids - base).to(tl.uint32)
    bits = tl.sum(tl.where(near < 32, 1 << near, 0), 1)
    own_bit = 1 << ((first + tl.arange(0, dots.shape[1])) // SIZE - base).to(tl.uint32)
    return tl.where(((bits[:, None] & own_bit[None, :]) != 0) == KEEP, dots, -float("inf"))


def band_arguments(
    kernel: str, q: Tensor, k: Tensor, v: Tensor, reading: Reading
) -> tuple[list[object], dict[str, int]]:
    tile, blocks = tile_for(kernel, q), reading.skip if reading.only is None else reading.only
    ids, size, lists, n_listed = None, 1, 1, 0
    if blocks is not None:
        ids, size, lists, n_listed = blocks.ids.contiguous(), blocks.size, blocks.ids.shape[1], blocks.ids.shape[3]
        keys = min(tile.keys, padded(31 * size + 2) // 2)  # a tile starts anywhere, and may touch 32 blocks
        rows = min(tile.rows, 64, max(2**13 // padded(n_listed), 16))  # the rows hold their lists in registers
        tile = tile._replace(keys=keys, warps=tile.warps if keys == tile.keys else 4, rows=rows)
    group = group_part(q.shape[1] // k.shape[1], max(tile.rows, 32))
    tile = tile._replace(rows=max(min(tile.rows, padded(q.shape[2] * group)), padded(group)))
    options = tile.options() | head_sizes(q) | {"H": q.shape[1], "HKV": k.shape[1], "G": group}
    options |= {"LISTS": lists, "LISTED": padded(max(n_listed, 1)), "SIZE": size, "KEEP": reading.only is not None}
    keys_and_values = strided(k, v) if kernel in ("step", "band dkv") else in_runs(tile.keys, k, v)
    inputs = [*strided(q), *keys_and_values, *bounds(reading.span), ids, n_listed]
    return [*inputs, reading.scale, q.shape[2], k.shape[2]], options
