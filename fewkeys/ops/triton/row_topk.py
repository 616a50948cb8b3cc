"""Top-k of rows of scores, by bisection on the k-th highest."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..types import MIN_PROBABILITY, Span
from .launch import bounds, padded
from .tile_math import INT_MAX

MAX_WIDTH = 2**14  # scores that one program holds in registers
_PER_WARP = 1024
_MIN_PROBABILITY = tl.constexpr(MIN_PROBABILITY)


@triton.jit
def ordered_bits(scores: tl.tensor) -> tl.tensor:
    """Ranks: integers in the order of the floats."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0.0 ties with 0.0
    return bits ^ ((bits >> 31) & INT_MAX)


@triton.jit
def find_threshold(ranks: tl.tensor, valid: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A rank that `count` of the valid entries reach, or all, and at most `count` exceed. Invalid ones rank lowest."""
    threshold = tl.min(tl.where(valid, ranks, INT_MAX))
    above = tl.where(tl.sum(valid.to(tl.int32)) > count, tl.max(ranks), threshold)
    while threshold < above:
        middle = (threshold >> 1) + (above >> 1) + ((threshold | above) & 1)
        reaching = tl.sum((ranks >= middle).to(tl.int32))
        threshold = tl.where(reaching >= count, middle, threshold)
        above = tl.where(reaching > count, above, tl.where(reaching == count, middle, middle - 1))
    return threshold


@triton.jit(do_not_specialize=["span_step", "length", "lists", "row_step"])
def _topk_kernel(
    scores_at: tl.tensor, row_step: tl.tensor, segments_at: tl.tensor, lo_at: tl.tensor, hi_at: tl.tensor,
    span_step: tl.tensor, picks_at: tl.tensor, underflowed_at: tl.tensor, length: tl.tensor, lists: tl.tensor,
    COUNT: tl.constexpr, PADDED_COUNT: tl.constexpr,
    SEGMENT: tl.constexpr, PER_SCORE: tl.constexpr, WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Stores in picks (rows, COUNT) the positions of one row's best scores. `row_topk` explains the arguments."""
    row = tl.program_id(0).to(tl.int64)
    bound = row // length // lists * span_step + row % length
    lo, hi = tl.load(lo_at + bound), tl.load(hi_at + bound)
    base = lo // STEP * STEP
    lo, hi = (lo - base) // PER_SCORE, tl.where(hi > lo, tl.cdiv(hi - base, PER_SCORE), 0)
    ids = tl.arange(0, WIDTH)
    if segments_at is not None:
        ids = (
            tl.load(segments_at + row * COUNT + ids // SEGMENT, ids < COUNT * SEGMENT, other=-1) * SEGMENT
            + ids % SEGMENT
        )
    valid = (ids >= lo) & (ids < hi)
    scores = tl.load(scores_at + row * row_step + ids, valid, other=0.0)
    ranks = tl.where(valid, ordered_bits(scores), -INT_MAX - 1)
    n_valid, threshold = tl.sum(valid.to(tl.int32)), find_threshold(ranks, valid, COUNT)
    better, tied = ranks > threshold, valid & (ranks == threshold)
    n_ties = COUNT - tl.sum(better.to(tl.int32))  # for scores at the threshold, which enter earliest first
    counts = tl.cumsum(better.to(tl.int32) + (tied.to(tl.int32) << 16), 0)
    targets = (counts & 0xFFFF) + tl.minimum(counts >> 16, n_ties) - 1
    if PER_SCORE == 1:
        ids += base
    tl.store(picks_at + row * COUNT + targets, ids, better | (tied & (counts >> 16 <= n_ties)))
    if underflowed_at is not None:
        n_trusted = tl.sum((scores >= _MIN_PROBABILITY).to(tl.int32))
        tl.store(underflowed_at + row, ((hi - lo > COUNT) & (n_trusted < COUNT)).to(tl.int32))
    rest = tl.arange(0, PADDED_COUNT)
    tl.store(picks_at + row * COUNT + rest, -1, (rest >= n_valid) & (rest < COUNT))


def row_topk(
    scores: Tensor,
    span: Span,
    step: int,
    picks: Tensor,
    per_score: int = 1,
    segments: Tensor | None = None,
    segment: int = 1,
    underflowed: Tensor | None = None,
) -> None:
    """Fills `picks` (B, lists, T, count) with the best of each span, in rising order and then -1.

    A row of `scores` (B, lists, T, width) begins at the multiple of `step` before its span. With `per_score`, each
    score stands for a segment of that many candidates, and picks count from the row's beginning. Given such picks as
    `segments`, only they are searched. `underflowed` (B, lists, T) is set where there was a choice and a pick scores
    below MIN_PROBABILITY.
    """
    count = picks.shape[3]
    width = max(padded(scores.shape[3] if segments is None else count * segment), 128)
    _topk_kernel[(picks.shape[:3].numel(),)](
        *(scores, scores.shape[3], segments, *bounds(span), picks, underflowed, picks.shape[2], picks.shape[1]),
        **{
            "COUNT": count,
            "PADDED_COUNT": padded(count),
            "SEGMENT": segment,
            "PER_SCORE": per_score,
            "WIDTH": width,
            "STEP": step,
        },
        num_warps=min(max(width // (_PER_WARP if picks.shape[2] > 1 else 256), 1), 16),
    )


def row_topk_in_rounds(scores: Tensor, span: Span, step: int, picks: Tensor) -> None:
    """`row_topk` for rows of any width, with picks in no set order: the best of each part, then the best of those.

    Each round narrows the rows, given at most MAX_WIDTH / 2 picks. No shape depends on the scores.
    """
    if scores.shape[3] <= MAX_WIDTH:
        return row_topk(scores, span, step, picks)
    if missing := -scores.shape[3] % MAX_WIDTH:
        scores = F.pad(scores, (0, missing))
    firsts = torch.arange(0, scores.shape[3], MAX_WIDTH, dtype=torch.int32, device=scores.device)
    base = (span.lo // step * step)[..., None]
    lo, hi = ((bound[..., None] - base - firsts).clamp(0, MAX_WIDTH).flatten(1) for bound in (span.lo, span.hi))
    parts = Span(lo, hi)
    found = picks.new_empty(*picks.shape[:3], len(firsts), picks.shape[3])
    row_topk(scores.view(*scores.shape[:2], -1, MAX_WIDTH), parts, MAX_WIDTH, found.flatten(2, 3))
    unused, ids = (found < 0).flatten(3), found.clamp_(min=0).add_(firsts[:, None]).flatten(3)
    kept = scores.gather(3, ids.long()).masked_fill_(unused, -torch.inf)  # in rising order, which settles ties
    whole_row = Span(torch.zeros_like(span.lo), torch.full_like(span.lo, kept.shape[3]))
    row_topk_in_rounds(kept, whole_row, 1, picks)
    picks.copy_(ids.add_(base[:, None]).masked_fill_(unused, -1).gather(3, picks.long()))
