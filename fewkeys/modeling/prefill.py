"""How `nsa` and `memory_sparse` read a long prompt under `strict_budget=False`, in place of their per-query picks."""

from torch import Tensor

from ..cache.window import Keys
from ..configuration.base import STRICT_UP_TO
from ..ops.prefill import Sampling, sampled_attention
from .attention import Step
from .decode import smallest_budget


def prompt_attention(q: Tensor, keys: Keys, step: Step) -> Tensor:
    """Dense attention, or on a CPU under `strict_budget=False` an estimate of it. See ops/prefill.py.

    Elsewhere no sparse way has been measured to beat the fused dense kernels.
    """
    (k, v, layout, _), ops, prefill = keys, step.primitives(q), step.prefill
    if prefill is None or step.approximate:
        return ops.window(q, k, v, layout)
    threshold = step.setting("prefill_threshold") if q.is_cpu else 0
    first = max(STRICT_UP_TO, smallest_budget(step))  # a budget that covers the context stays exact
    first_head = 0 if step.shard is None else step.shard.rank * k.shape[1]
    sampling = Sampling(threshold, first, prefill.after_prompt(step.layout.live.shape[1]), step.layer_idx, first_head)
    out, n_read = sampled_attention(ops, q, k, v, layout, sampling)
    prefill.count(n_read, layout.live.expand(len(q), -1).sum())
    return out
