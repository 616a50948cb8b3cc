"""How `nsa` and `memory_sparse` read a long prompt under `strict_budget=False`, in place of their per-query picks."""

import math

from torch import Tensor

from ..cache.window import Keys
from ..configuration.base import STRICT_UP_TO
from ..ops.prefill import Sampling, sampled_attention
from ..ops.primitives import Primitives
from .attention import Step
from .decode import smallest_budget

# A GPU samples keys where a document has this many logits in one layer, over all heads. Few don't repay the launches.
# `make test-gpu` times both ways, and no GPU has run that yet.
GPU_PROMPT_BREAK_EVEN = math.inf
_GPU_DENSE_BELOW = 8192  # earlier tiles would draw most of their keys


def where_it_pays(sampling: Sampling, ops: Primitives, q: Tensor, break_even: float) -> Sampling:
    """On an accelerator, leaves to fused dense attention what the Triton kernels would not read faster."""
    if q.is_cpu:
        return sampling
    if break_even == math.inf or ops.backend != "triton" or q.element_size() != 2:
        return sampling._replace(threshold=0)
    dense_below = max(sampling.dense_below, _GPU_DENSE_BELOW)
    return sampling._replace(dense_below=dense_below, fewest_logits=int(break_even) // q.shape[1])


def prompt_attention(q: Tensor, keys: Keys, step: Step) -> Tensor:
    """Dense attention, or under `strict_budget=False` an estimate of it where that is faster. See ops/prefill.py."""
    (k, v, layout, _), ops, prefill = keys, step.primitives(q), step.prefill
    if prefill is None or step.approximate:
        return ops.window(q, k, v, layout)
    threshold = step.setting("prefill_threshold")
    first = max(STRICT_UP_TO, smallest_budget(step))  # a budget that covers the context stays exact
    first_head = 0 if step.shard is None else step.shard.rank * k.shape[1]
    sampling = Sampling(threshold, first, prefill.after_prompt(step.layout.live.shape[1]), step.layer_idx, first_head)
    out, n_read = sampled_attention(ops, q, k, v, layout, where_it_pays(sampling, ops, q, GPU_PROMPT_BREAK_EVEN))
    prefill.count(n_read, layout.live.expand(len(q), -1).sum())
    return out
