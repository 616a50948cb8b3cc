"""The plain back end: every score is computed and then masked. Autograd gives the gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .types import EMPTY, AttentionParams, Blocks, Partial, ScoringHeads, TopK, accumulation_dtype


def _per_head(x: Tensor, heads: int) -> Tensor:
    return x.repeat_interleave(heads // x.shape[1], 1)


def _logits(q: Tensor, k: Tensor, scale: float) -> Tensor:
    return (q @ _per_head(k, q.shape[1]).mT).to(accumulation_dtype(q.dtype)) * scale


def _listed(blocks: Blocks, keys: Tensor, heads: int) -> Tensor:
    n_blocks = len(keys) // blocks.size + 1
    ids = torch.where((blocks.ids >= 0) & (blocks.ids < n_blocks), blocks.ids, n_blocks).long()
    flags = ids.new_zeros(*ids.shape[:3], n_blocks + 1, dtype=torch.bool).scatter_(3, ids, True)
    return _per_head(flags[..., keys // blocks.size], heads)


def attend_eager(q: Tensor, k: Tensor, v: Tensor, reading: AttentionParams) -> Partial:
    heads, keys = q.shape[1], torch.arange(k.shape[2], device=q.device)
    visible = reading.span.covers(keys)
    if reading.only is not None:
        visible = visible & _listed(reading.only, keys, heads)
    if reading.skip is not None:
        visible = visible & ~_listed(reading.skip, keys, heads)
    logits = torch.where(visible, _logits(q, k, reading.scale), EMPTY)
    weights = F.dropout(logits.softmax(-1) * visible, reading.dropout)
    return Partial(weights.to(v.dtype) @ _per_head(v, heads), logits.logsumexp(-1))


def select_eager(voters: list[ScoringHeads], ballot: TopK, scale: float) -> Tensor:
    n_candidates = voters[-1].k.shape[2] // ballot.pool
    places = torch.arange(n_candidates * ballot.pool, device=voters[-1].k.device)
    votes = []
    for q, k, span, offset, *_ in voters:
        vote = _logits(q, k, scale)
        if ballot.lists is not None:
            visible = span.covers(torch.arange(k.shape[2], device=q.device))
            vote = torch.where(visible, vote, EMPTY).softmax(-1) * visible
            vote = vote.unflatten(1, (ballot.lists, -1)).sum(2)
        keys = (places if offset is None else places - offset[:, None, None]).expand(*vote.shape[:3], -1)
        votes.append(vote.gather(3, keys.clamp(0, k.shape[2] - 1)) * ((keys >= 0) & (keys < k.shape[2])))
    scores = torch.stack(votes).sum(0).unflatten(3, (n_candidates, ballot.pool)).sum(4)
    scores = torch.where(ballot.candidates.covers(places[:n_candidates]), scores, -torch.inf)
    best, ids = scores.sort(dim=-1, descending=True, stable=True)
    return torch.where(best > -torch.inf, ids, -1)[..., : ballot.count].int()
