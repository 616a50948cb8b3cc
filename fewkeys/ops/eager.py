"""The eager back end: every score is computed and then masked. Autograd gives the gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .types import EMPTY, MIN_PROBABILITY, AttentionParams, Blocks, Partial, ScoringHeads, TopK, accumulation_dtype


def _per_head(x: Tensor, heads: int) -> Tensor:
    return x.repeat_interleave(heads // x.shape[1], 1)


def _logits(q: Tensor, k: Tensor, scale: float) -> Tensor:
    dtype = accumulation_dtype(q.dtype)
    return q.to(dtype) @ _per_head(k.to(dtype), q.shape[1]).mT * scale


def _listed(blocks: Blocks, keys: Tensor, heads: int) -> Tensor:
    n_blocks = len(keys) // blocks.size + 1
    ids = torch.where((blocks.ids >= 0) & (blocks.ids < n_blocks), blocks.ids, n_blocks).long()
    flags = ids.new_zeros(*ids.shape[:3], n_blocks + 1, dtype=torch.bool).scatter_(3, ids, True)
    return _per_head(flags[..., keys // blocks.size], heads)


def visible_keys(params: AttentionParams, keys: Tensor, heads: int) -> Tensor:
    """Which of the keys 0 to N - 1 each query sees, broadcastable to (B, heads, T, N)."""
    visible = params.span.covers(keys)
    if params.only is not None:
        visible = visible & _listed(params.only, keys, heads)
    if params.skip is not None:
        visible = visible & ~_listed(params.skip, keys, heads)
    return visible


def attend_eager(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Partial:
    heads = q.shape[1]
    visible = visible_keys(params, torch.arange(k.shape[2], device=q.device), heads)
    logits = torch.where(visible, _logits(q, k, params.scale), EMPTY)
    weights = F.dropout(logits.softmax(-1) * visible, params.dropout)
    return Partial(weights.to(v.dtype) @ _per_head(v, heads), logits.logsumexp(-1))


def _summed_probabilities(scorers: list[ScoringHeads], topk: TopK, scale: float, positions: Tensor) -> Tensor:
    """(B, lists, T, candidates): the summed probability or, where it is tiny, its logarithm, which ranks lower."""
    sums, logarithms = [], []
    for q, k, span, offset, *_ in scorers:
        visible = span.covers(torch.arange(k.shape[2], device=q.device))
        logits = torch.where(visible, _logits(q, k, scale), EMPTY).unflatten(1, (topk.lists, -1))
        keys = positions if offset is None else positions - offset[:, None, None]
        index = keys.clamp(0, k.shape[2] - 1).expand(len(q), logits.shape[1], q.shape[2], -1)
        seen = span.covers(keys) & (keys >= 0) & (keys < k.shape[2])
        sums.append(logits.softmax(-1).sum(2).gather(3, index) * seen)
        logarithms.append(logits.log_softmax(-1).logsumexp(2).gather(3, index).where(seen, EMPTY))
    summed = torch.stack(sums).sum(0).unflatten(3, (-1, topk.pool)).sum(4)
    logarithm = torch.stack(logarithms).unflatten(4, (-1, topk.pool)).logsumexp((0, 5))
    return summed.where(summed >= MIN_PROBABILITY, logarithm)


def select_eager(scorers: list[ScoringHeads], topk: TopK, scale: float) -> Tensor:
    q, k, *_ = scorers[-1]
    n_candidates = k.shape[2] // topk.pool
    positions = torch.arange(n_candidates * topk.pool, device=k.device)
    scores = _logits(q, k, scale) if topk.lists is None else _summed_probabilities(scorers, topk, scale, positions)
    scores = torch.where(topk.candidates.covers(positions[:n_candidates]), scores, -torch.inf)
    best, ids = scores.sort(dim=-1, descending=True, stable=True)
    return torch.where(best > -torch.inf, ids, -1)[..., : topk.count].int()
