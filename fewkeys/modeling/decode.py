"""How `nsa` and `memory_sparse` pick a new token's keys under `strict_budget=False`, once the context is long.

On a CPU they rank every single key by a quantised copy, which chooses as well as the keys themselves. An eighth of the
picks are an even sample of the other keys, weighted up to stand in for them, as in vAttention (arXiv 2510.05688).
Without it, heads that spread their attention would put all of it on their best keys.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cache.window import Keys
from ..configuration.base import STRICT_UP_TO
from ..ops.layout import Layout
from ..ops.primitives import Primitives
from ..ops.types import Blocks, Partial, Picks, ScoringHeads, Span, TopK
from .attention import Step

# By kind of cache, the `skipped_elements` from which a step on a GPU is sparse. A static cache replays its launches,
# so it breaks even sooner. `make test-gpu` prints what to set, and no GPU has run that yet.
GPU_BREAK_EVEN = {"default": math.inf, "static": math.inf}
# On a CPU a token reads every key until its own document has this many times the mean budget.
CPU_BREAK_EVEN = 6
_SCATTER = 2654435761  # a large prime, whose multiples need no random state


def skipped_elements(batch: int, kv_heads: int, n_keys: int, head_size: int, budget: int) -> int:
    """Of one layer's keys, those beyond the budget. What a sparse step saves grows with this, in any model."""
    return batch * kv_heads * (n_keys - budget) * head_size


def cpu_break_even(config: Any, budgets: list[int] | None = None) -> int:
    """The tokens of a document that are cheaper to decode densely. 0 for settings that pick by their definition."""
    if not config.ranks_single_keys((layers := config.sparse_layers)[0]):
        return 0
    return int(CPU_BREAK_EVEN * sum(budgets or [config.budget(n) for n in layers]) / len(layers))


def is_dense_step(config: Any, shapes: Any, length: int, device: torch.device) -> bool:
    """`decodes_densely` for one row of `length` tokens on the default cache. `shapes` is the model's own config."""
    if length <= STRICT_UP_TO or not config.sparse_layers:
        return False
    if device.type == "cpu":
        return length <= cpu_break_even(config)
    heads = shapes.num_attention_heads
    kv_heads = getattr(shapes, "num_key_value_heads", None) or heads
    head_size = getattr(shapes, "head_dim", None) or shapes.hidden_size // heads
    budget = min(map(config.budget, config.sparse_layers))
    return skipped_elements(1, kv_heads, length, head_size, budget) < GPU_BREAK_EVEN["default"]


def decodes_densely(q: Tensor, keys: Keys | None, step: Step) -> bool:
    """Whether all tokens do, but for `short_contexts`. The first layer decides, since layers share their picks."""
    layout = step.layout

    def decide() -> bool:
        if q.is_cpu:
            if layout.n_slots <= (limit := _cpu_break_even(step)):
                return True
            return limit > 0 and not (layout.plain or torch.compiler.is_compiling()) and int(layout.index.max()) < limit
        kv_heads = 0 if keys is None else keys.keys.shape[1]
        skipped = skipped_elements(len(q), kv_heads, layout.n_slots, q.shape[3], smallest_budget(step))
        return skipped < GPU_BREAK_EVEN["default" if step.cache.capacity is None else "static"]

    return layout.once("decodes densely", decide)


def _cpu_break_even(step: Step) -> int:
    return step.layout.once("break-even", lambda: cpu_break_even(step.config, _budgets(step)))


