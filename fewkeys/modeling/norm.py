"""RMS normalisation in one or two launches, for the length of a call of `generate`.

transformers' takes eight, and those of a layer's two norms are over a third of what a decode step asks of the host.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.backends import load_backend
from ..ops.cpu.support import llvm_obstacle

_NARROW = (torch.bfloat16, torch.float16)
_NARROWEST = 256  # a smaller model would wait longer for the compiler than for its norms


def fused_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    """Llama's norm, with its roundings and up to the order of one sum. None where there is no faster way."""
    if x.dtype not in _NARROW or x.dtype is not weight.dtype or type(weight) is not nn.Parameter:
        return None
    if type(x) is not Tensor or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    if x.is_cuda:
        return None if torch.is_autocast_enabled("cuda") else weight * F.rms_norm(x, x.shape[-1:], eps=eps)
    width = x.shape[-1]
    if not (x.is_cpu and weight.is_cpu and weight.shape == (width,) and width >= _NARROWEST and width % 16 == 0):
        return None
    return None if llvm_obstacle() else load_backend("llvm").rms_norm(x, weight, eps)  # type: ignore[misc]


class _Fused:
    """Comes before the norm's own class."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        out = fused_rms_norm(hidden_states, self.weight, self.variance_epsilon)
        return super().forward(hidden_states) if out is None else out  # type: ignore[misc]


def _instructions(forward: Any) -> tuple[object, ...] | None:
    code = getattr(forward, "__code__", None)
    return code and (code.co_code, code.co_consts, code.co_names, code.co_varnames)


def fused_class(cls: Any) -> type | None:
    """For a class whose forward is that of Llama's norm, instruction for instruction, a faster subclass."""
    return _fused_class(cls, cls.forward) if "norm" in cls.__name__.lower() else None


@functools.cache
def _fused_class(cls: type, forward: Any) -> type | None:
    """By the forward too, since a class may be patched between two calls."""
    from transformers.models.llama import modeling_llama

    llamas = modeling_llama.LlamaRMSNorm.forward
    is_unpatched = getattr(llamas, "__globals__", None) is vars(modeling_llama)
    if not is_unpatched or _instructions(forward) != _instructions(llamas):
        return None
    return type(cls.__name__, (_Fused, cls), {"__module__": cls.__module__, "plain_class": cls})
