"""Each head's best keys of a long span, without storing their scores.

The keys are dealt out to lanes in turn, and a first pass keeps each lane's best score. The k-th best of those is a
threshold that at least k keys reach, and seldom many more. A second pass leaves one bit per key for whether it does,
and only those keys are scored again and ranked.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import Span
from .band_tiles import load_span, phases_between, tile_rows
from .launch import bounds, cdiv, group_part, head_sizes, in_runs, padded, strided, tile_for
from .tile_math import FAR, hide_outside, load_run, load_vectors, product, share_of, vectors_at
from .top import as_ranks, cut_for

_LANES_PER_PICK = 4


@triton.jit(do_not_specialize=["span_step", "n_words", "length", "n_keys"])
def _sift_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor,
    lanes_at: tl.tensor, cuts_at: tl.tensor, bits_at: tl.tensor, n_words: tl.tensor,
    length: tl.tensor, n_keys: tl.tensor,
    H: tl.constexpr, HKV: tl.constexpr, G: tl.constexpr, LANES: tl.constexpr,
    D: tl.constexpr, WIDE_D: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The lanes' best scores or, given the cuts, the bits.

    A tile's keys are dealt to its words in pairs, which is how the threads of a matrix product hold them.
    """
    SPLITS: tl.constexpr = LANES // KEYS
    WORDS: tl.constexpr = KEYS // 32
    STEP: tl.constexpr = LANES if cuts_at is None else KEYS
    n_tiles = tl.cdiv(length, ROWS // G)
    split, program = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    unit, tile = program // n_tiles, n_tiles - 1 - program % n_tiles
    row, first_head = unit // (H // G), unit % (H // G) * G
    query, member, valid = tile_rows(G, ROWS)
    query, head = tile * (ROWS // G) + query, first_head + member
    valid &= query < length
    places, within = (row.to(tl.int64) * H + head) * length + query, tl.arange(0, KEYS)
    lo, hi = load_span(lo_at, hi_at, span_step, row, query, valid)
    q = load_vectors(vectors_at(q_at, q_strides, row, head, query), valid, D, WIDE_D)
    sees = hi > lo
    start, stop = tl.min(tl.where(sees, lo, FAR // 2)) // KEYS * KEYS, tl.max(tl.where(sees, hi, 0))
    if cuts_at is None:
        start += split * KEYS
        best = tl.full([ROWS, KEYS], -float("inf"), tl.float32)
    else:
        start, stop = share_of(start, stop, split, SPLITS, KEYS)
        cuts = tl.load(cuts_at + places, valid)
        bits_at += (places * n_words - lo // KEYS * WORDS)[:, None] + tl.arange(0, WORDS)[None, :]
        own_bit = 1 << (within // (2 * WORDS) * 2 + within % 2)
    phases = phases_between(start, tl.max(tl.where(sees, lo, 0)), tl.min(tl.where(sees, hi, FAR)), stop, STEP)
    for phase in tl.static_range(3):
        for first in range(phases[phase], phases[phase + 1], STEP):
            stored = tl.full([KEYS], True, tl.int1) if phase == 1 else first + within < stop
            k = load_run(k_at, k_strides, row, first_head // (H // HKV), first, stored, D, WIDE_D)
            dots = product(q, tl.trans(k))
            if phase != 1:
                dots = hide_outside(dots, first + within[None, :], lo[:, None], hi[:, None])
            if cuts_at is None:
                best = tl.maximum(best, dots)
            else:
                bits = tl.reshape(tl.where(dots >= cuts[:, None], own_bit[None, :], 0), [ROWS, 16, WORDS, 2])
                wanted = sees if phase == 1 else sees & (first + KEYS > lo) & (first < hi)
                tl.store(bits_at + first // 32, tl.sum(tl.sum(bits, 3), 1), wanted[:, None])
    if cuts_at is None:
        tl.store(lanes_at + places[:, None] * LANES + split * KEYS + within[None, :], best, valid[:, None])


@triton.jit
def _cut_kernel(lanes_at: tl.tensor, cuts_at: tl.tensor, COUNT: tl.constexpr, LANES: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64)
    best = tl.maximum(tl.load(lanes_at + place * LANES + tl.arange(0, LANES)), -3e38)  # hidden keys stay below the cut
    ranks = as_ranks(best)
    cut = cut_for(ranks, best > -3e38, COUNT)
    few = tl.sum((best > -3e38).to(tl.int32)) < COUNT
    tl.store(cuts_at + place, tl.where(few, -3e38, tl.min(tl.where(ranks >= cut, best, float("inf")))))


@triton.jit(do_not_specialize=["span_step", "n_words", "length"])
def _survivors_kernel(
    q_at: tl.tensor, q_strides: tl.tuple, k_at: tl.tensor, k_strides: tl.tuple,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor,
    bits_at: tl.tensor, n_words: tl.tensor, ids_at: tl.tensor, picks_at: tl.tensor, crowded_at: tl.tensor,
    length: tl.tensor,
    H: tl.constexpr, HKV: tl.constexpr, COUNT: tl.constexpr, ROOM: tl.constexpr, KEYS: tl.constexpr,
    AT_ONCE: tl.constexpr, READ: tl.constexpr, D: tl.constexpr, WIDE_D: tl.constexpr,
) -> None:  # fmt: skip
    """Lists the keys whose bit is set, scores them, and picks the best. The scores are kept behind the list."""
    WORDS: tl.constexpr = KEYS // 32
    GROUP: tl.constexpr = H // HKV
    program = tl.program_id(0)  # a group's heads run side by side, so that their keys stay in the cache
    query, unit = program // GROUP % length, program // GROUP // length
    row, kv_head = unit // HKV, unit % HKV
    head = kv_head * GROUP + program % GROUP
    place = (row.to(tl.int64) * H + head) * length + query
    lo, hi = tl.load(lo_at + row * span_step + query), tl.load(hi_at + row * span_step + query)
    bits_at, ids_at, picks_at = bits_at + place * n_words, ids_at + place * (2 * ROOM), picks_at + place * COUNT
    n_found, own_words = 0, tl.where(hi > lo, tl.cdiv(hi, KEYS) - lo // KEYS, 0) * WORDS
    for first in range(0, own_words, READ):
        words = first + tl.arange(0, READ)
        bits = tl.load(bits_at + words, words < own_words, other=0)
        first_keys = (lo // KEYS + words // WORDS) * KEYS + words % WORDS * 2
        n_more = tl.sum((bits != 0).to(tl.int32))
        while n_more > 0:
            lowest = bits & -bits
            bit = ((lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127
            slots = n_found + tl.cumsum((bits != 0).to(tl.int32), 0) - 1
            tl.store(ids_at + slots, first_keys + (bit >> 1) * (2 * WORDS) + (bit & 1), (bits != 0) & (slots < ROOM))
            n_found, bits = n_found + n_more, bits ^ lowest
            n_more = tl.where(n_found > ROOM, 0, tl.sum((bits != 0).to(tl.int32)))
    if n_found > ROOM:
        tl.store(crowded_at, 1)
        n_found = 0
    tl.debug_barrier()

    columns = tl.arange(0, WIDE_D)
    q = tl.load(vectors_at(q_at, q_strides, row, head, query) + columns, columns < D, other=0.0).to(tl.float32)
    for first in range(0, n_found, AT_ONCE):
        entries = first + tl.arange(0, AT_ONCE)
        keys = tl.load(ids_at + entries, entries < n_found, other=0)
        k = load_vectors(vectors_at(k_at, k_strides, row, kv_head, keys), entries < n_found, D, WIDE_D)
        tl.store(ids_at + ROOM + entries, as_ranks(tl.sum(k.to(tl.float32) * q[None, :], 1)), entries < n_found)
    tl.debug_barrier()

    found = tl.arange(0, ROOM)
    valid = found < n_found
    ids, ranks = tl.load(ids_at + found, valid, other=0), tl.load(ids_at + ROOM + found, valid, other=-FAR - 1)
    cut = cut_for(ranks, valid, COUNT)
    better, level = ranks > cut, valid & (ranks == cut)
    room, earliness = COUNT - tl.sum(better.to(tl.int32)), tl.where(level, -ids, -FAR - 1)
    picked = better | (level & (earliness >= cut_for(earliness, level, room)) & (room > 0))
    tl.store(picks_at + tl.cumsum(picked.to(tl.int32), 0) - 1, ids, picked)
    tl.store(picks_at + found, -1, (found >= n_found) & (found < COUNT))


def _sizes(q: Tensor, width: int, count: int) -> tuple[int, int, int]:
    """Keys per tile, lanes, and the words of a query's bits."""
    keys = max(tile_for("sift", q).keys, 32)
    return keys, max(_LANES_PER_PICK * padded(count), keys), (width // keys + 2) * (keys // 32)


def sift_bytes(q: Tensor, width: int, count: int) -> int:
    """The scratch memory for each query."""
    _, lanes, n_words = _sizes(q, width, count)
    return q.shape[1] * (lanes + n_words) * 4


def sift(q: Tensor, k: Tensor, span: Span, picks: Tensor) -> Tensor:
    """Fills `picks` (B, H, T, count). Returns whether that failed, as ties let too many keys reach a threshold."""
    (batch, heads, length, count), n_places = picks.shape, picks.shape[:3].numel()
    keys, lanes, n_words = _sizes(q, min(span.width, k.shape[2]), count)
    tile = tile_for("sift", q)._replace(keys=keys)
    group = group_part(heads // k.shape[1], tile.rows)
    best, cuts = q.new_empty(n_places, lanes, dtype=torch.float32), q.new_empty(n_places, dtype=torch.float32)
    bits, crowded = picks.new_empty(n_places, n_words), picks.new_zeros(())
    shape = {"H": heads, "HKV": k.shape[1], **head_sizes(q)}

    def walk(*scratch: Tensor | None) -> None:
        _sift_kernel[(batch * heads // group * cdiv(length, tile.rows // group) * lanes // keys,)](
            *(*strided(q), *in_runs(keys, k), *bounds(span), *scratch, n_words, length, k.shape[2]),
            **{"G": group, "LANES": lanes, **shape, **tile.options()},
        )

    walk(best, None, None)
    _cut_kernel[(n_places,)](best, cuts, count, lanes, num_warps=cdiv(lanes, 1024))
    walk(None, cuts, bits)
    _survivors_kernel[(n_places,)](
        *(*strided(q, k), *bounds(span), bits, n_words, best.view(torch.int32), picks, crowded, length),
        **{"COUNT": count, "ROOM": lanes // 2, "KEYS": keys, "AT_ONCE": 32, "READ": 256, **shape},
        num_warps=cdiv(lanes, 1024),
    )
    return crowded
