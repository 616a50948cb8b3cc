"""How `nsa` and `memory_sparse` read a long prompt under `strict_budget=False`, in place of their per-query picks."""

import torch
from torch import Tensor

from ..cache.window import Keys
from ..configuration.base import STRICT_UP_TO
from ..ops.prefill import Sampling, sampled_attention
from ..ops.primitives import Primitives
from .attention import Step
from .decode import smallest_budget

# On an H100, fused dense attention is faster for a document's first tokens, and where a layer has too few logits to
# hide our launches.
_GPU_DENSE_BELOW, _GPU_FEWEST_LOGITS = 8192, 2**31


def _sampling_pays_on_gpu(ops: Primitives, k: Tensor) -> bool:
    """Only where that was measured: on the H100's architecture, for 16-bit heads of the usual sizes."""
    is_measured = k.is_cuda and k.element_size() == 2 and k.shape[3] in (64, 128)
    return is_measured and ops.backend == "triton" and torch.cuda.get_device_capability(k.device) == (9, 0)


def where_it_pays(sampling: Sampling, ops: Primitives, q: Tensor, k: Tensor) -> Sampling:
    if q.is_cpu:
        return sampling
    if not _sampling_pays_on_gpu(ops, k):
        return sampling._replace(threshold=0)
    dense_below = max(sampling.dense_below, _GPU_DENSE_BELOW)
    return sampling._replace(dense_below=dense_below, fewest_logits=_GPU_FEWEST_LOGITS // q.shape[1])


def prompt_attention(q: Tensor, keys: Keys, step: Step) -> Tensor:
    """Dense attention, or under `strict_budget=False` an estimate of it where that is faster. See ops/prefill.py."""
    (k, v, layout, _), ops, prefill = keys, step.primitives(q), step.prefill
    if prefill is None or step.approximate:
        return ops.window(q, k, v, layout)
    threshold = step.setting("prefill_threshold")
    first = max(STRICT_UP_TO, smallest_budget(step))  # a budget that covers the context stays exact
    first_head = 0 if step.shard is None else step.shard.rank * k.shape[1]
    sampling = Sampling(threshold, first, prefill.after_prompt(step.layout.live.shape[1]), step.layer_idx, first_head)
    out, n_read = sampled_attention(ops, q, k, v, layout, where_it_pays(sampling, ops, q, k))
    prefill.count(n_read, layout.live.expand(len(q), -1).sum())
    return out
