"""How `nsa` and `memory_sparse` read a long prompt under `strict_budget=False`, in place of their per-query picks."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..cache.window import Keys
from ..configuration.base import STRICT_UP_TO
from ..ops.layout import Layout
from ..ops.prefill import Sampling, sampled_attention
from .attention import Step


def with_fast_prefill(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a mechanism's attention. Documents of more than STRICT_UP_TO tokens take its dense path, which ends in
    `prompt_attention`. Shorter ones and drafts keep the per-query top-k, so a mixed batch runs `attend` twice.
    """

    @functools.wraps(attend)
    def attend_or_prefill(q: Tensor, keys: Keys, step: Step, *weights: Any) -> Tensor:
        layout, prefill = step.layout, step.prefill
        strict = step._replace(prefill=None)
        if prefill is None or step.dense or layout.n_slots + max(prefill.n_following) <= STRICT_UP_TO:
            return attend(q, keys, strict, *weights)
        out = attend(q, keys, step._replace(dense=True), *weights)
        is_strict = layout.once("strict tokens", lambda: _strict_tokens(layout, step))
        if is_strict is None:
            return out
        return attend(q, keys, strict, *weights).where(is_strict[:, None, -q.shape[2] :, None], out)

    return attend_or_prefill


def _strict_tokens(layout: Layout, step: Step) -> Tensor | None:
    """(B, T): drafts, and tokens in documents that are longer than the budget but not long. None if there are none."""
    assert step.prefill is not None
    start, stop = layout.start, layout.stop
    ends = stop.new_zeros(len(stop), layout.n_slots + 1).scatter_reduce_(1, start, stop, "amax").gather(1, start)
    lengths = ends - start + stop.new_tensor(step.prefill.n_following)[:, None] * (start == start[:, -1:])
    is_strict = layout.live & (lengths <= STRICT_UP_TO) & (lengths > _smallest_budget(step))
    is_strict[:, 1:] |= step.prefill.with_draft
    return is_strict if is_strict.any() else None


def _smallest_budget(step: Step) -> int:
    return step.layout.once("smallest budget", lambda: min(map(step.config.budget, step.config.sparse_layers)))


def prompt_attention(q: Tensor, keys: Keys, step: Step) -> Tensor:
    """Dense attention, or on a CPU under `strict_budget=False` an estimate of it. See ops/prefill.py.

    Elsewhere no sparse way has been measured to beat the fused dense kernels.
    """
    (k, v, layout, _), ops, prefill = keys, step.primitives(q), step.prefill
    if prefill is None:
        return ops.window(q, k, v, layout)
    threshold = step.setting("prefill_threshold") if q.is_cpu else 0
    first = max(STRICT_UP_TO, _smallest_budget(step))  # a budget that covers the context stays exact
    out, n_read = sampled_attention(
        ops, q, k, v, layout, Sampling(threshold, first, prefill.n_following, step.layer_idx)
    )
    prefill.count(n_read, layout.live.expand(len(q), -1).sum())
    return out
