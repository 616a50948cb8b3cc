"""How `nsa` and `memory_sparse` read a long prompt under `strict_budget=False`, in place of their per-query picks."""

import torch
from torch import Tensor

from ..cache.window import Keys
from ..configuration.base import STRICT_UP_TO
from ..ops.prefill import Sampling, sampled_attention
from ..ops.primitives import Primitives
from ..ops.quantization import is_quantized
from .attention import Step
from .decode import smallest_budget

# Up to here fused dense attention is faster on an H100, and elsewhere no GPU has been measured.
GPU_DENSE_BELOW = 16384


def _sampling_pays_on_gpu(ops: Primitives, k: Tensor) -> bool:
    """For 16-bit keys on the H100's architecture, with the head sizes that were measured."""
    is_measured = k.is_cuda and k.element_size() == 2 and k.shape[3] in (64, 128) and not is_quantized(k)
    return is_measured and ops.backend == "triton" and torch.cuda.get_device_capability(k.device) == (9, 0)


def prompt_attention(q: Tensor, keys: Keys, step: Step) -> Tensor:
    """Dense attention, or under `strict_budget=False` an estimate of it where that is faster. See ops/prefill.py."""
    (k, v, layout, _), ops, prefill = keys, step.primitives(q), step.prefill
    if prefill is None or step.approximate:
        return ops.window(q, k, v, layout)
    threshold = step.setting("prefill_threshold") if q.is_cpu or _sampling_pays_on_gpu(ops, k) else 0
    # A budget that covers the context stays exact.
    first = max(STRICT_UP_TO if q.is_cpu else GPU_DENSE_BELOW, smallest_budget(step))
    first_head = 0 if step.shard is None else step.shard.rank * k.shape[1]
    sampling = Sampling(threshold, first, prefill.after_prompt(step.layout.live.shape[1]), step.layer_idx, first_head)
    out, n_read = sampled_attention(ops, q, k, v, layout, sampling)
    prefill.count(n_read, layout.live.expand(len(q), -1).sum())
    return out
