"""Top-k selection that holds the scores of one tile of queries at a time."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..types import EMPTY, ScoringHeads, Span, TopK, accumulation_dtype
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


def _hide_outside(scores: Tensor, span: Span, first: int, extent: Extent, fill: float) -> None:
    """Masks scores whose first column is key `first`, touching only the edges that differ between queries."""
    stop = first + scores.shape[3]
    span = span.part(extent.rows, extent.queries)
    for lo, hi in ((first, min(extent.all_first, stop)), (max(extent.all_stop, first), stop)):
        if hi > lo:
            seen = span.covers(torch.arange(lo, hi, device=scores.device, dtype=torch.int32))
            scores[..., lo - first : hi - first].masked_fill_(~seen, fill)


def _logits(voter: ScoringHeads, extent: Extent, scale: float) -> Tensor:
    k = voter.k[extent.rows, :, extent.first : extent.stop]
    q = voter.q[extent.rows, :, extent.queries].to(k.dtype) * scale
    return (q.reshape(*k.shape[:2], -1, q.shape[3]) @ k.mT).view(*q.shape[:3], -1)


def _add_probabilities(scores: Tensor, first: int, voter: ScoringHeads, extent: Extent, scale: float) -> None:
    """Adds the voters' summed softmax to scores (rows, lists, t, n), whose first column is key `first`."""
    logits = _logits(voter, extent, scale)
    _hide_outside(logits, voter.span, extent.first, extent, EMPTY)
    votes = logits.softmax(-1).unflatten(1, (scores.shape[1], -1)).sum(2)
    offset = 0 if voter.offset is None else int(voter.offset[extent.rows if len(voter.offset) > 1 else 0])
    shift = extent.first + offset - first
    lo, hi = max(shift, 0), min(shift + votes.shape[3], scores.shape[3])
    if hi > lo:
        scores[..., lo:hi] += votes[..., lo - shift : hi - shift]


def select_tiled(voters: list[ScoringHeads], ballot: TopK, scale: float) -> Tensor:
    candidates, count, lists, pool = ballot
    q, k = voters[-1].q, voters[-1].k
    batch, heads, length, _ = q.shape
    spans = [candidates, *(voter.span for voter in voters)]
    if len({len(span.lo) for span in spans}) > 1:  # the tiles of all must line up
        candidates, *spans = (Span(span.lo.expand(batch, -1), span.hi) for span in spans)
        voters = [voter._replace(span=span) for voter, span in zip(voters, spans, strict=True)]
    voters = [voter._replace(k=voter.k.to(accumulation_dtype(k.dtype))) for voter in voters]
    budget = 2**21 if q.device.type == "cpu" else 2**27
    tile = min(max(budget // (heads * k.shape[2] * batch // len(candidates.lo)), 16), 512)
    reach = [{(e.rows.start, e.queries.start): e for e in extents(voter.span, tile)} for voter in voters]
    picks = q.new_full((batch, lists or heads, length, count), -1, dtype=torch.int32)
    for extent in extents(candidates, tile):
        target, width = picks[extent.rows, :, extent.queries], extent.stop - extent.first
        ids = torch.arange(min(width, count), device=q.device)
        if width > count:
            if lists is None:
                scores = _logits(voters[-1], extent, scale)
            else:
                scores = voters[-1].k.new_zeros(*target.shape[:3], width * pool)
                for voter, seen in zip(voters, reach, strict=True):
                    voter_extent = seen[extent.rows.start, extent.queries.start]
                    _add_probabilities(scores, extent.first * pool, voter, voter_extent, scale)
                if pool > 1:
                    scores = sum(scores.unflatten(3, (width, pool)).unbind(4), scores.new_zeros(()))
            _hide_outside(scores, candidates, extent.first, extent, -torch.inf)
            ids = top_positions(scores.flatten(0, 2), count).view(target.shape)
        ids = ids + extent.first
        target[..., : ids.shape[-1]] = torch.where(candidates.part(extent.rows, extent.queries).covers(ids), ids, -1)
    return picks
