"""Counts what one decode step of `generate` asks of a device."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_WAITS = ("_local_scalar_dense", "equal", "nonzero", "is_nonzero")
_FREE = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh")


class Launches(TorchDispatchMode):
    """The operators that run on the device, by name, and under "wait" how often the host reads a result."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        from_device = any(torch.is_tensor(x) and not x.is_cpu for x in args)
        to_host = torch.is_tensor(result) and result.is_cpu
        if from_device and (name in _WAITS or to_host):
            self.counts["wait"] += 1
        elif not (op.is_view or name in _FREE or to_host):
            self.counts[name] += 1
        return result


def per_step(model, tokens, mask, n_steps=4):
    def count(n_tokens):
        with Launches() as launches:
            model.generate(tokens, attention_mask=mask, min_new_tokens=n_tokens, max_new_tokens=n_tokens)
        return launches.counts

    return Counter({name: n / n_steps for name, n in (count(2 + n_steps) - count(2)).items()})
