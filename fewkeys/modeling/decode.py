"""How `nsa` and `memory_sparse` pick a new token's keys under `strict_budget=False`, once the context is long.

On a CPU they rank every single key by a quantised copy, which chooses as well as the keys themselves.
"""

import math

import torch
from torch import Tensor

from ..cache.window import Keys
from ..configuration.base import STRICT_UP_TO
from ..ops.layout import Layout
from ..ops.primitives import Primitives
from ..ops.types import Blocks, Partial, ScoringHeads, TopK
from .attention import Step

# By kind of cache, the `skipped_elements` from which a step on a GPU is sparse. A static cache replays its launches,
# so it breaks even sooner. `make test-gpu` prints what to set, and no GPU has run that yet.
GPU_BREAK_EVEN = {"default": math.inf, "static": math.inf}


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
    return step.layout.once("smallest budget", lambda: min(map(step.config.budget, step.config.sparse_layers)))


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
    """(B, lists, T, count): the keys before the `recent` ones to which each list's heads give most probability."""
    k, _, layout, _ = keys
    best = TopK(layout.span(skip=recent), count, lists)
    return ops.approximate_select(ScoringHeads(q, k, layout.span()), step.cache.key_codes(k, ops.reads_codes), best)


def picked_and_recent(ops: Primitives, q: Tensor, keys: Keys, picks: Tensor, recent: int) -> Partial:
    """Attention over the picks and the newest keys, which must not overlap, in one call."""
    k, v, layout, _ = keys

    def newest() -> Tensor:  # those before the document are outside the span
        return (layout.stop[:, None, :, None] + torch.arange(-min(recent, layout.n_slots), 0, device=q.device)).int()

    ids = torch.cat([picks, layout.once(("newest", recent), newest).expand(*picks.shape[:3], -1)], 3)
    return ops.blocks(q, k, v, layout.span(), Blocks(ids, 1))
