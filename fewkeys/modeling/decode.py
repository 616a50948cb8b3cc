"""How `nsa` and `memory_sparse` pick a new token's keys under `strict_budget=False`, once the context is long.

On a CPU they rank every single key by a quantised copy, which chooses as well as the keys themselves. An eighth of the
picks are an even sample of the other keys, weighted up to stand in for them, as in vAttention (arXiv 2510.05688).
Without it, heads that spread their attention would put all of it on their best keys.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..cache.window import Keys
from ..configuration.base import STRICT_UP_TO
from ..ops.layout import Layout
from ..ops.primitives import Primitives
from ..ops.types import Blocks, Partial, ScoringHeads, Span, TopK
from .attention import Step

# By kind of cache, the `skipped_elements` from which a step on a GPU is sparse. A static cache replays its launches,
# so it breaks even sooner. `make test-gpu` prints what to set, and no GPU has run that yet.
GPU_BREAK_EVEN = {"default": math.inf, "static": math.inf}
_SCATTER = 2654435761  # a large prime, whose multiples need no random state


def skipped_elements(batch: int, kv_heads: int, n_keys: int, head_size: int, budget: int) -> int:
    """Of one layer's keys, those beyond the budget. What a sparse step saves grows with this, in any model."""
    return batch * kv_heads * (n_keys - budget) * head_size


def decodes_densely(q: Tensor, keys: Keys | None, step: Step) -> bool:
    """The first layer decides for all, since layers share their picks."""

    def decide() -> bool:
        kv_heads = 0 if keys is None else keys.keys.shape[1]
        skipped = skipped_elements(len(q), kv_heads, step.layout.n_slots, q.shape[3], smallest_budget(step))
        return skipped < GPU_BREAK_EVEN["default" if step.cache.capacity is None else "static"]

    return not q.is_cpu and step.layout.once("decodes densely", decide)


def smallest_budget(step: Step) -> int:
    return min(_budgets(step))


def _budgets(step: Step) -> list[int]:
    prefill = step.prefill
    if prefill is not None and prefill.budgets is not None:
        return prefill.budgets
    budgets = step.layout.once("budgets", lambda: [step.config.budget(n) for n in step.config.sparse_layers])
    if prefill is not None and prefill.is_stepping:
        prefill.budgets = budgets
    return budgets


def short_contexts(layout: Layout, step: Step) -> Tensor | None:
    """(B, 1, T, 1): the tokens that must keep the mechanism's own rule, or None if that would change nothing."""

    def find() -> Tensor | None:
        assert step.prefill is not None
        if step.prefill.every_row_is_long or smallest_budget(step) >= STRICT_UP_TO:
            return None
        is_short = layout.live & (layout.index < STRICT_UP_TO)
        return is_short[:, None, :, None] if torch.compiler.is_compiling() or is_short.any() else None

    return layout.once("short contexts", find)


def top_keys(ops: Primitives, q: Tensor, keys: Keys, step: Step, recent: int, count: int, lists: int) -> Tensor:
    """(B, lists, T, count): among the keys before the `recent` ones, those to which each list's heads give most
    probability, and then the sample.
    """
    k, _, layout, _ = keys
    scorer, codes = ScoringHeads(q, k, layout.span()), step.cache.key_codes(k, ops.reads_codes)
    if not (n_sampled := _n_sampled(layout, count)):
        return ops.approximate_select(scorer, codes, TopK(layout.span(skip=recent), count, lists))
    sample = _sample(layout, step, recent, count)
    best = ops.approximate_select(scorer, codes, TopK(sample.candidates, count - n_sampled, lists))
    best = best if ops.reads_codes else best.sort().values
    slots = layout.once(
        ("sampled", recent, count, lists), lambda: sample.slots.expand(*best.shape[:3], -1).contiguous()
    )
    nearest = best.gather(3, torch.searchsorted(best, slots).clamp_(max=best.shape[3] - 1))
    return torch.cat([best, slots.masked_fill(nearest == slots, -1)], 3)


class _Sample(NamedTuple):
    candidates: Span  # for the best keys
    slots: Tensor  # (B, 1, T, n), and -1 where unused
    log_weight: Tensor  # (B, 1, T)


def _n_sampled(layout: Layout, count: int) -> int:
    return count // 8 if count < layout.n_slots else 0


def _sample(layout: Layout, step: Step, recent: int, count: int) -> _Sample:
    """Evenly spaced, from a start that differs for each token. It does not follow the picks, which rounding may change.

    Where `count` covers the keys, it takes the last few, and leaves the picks no choice.
    """

    def draw() -> _Sample:
        span, size = layout.span(skip=recent), _n_sampled(layout, count)
        lo, hi = span.lo.long(), span.hi.long()
        is_covered = hi - lo <= count
        first, length = lo + (count - size) * is_covered, (hi - lo).masked_fill(is_covered, size)
        steps = torch.arange(size, device=lo.device) * length[..., None] + (layout.index * _SCATTER % length)[..., None]
        slots = first[..., None] + steps // size
        log_weight = (length.to(torch.float32) / size).log()[:, None]
        if (is_short := short_contexts(layout, step)) is not None:
            log_weight = log_weight * ~is_short[..., 0]
        candidates = Span(lo, hi.minimum(first).where(is_covered, hi), width=span.width)
        return _Sample(candidates, slots.where(slots < hi[..., None], -1).int()[:, None], log_weight)

    return layout.once(("sample", recent, count), draw)


def read_picks(
    ops: Primitives, q: Tensor, keys: Keys, step: Step, picks: Tensor, left_out: int, recent: int
) -> list[Partial]:
    """Attention over `top_keys` that left out the newest `left_out` keys, and over the newest `recent` of those."""
    (k, v, layout, _), count = keys, picks.shape[3]
    n_best = count - _n_sampled(layout, count)

    def newest() -> Tensor:  # those before the document are outside the span
        return (layout.stop[:, None, :, None] + torch.arange(-min(recent, layout.n_slots), 0, device=q.device)).int()

    ids = torch.cat([picks[..., :n_best], layout.once(("newest", recent), newest).expand(*picks.shape[:3], -1)], 3)
    parts = [ops.blocks(q, k, v, layout.span(), Blocks(ids, 1))]
    if n_best < count:
        out, lse = ops.blocks(q, k, v, layout.span(), Blocks(picks[..., n_best:], 1))
        parts.append(Partial(out, lse + _sample(layout, step, left_out, count).log_weight))
    return parts
