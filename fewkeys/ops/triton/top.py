"""The best entries of rows of scores, found by bisection on the cut."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..types import MIN_PROBABILITY, Span
from .launch import bounds, padded
from .tile_math import FAR

MAX_WIDTH = 2**14  # scores that one program holds in registers
_PER_WARP = 1024
_MIN_PROBABILITY = tl.constexpr(MIN_PROBABILITY)


@triton.jit
def as_ranks(scores: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0.0 ties with 0.0
    return bits ^ ((bits >> 31) & FAR)


@triton.jit
def cut_for(ranks: tl.tensor, valid: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A rank that `count` of the valid ones reach, or all of them, and that at most `count` pass. Others rank lower."""
    cut = tl.min(tl.where(valid, ranks, FAR))
    above = tl.where(tl.sum(valid.to(tl.int32)) > count, tl.max(ranks), cut)
    while cut < above:
        middle = (cut >> 1) + (above >> 1) + ((cut | above) & 1)
        reaching = tl.sum((ranks >= middle).to(tl.int32))
        cut = tl.where(reaching >= count, middle, cut)
        above = tl.where(reaching > count, above, tl.where(reaching == count, middle, middle - 1))
    return cut


@triton.jit(do_not_specialize=["span_step", "length", "lists", "row_step"])
def _top_kernel(
    scores_at: tl.tensor, row_step: tl.tensor, runs_at: tl.tensor, lo_at: tl.tensor, hi_at: tl.tensor,
    span_step: tl.tensor, picks_at: tl.tensor, underflowed_at: tl.tensor, length: tl.tensor, lists: tl.tensor,
    COUNT: tl.constexpr, WIDE_COUNT: tl.constexpr, RUN: tl.constexpr, UNIT: tl.constexpr, WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    bound = row // length // lists * span_step + row % length
    lo, hi = tl.load(lo_at + bound), tl.load(hi_at + bound)
    base = lo // STEP * STEP
    lo, hi = (lo - base) // UNIT, tl.where(hi > lo, tl.cdiv(hi - base, UNIT), 0)
    ids = tl.arange(0, WIDTH)
    if runs_at is not None:
        ids = tl.load(runs_at + row * COUNT + ids // RUN, ids < COUNT * RUN, other=-1) * RUN + ids % RUN
    valid = (ids >= lo) & (ids < hi)
    scores = tl.load(scores_at + row * row_step + ids, valid, other=0.0)
    ranks = tl.where(valid, as_ranks(scores), -FAR - 1)
    n_valid, cut = tl.sum(valid.to(tl.int32)), cut_for(ranks, valid, COUNT)
    better, level = ranks > cut, valid & (ranks == cut)
    room = COUNT - tl.sum(better.to(tl.int32))  # for scores at the cut, which enter earliest first
    counts = tl.cumsum(better.to(tl.int32) + (level.to(tl.int32) << 16), 0)
    places = (counts & 0xFFFF) + tl.minimum(counts >> 16, room) - 1
    if UNIT == 1:
        ids += base
    tl.store(picks_at + row * COUNT + places, ids, better | (level & (counts >> 16 <= room)))
    if underflowed_at is not None:
        n_trusted = tl.sum((scores >= _MIN_PROBABILITY).to(tl.int32))
        tl.store(underflowed_at + row, ((hi - lo > COUNT) & (n_trusted < COUNT)).to(tl.int32))
    rest = tl.arange(0, WIDE_COUNT)
    tl.store(picks_at + row * COUNT + rest, -1, (rest >= n_valid) & (rest < COUNT))


def top(
    scores: Tensor,
    span: Span,
    step: int,
    picks: Tensor,
    unit: int = 1,
    runs: Tensor | None = None,
    run: int = 1,
    underflowed: Tensor | None = None,
) -> None:
    """Fills `picks` (B, lists, T, count) with the best of each span, in rising order and then -1.

    A row of scores begins at the multiple of `step` before its span. With a `unit`, each score stands for a run of that
    many candidates, and picks count from the row's beginning. Given such picks as `runs`, only they are searched.
    `underflowed` (B, lists, T) is set where there was a choice and a pick scores below MIN_PROBABILITY.
    """
    count = picks.shape[3]
    width = max(padded(scores.shape[3] if runs is None else count * run), 128)
    _top_kernel[(picks.shape[:3].numel(),)](
        *(scores, scores.shape[3], runs, *bounds(span), picks, underflowed, picks.shape[2], picks.shape[1]),
        **{"COUNT": count, "WIDE_COUNT": padded(count), "RUN": run, "UNIT": unit, "WIDTH": width, "STEP": step},
        num_warps=min(max(width // (_PER_WARP if picks.shape[2] > 1 else 256), 1), 16),
    )


def top_in_rounds(scores: Tensor, span: Span, step: int, picks: Tensor) -> None:
    """`top` for rows of any width, with picks in no set order: the best of each part, then the best of those.

    Each round narrows the rows, given at most MAX_WIDTH / 2 picks. No shape depends on the scores.
    """
    if scores.shape[3] <= MAX_WIDTH:
        return top(scores, span, step, picks)
    if missing := -scores.shape[3] % MAX_WIDTH:
        scores = F.pad(scores, (0, missing))
    firsts = torch.arange(0, scores.shape[3], MAX_WIDTH, dtype=torch.int32, device=scores.device)
    base = (span.lo // step * step)[..., None]
    parts = Span(*((bound[..., None] - base - firsts).clamp(0, MAX_WIDTH).flatten(1) for bound in (span.lo, span.hi)))
    found = picks.new_empty(*picks.shape[:3], len(firsts), picks.shape[3])
    top(scores.view(*scores.shape[:2], -1, MAX_WIDTH), parts, MAX_WIDTH, found.flatten(2, 3))
    unused, ids = (found < 0).flatten(3), found.clamp_(min=0).add_(firsts[:, None]).flatten(3)
    finalists = scores.gather(3, ids.long()).masked_fill_(unused, -torch.inf)  # in rising order, which settles ties
    everyone = Span(torch.zeros_like(span.lo), torch.full_like(span.lo, finalists.shape[3]))
    top_in_rounds(finalists, everyone, 1, picks)
    picks.copy_(ids.add_(base[:, None]).masked_fill_(unused, -1).gather(3, picks.long()))
