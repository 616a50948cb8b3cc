"""Top-k selection that holds the scores of one tile of queries at a time."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..types import EMPTY, MIN_PROBABILITY, ScoringHeads, Span, TopK, accumulation_dtype
from .extents import Extent, extents


def top_positions(scores: Tensor, count: int) -> Tensor:
    """(rows, n) -> (rows, count): where the highest scores are, in no set order, with ties to the earlier."""
    run = math.isqrt(scores.shape[1] // count)
    if run >= 4:
        # The best scores lie in the runs with the best maxima, and a maximum costs far less than topk.
        runs = F.pad(scores, (0, -scores.shape[1] % run), value=-torch.inf).unflatten(1, (-1, run))
        best_runs = top_positions(runs.amax(2), count).sort().values
        inner = _top_exactly(runs.gather(1, best_runs[..., None].expand(-1, -1, run)).flatten(1), count)
        return best_runs.gather(1, inner // run) * run + inner % run
    return _top_exactly(scores, count)


def _top_exactly(scores: Tensor, count: int) -> Tensor:
    if count == scores.shape[1]:
        return torch.arange(count, device=scores.device).expand_as(scores)
    best, ids = scores.topk(count, sorted=False)
    # topk settles a tie at the cut arbitrarily, so those rows are sorted instead.
    cut = best.amin(1, keepdim=True)
    tied = (((scores >= cut).sum(1, dtype=torch.int32) > count) & (cut[:, 0] > -torch.inf)).nonzero()[:, 0]
    if len(tied):
        ids[tied] = scores[tied].sort(dim=1, descending=True, stable=True).indices[:, :count]
    return ids


def _mask_outside(scores: Tensor, span: Span, first: int, extent: Extent, fill: float) -> None:
    """Masks scores whose first column is key `first`, touching only the edges that differ between queries."""
    stop = first + scores.shape[3]
    span = span.part(extent.rows, extent.queries)
    for lo, hi in ((first, min(extent.all_first, stop)), (max(extent.all_stop, first), stop)):
        if hi > lo:
            seen = span.covers(torch.arange(lo, hi, device=scores.device, dtype=torch.int32))
            scores[..., lo - first : hi - first].masked_fill_(~seen, fill)


def _logits(scorer: ScoringHeads, extent: Extent, scale: float) -> Tensor:
    k = scorer.k[extent.rows, :, extent.first : extent.stop]
    q = scorer.q[extent.rows, :, extent.queries].to(k.dtype) * scale
    return (q.reshape(*k.shape[:2], -1, q.shape[3]) @ k.mT).view(*q.shape[:3], -1)


def _summed_probabilities(
    scorers: list[tuple[ScoringHeads, Extent]], topk: TopK, extent: Extent, scale: float, log: bool
) -> Tensor:
    """(rows, lists, t, the extent's candidates): the heads' summed softmax, or its logarithm."""
    q, k, *_ = scorers[-1][0]
    first, width = extent.first * topk.pool, (extent.stop - extent.first) * topk.pool
    rows, _, length, _ = q[extent.rows, :, extent.queries].shape
    scores = k.new_full((rows, topk.lists or 1, length, width), EMPTY if log else 0)
    add = torch.logaddexp if log else torch.add
    for scorer, own in scorers:
        logits = _logits(scorer, own, scale)
        _mask_outside(logits, scorer.span, own.first, own, EMPTY)
        logits = logits.unflatten(1, (scores.shape[1], -1))
        summed = logits.log_softmax(-1).logsumexp(2) if log else logits.softmax(-1).sum(2)
        offset = 0 if scorer.offset is None else int(scorer.offset[own.rows if len(scorer.offset) > 1 else 0])
        shift = own.first + offset - first
        lo, hi = max(shift, 0), min(shift + summed.shape[3], width)
        if hi > lo:
            add(scores[..., lo:hi], summed[..., lo - shift : hi - shift], out=scores[..., lo:hi])
    return functools.reduce(add, scores.unflatten(3, (-1, topk.pool)).unbind(4))


def _select_tile(scorers: list[tuple[ScoringHeads, Extent]], topk: TopK, extent: Extent, scale: float) -> Tensor:
    """(rows, lists, t, count): the best candidates, counted from the extent's first."""

    def best(scores: Tensor) -> Tensor:
        _mask_outside(scores, topk.candidates, extent.first, extent, -torch.inf)
        return top_positions(scores.flatten(0, 2), topk.count).unflatten(0, scores.shape[:3])

    if topk.lists is None:
        return best(_logits(scorers[-1][0], extent, scale))
    ids = best(scores := _summed_probabilities(scorers, topk, extent, scale, log=False))
    underflowed = scores.gather(3, ids).amin(3, keepdim=True).abs_() < MIN_PROBABILITY  # -inf: too few candidates
    if underflowed.any():
        return torch.where(underflowed, best(_summed_probabilities(scorers, topk, extent, scale, log=True)), ids)
    return ids


def select_tiled(scorers: list[ScoringHeads], topk: TopK, scale: float) -> Tensor:
    candidates, count, lists, _ = topk
    q, k = scorers[-1].q, scorers[-1].k
    batch, heads, length, _ = q.shape
    spans = [candidates, *(scorer.span for scorer in scorers)]
    if len({len(span.lo) for span in spans}) > 1:  # the tiles of all must line up
        candidates, *spans = (Span(span.lo.expand(batch, -1), span.hi) for span in spans)
        scorers = [scorer._replace(span=span) for scorer, span in zip(scorers, spans, strict=True)]
    scorers = [scorer._replace(k=scorer.k.to(accumulation_dtype(k.dtype))) for scorer in scorers]
    budget = 2**21 if q.device.type == "cpu" else 2**27
    tile = min(max(budget // (heads * k.shape[2] * batch // len(candidates.lo)), 16), 512)
    reach = [{(e.rows.start, e.queries.start): e for e in extents(scorer.span, tile)} for scorer in scorers]
    picks = q.new_full((batch, lists or heads, length, count), -1, dtype=torch.int32)
    for extent in extents(candidates, tile):
        target, width = picks[extent.rows, :, extent.queries], extent.stop - extent.first
        ids = torch.arange(min(width, count), device=q.device)
        if width > count:
            own = [by_tile.get((extent.rows.start, extent.queries.start)) for by_tile in reach]
            active = [(scorer, keys) for scorer, keys in zip(scorers, own, strict=True) if keys is not None]
            ids = _select_tile(active, topk._replace(candidates=candidates), extent, scale)
        ids = ids + extent.first
        target[..., : ids.shape[-1]] = torch.where(candidates.part(extent.rows, extent.queries).covers(ids), ids, -1)
    return picks
