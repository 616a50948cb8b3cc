"""Top-k selection: computes the scores for a chunk of the queries, then their best.

A long row is searched in two steps. The scoring kernel keeps the maximum of each segment of candidates, and only the
segments with the best maxima are read again. Where even those are too many for one program, the row is searched in
rounds.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..tiled.selection import select_tiled
from ..types import AttentionParams, ScoringHeads, Span, TopK
from .band import launch_band
from .launch import cdiv, power_of_two, query_chunks, tile_for, token_major
from .row_topk import MAX_WIDTH, row_topk, row_topk_in_rounds
from .scores import score
from .threshold_topk import threshold_topk, threshold_topk_bytes

_THRESHOLD_FROM = 96  # candidates per pick
_THRESHOLD_MOST = 1024  # picks
_ROUND_BYTES = 32  # of scratch for each pick of a first round, the later rounds included


def _is_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _any(flags: Tensor) -> bool:
    """Waits for the device."""
    return bool(flags.any())


@contextmanager
def _dense(target: Any) -> Iterator[Any]:
    """A contiguous tensor to fill in the place of `target`, or None for None."""
    dense = target if target is None or target.is_contiguous() else target.new_empty(target.shape)
    yield dense
    if dense is not target:
        target.copy_(dense)


def _statistics(scorer: ScoringHeads, scale: float) -> tuple[Tensor, Tensor | None]:
    """The token-major log-sum-exp and, in a decode step, the dot products, which spares loading the keys twice."""
    if scorer.lse is not None:
        return token_major(scorer.lse), scorer.dots
    q, k = scorer.q, scorer.k
    lse = q.new_empty(q.transpose(1, 2).shape[:3], dtype=torch.float32)
    dots = lse.new_empty(*lse.shape, k.shape[2]) if q.shape[2] == 1 else None
    launch_band(q, k, k, AttentionParams(scorer.span, scale), None, lse, dots)
    return lse, dots


def _segment_length(width: int, count: int, step: int, length: int) -> int:
    """The segment that leaves the two searches the least to hold. A decode step would rather save a launch."""
    if length == 1 and width <= 4096:
        return 1
    segments = [1 << n for n in range(step.bit_length())]
    return min(
        segments,
        key=lambda segment: power_of_two(width // segment) + (power_of_two(count * segment) + 128) * (segment > 1),
    )


def _select_oversized(scorers: list[ScoringHeads], topk: TopK, scale: float) -> Tensor:
    """What one program's registers cannot hold is selected with PyTorch's operators."""
    if _is_captured(scorers[-1].q):
        raise ValueError(
            f"Selecting {topk.count} of {scorers[-1].k.shape[2] // topk.pool} candidates is too large for a CUDA "
            "graph. Use a smaller budget or larger summaries, or pass disable_compile=True to generate."
        )
    return select_tiled(scorers, topk, scale)


def _threshold_is_cheaper(length: int, width: int, count: int) -> bool:
    return length >= 64 and count <= _THRESHOLD_MOST and width >= _THRESHOLD_FROM * max(count, 32)


def select_triton(scorers: list[ScoringHeads], topk: TopK, scale: float) -> Tensor:
    q, k = scorers[-1].q, scorers[-1].k
    (batch, heads, length, _), count, width = q.shape, topk.count, min(topk.candidates.width, k.shape[2])
    if topk.lists is not None or not _threshold_is_cheaper(length, width, count) or _is_captured(q):
        return _select_by_scores(scorers, topk, scale)
    picks, tried = q.new_empty(batch, heads, length, count, dtype=torch.int32), []
    with torch.cuda.device_of(q):
        for rows, queries in query_chunks(batch, length, threshold_topk_bytes(q, width, count)):
            part = topk._replace(candidates=topk.candidates.part(rows, queries))
            with _dense(picks[rows, :, queries]) as target:
                tried.append(
                    (rows, queries, part, threshold_topk(q[rows, :, queries], k[rows], part.candidates, target))
                )
    for rows, queries, part, failed in tried:
        if _any(failed):
            picks[rows, :, queries] = _select_by_scores([_slice_scorer(scorers[-1], rows, queries)], part, scale)
    return picks


def _select_by_scores(scorers: list[ScoringHeads], topk: TopK, scale: float, log: bool = False) -> Tensor:
    """Stores every candidate's score, and searches those. With `log`, probabilities are summed in the log domain."""
    q, k = scorers[-1].q, scorers[-1].k
    (batch, heads, length, _), count, lists = q.shape, topk.count, topk.lists or q.shape[1]
    kind = "logits" if topk.lists is None else "scores" if lists == k.shape[1] else "layer scores"
    tile = tile_for(kind if length > 1 else "step", q)
    step = tile.keys // power_of_two(topk.pool)  # candidates per tile
    if not step or heads // k.shape[1] > 64:
        return _select_oversized(scorers, topk, scale)
    width = cdiv(min(k.shape[2] // topk.pool, topk.candidates.width + step), max(step, 16)) * max(step, 16)
    segment = _segment_length(width, count, step, length)
    scratch = width * 4  # bytes for each list of a query
    if max(width // segment, count * segment) > MAX_WIDTH:
        if count > MAX_WIDTH // 2:
            return _select_oversized(scorers, topk, scale)
        parts = cdiv(width, MAX_WIDTH)
        segment, width, scratch = 1, parts * MAX_WIDTH, parts * (MAX_WIDTH * 4 + count * _ROUND_BYTES)

    picks, underflowed = q.new_empty(batch, lists, length, count, dtype=torch.int32), None
    if topk.lists is not None:
        # Plain sums are cheaper, but must be checked. A decode step or a graph cannot wait for that.
        log = log or length == 1 or _is_captured(q) or width // segment > MAX_WIDTH
        underflowed = None if log else picks.new_empty(picks.shape[:3])
    with torch.cuda.device_of(q):
        statistics = [(None, None) if topk.lists is None else _statistics(scorer, scale) for scorer in scorers]
        for rows, queries in query_chunks(batch, length, lists * scratch):
            part = topk._replace(candidates=topk.candidates.part(rows, queries))
            target = picks[rows, :, queries]
            scores = q.new_empty(*target.shape[:3], width, dtype=torch.float32)
            maxima = scores.new_empty(*target.shape[:3], width // segment) if segment > 1 else None
            for n in reversed(range(len(scorers))):
                lse, dots = (None if x is None else x[rows, queries] for x in statistics[n])
                scorer = _slice_scorer(scorers[n], rows, queries)._replace(lse=lse)
                score(scorer, dots, n < len(scorers) - 1, part, scale, tile, scores, maxima, log)
            with _dense(target) as dense, _dense(None if underflowed is None else underflowed[rows, :, queries]) as low:
                _best(scores, maxima, part.candidates, step, dense, low)
            del scores  # before the next chunk allocates its own
    if underflowed is not None and _any(underflowed):
        return torch.where(underflowed[..., None] > 0, _select_by_scores(scorers, topk, scale, log=True), picks)
    return picks


def _slice_scorer(scorer: ScoringHeads, rows: slice, queries: slice) -> ScoringHeads:
    q, k, span, offset, *_ = scorer
    offset = offset if offset is None or len(offset) == 1 else offset[rows].contiguous()
    return ScoringHeads(q[rows, :, queries], k[rows], span.part(rows, queries), offset)


def _best(
    scores: Tensor, maxima: Tensor | None, candidates: Span, step: int, picks: Tensor, underflowed: Tensor | None
) -> None:
    if maxima is None and scores.shape[3] > MAX_WIDTH:
        row_topk_in_rounds(scores, candidates, step, picks)
    elif maxima is None:
        row_topk(scores, candidates, step, picks, underflowed=underflowed)
    else:
        segments, segment = torch.empty_like(picks), scores.shape[3] // maxima.shape[3]
        row_topk(maxima, candidates, step, segments, per_score=segment)
        row_topk(scores, candidates, step, picks, segments=segments, segment=segment, underflowed=underflowed)
