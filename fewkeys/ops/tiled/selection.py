"""Top-k selection that holds the scores of one tile of queries at a time."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantization import dequantize
from ..types import EMPTY, MIN_PROBABILITY, ScoringHeads, Span, TopK, accumulation_dtype
from .key_ranges import KeyRange, key_ranges
from .tile import keys_at_once

_FEW_QUERIES = 16  # they make one tile


def top_positions(scores: Tensor, count: int) -> Tensor:
    """(rows, n) -> (rows, count): where the highest scores are, in no set order, with ties to the earlier."""
    segment = math.isqrt(scores.shape[1] // count)
    if segment >= 4:
        # The best scores lie in the segments with the best maxima, and a maximum costs far less than topk.
        segments = F.pad(scores, (0, -scores.shape[1] % segment), value=-torch.inf).unflatten(1, (-1, segment))
        best_segments = top_positions(segments.amax(2), count).sort().values
        inner = _top_exactly(segments.gather(1, best_segments[..., None].expand(-1, -1, segment)).flatten(1), count)
        return best_segments.gather(1, inner // segment) * segment + inner % segment
    return _top_exactly(scores, count)


def _top_exactly(scores: Tensor, count: int) -> Tensor:
    if count == scores.shape[1]:
        return torch.arange(count, device=scores.device).expand_as(scores)
    best, ids = scores.topk(count, sorted=False)
    # topk settles a tie at the threshold arbitrarily, so those rows are sorted instead.
    threshold = best.amin(1, keepdim=True)
    tied = (((scores >= threshold).sum(1, dtype=torch.int32) > count) & (threshold[:, 0] > -torch.inf)).nonzero()[:, 0]
    if len(tied):
        ids[tied] = scores[tied].sort(dim=1, descending=True, stable=True).indices[:, :count]
    return ids


def _mask_outside(scores: Tensor, span: Span, first: int, key_range: KeyRange, fill: float) -> None:
    """Masks scores whose first column is key `first`, touching only the edges that differ between queries."""
    stop = first + scores.shape[3]
    span = span.part(key_range.rows, key_range.queries)
    for lo, hi in ((first, min(key_range.all_first, stop)), (max(key_range.all_stop, first), stop)):
        if hi > lo:
            seen = span.covers(torch.arange(lo, hi, device=scores.device, dtype=torch.int32))
            scores[..., lo - first : hi - first].masked_fill_(~seen, fill)


def _widened(k: Tensor, q: Tensor) -> Tensor:
    return dequantize(k, q.dtype).to(accumulation_dtype(q.dtype))


def _logits(scorer: ScoringHeads, key_range: KeyRange, scale: float) -> Tensor:
    k = scorer.k[key_range.rows, :, key_range.first : key_range.stop]
    q = scorer.q[key_range.rows, :, key_range.queries].to(accumulation_dtype(scorer.q.dtype)) * scale
    grouped = q.reshape(*k.shape[:2], -1, q.shape[3])
    if k.dtype == q.dtype:
        return (grouped @ k.mT).view(*q.shape[:3], -1)
    parts = [grouped @ _widened(part, scorer.q).mT for part in k.split(keys_at_once(k), 2)]
    return torch.cat(parts, 3).view(*q.shape[:3], -1)


def _summed_probabilities(
    scorers: list[tuple[ScoringHeads, KeyRange]], topk: TopK, key_range: KeyRange, scale: float, log: bool
) -> Tensor:
    """(rows, lists, t, the range's candidates): the heads' summed softmax, or its logarithm."""
    q = scorers[-1][0].q
    first, width = key_range.first * topk.pool, (key_range.stop - key_range.first) * topk.pool
    rows, _, length, _ = q[key_range.rows, :, key_range.queries].shape
    scores = q.new_full((rows, topk.lists or 1, length, width), EMPTY if log else 0, dtype=accumulation_dtype(q.dtype))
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


def _select_tile(scorers: list[tuple[ScoringHeads, KeyRange]], topk: TopK, key_range: KeyRange, scale: float) -> Tensor:
    """(rows, lists, t, count): the best candidates, counted from the range's first."""

    def best(scores: Tensor) -> Tensor:
        _mask_outside(scores, topk.candidates, key_range.first, key_range, -torch.inf)
        return top_positions(scores.flatten(0, 2), topk.count).unflatten(0, scores.shape[:3])

    if topk.lists is None:
        return best(_logits(scorers[-1][0], key_range, scale))
    ids = best(scores := _summed_probabilities(scorers, topk, key_range, scale, log=False))
    underflowed = scores.gather(3, ids).amin(3, keepdim=True).abs_() < MIN_PROBABILITY  # -inf: too few candidates
    if underflowed.any():
        return torch.where(underflowed, best(_summed_probabilities(scorers, topk, key_range, scale, log=True)), ids)
    return ids


def select_tiled(scorers: list[ScoringHeads], topk: TopK, scale: float) -> Tensor:
    candidates, count, lists, _ = topk
    q, k = scorers[-1].q, scorers[-1].k
    batch, heads, length, _ = q.shape
    spans = [candidates, *(scorer.span for scorer in scorers)]
    if len({len(span.lo) for span in spans}) > 1:  # the tiles of all must line up
        candidates, *spans = (Span(span.lo.expand(batch, -1), span.hi) for span in spans)
        scorers = [scorer._replace(span=span) for scorer, span in zip(scorers, spans, strict=True)]
    if length > _FEW_QUERIES:  # once for all tiles
        scorers = [scorer._replace(k=_widened(scorer.k, q)) for scorer in scorers]
    budget = 2**21 if q.device.type == "cpu" else 2**27
    tile = min(max(budget // (heads * k.shape[2] * batch // len(candidates.lo)), _FEW_QUERIES), 512)
    ranges = [{(e.rows.start, e.queries.start): e for e in key_ranges(scorer.span, tile)} for scorer in scorers]
    picks = q.new_full((batch, lists or heads, length, count), -1, dtype=torch.int32)
    for key_range in key_ranges(candidates, tile):
        target, width = picks[key_range.rows, :, key_range.queries], key_range.stop - key_range.first
        ids = torch.arange(min(width, count), device=q.device)
        if width > count:
            own = [by_tile.get((key_range.rows.start, key_range.queries.start)) for by_tile in ranges]
            active = [(scorer, keys) for scorer, keys in zip(scorers, own, strict=True) if keys is not None]
            ids = _select_tile(active, topk._replace(candidates=candidates), key_range, scale)
        ids = ids + key_range.first
        target[..., : ids.shape[-1]] = torch.where(
            candidates.part(key_range.rows, key_range.queries).covers(ids), ids, -1
        )
    return picks