def _dense_tokens(layout: Layout, step: Step) -> Tensor | None:
    """(B, T): in a sparse step on a CPU, the tokens that are still below the break-even. None if there are none."""

    def find() -> Tensor | None:
        if not layout.live.is_cpu or (limit := _cpu_break_even(step)) <= STRICT_UP_TO:
            return None
        is_dense = layout.index < limit
        if (is_short := short_contexts(layout, step)) is not None:
            is_dense = is_dense & ~is_short[:, 0, :, 0]
        return is_dense if torch.compiler.is_compiling() or is_dense.any() else None

    return layout.once("dense tokens", find)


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
    probability, and then the sample. A token below the break-even picks nothing.
    """
    k, _, layout, _ = keys
    plan, codes = _plan(layout, step, recent, count), step.cache.key_codes(k, ops.reads_codes)
    scorer = ScoringHeads(q, k, plan.scored if ops.reads_codes else layout.span())
    return ops.approximate_select(
        scorer, codes, TopK(plan.candidates, count - plan.sample.shape[3], lists), plan.sample
    )


class _Plan(NamedTuple):
    """What the layers of a step have in common."""

    scored: Span
    candidates: Span  # for the best keys
    sample: Tensor  # (B, 1, T, n): slots, and -1 where unused
    log_weight: Tensor  # (B, 1, T), of a sampled key


def _plan(layout: Layout, step: Step, recent: int, count: int) -> _Plan:
    """The sample is evenly spaced, from a start that differs for each token. It does not follow the picks, which
    rounding may change. Where `count` covers the keys, it takes the last few, and leaves the picks no choice.
    """

    def draw() -> _Plan:
        scored, span, size = layout.span(), layout.span(skip=recent), count // 8 if count < layout.n_slots else 0
        lo, hi = span.lo.long(), span.hi.long()
        if (is_dense := _dense_tokens(layout, step)) is not None:
            scored, hi = Span(scored.lo, scored.hi * ~is_dense, scored.width), hi * ~is_dense
        is_covered, n = hi - lo <= count, max(size, 1)
        first, length = lo + (count - size) * is_covered, (hi - lo).masked_fill(is_covered, n)
        steps = torch.arange(size, device=lo.device) * length[..., None] + (layout.index * _SCATTER % length)[..., None]
        slots = first[..., None] + steps // n
        log_weight = (length.to(torch.float32) / n).log()[:, None]
        if (is_short := short_contexts(layout, step)) is not None:
            log_weight = log_weight * ~is_short[..., 0]
        candidates = Span(lo, hi.minimum(first).where(is_covered, hi), width=span.width)
        return _Plan(scored, candidates, slots.where(slots < hi[..., None], -1).int()[:, None], log_weight)

    return layout.once(("plan", recent, count), draw)


def below_break_even(ops: Primitives, q: Tensor, keys: Keys, step: Step, recent: int) -> list[Partial]:
    """For the tokens that picked nothing, attention over all but the `recent` keys."""
    k, v, layout, _ = keys
    if not step.approximate or (is_dense := _dense_tokens(layout, step)) is None:
        return []
    older = layout.span(skip=recent)
    return [ops.band(q, k, v, layout.once(("dense older", recent), lambda: Span(older.lo, older.hi * is_dense)))]


def read_picks(
    ops: Primitives, q: Tensor, keys: Keys, step: Step, picks: Tensor, left_out: int, recent: int
) -> list[Partial]:
    """Attention over `top_keys` that left out the newest `left_out` keys, and over the newest `recent` of those."""
    (k, v, layout, _), count = keys, picks.shape[3]
    plan = _plan(layout, step, left_out, count)
    n_best = count - plan.sample.shape[3]

    def near() -> Span:
        whole, is_dense = layout.span(), _dense_tokens(layout, step)
        lo = torch.maximum(whole.lo, whole.hi - min(recent, layout.n_slots))
        return Span(lo if is_dense is None else whole.lo.where(is_dense, lo), whole.hi)

    def newest() -> Tensor:  # those before the document are outside the span
        return (layout.stop[:, None, :, None] + torch.arange(-min(recent, layout.n_slots), 0, device=q.device)).int()

    if ops.reads_codes:
        return [ops.picked(q, k, v, layout.once(("near", recent), near), Picks(picks, n_best, plan.log_weight))]
    ids = torch.cat([picks[..., :n_best], layout.once(("newest", recent), newest).expand(*picks.shape[:3], -1)], 3)
    parts = [ops.blocks(q, k, v, layout.span(), Blocks(ids, 1)), *below_break_even(ops, q, keys, step, recent)]
    if n_best < count:
        out, lse = ops.blocks(q, k, v, layout.span(), Blocks(picks[..., n_best:], 1))
        parts.append(Partial(out, lse + plan.log_weight))
    return parts
