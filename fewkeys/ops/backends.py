"""Choosing a back end, and importing it on first use."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .cpu.support import llvm_obstacle
from .tiled.attention import attend_tiled, attend_tiled_backward
from .tiled.sampled import attend_sampled_tiled, probe_tiled
from .tiled.selection import select_tiled
from .triton.support import triton_obstacle
from .types import AttentionParams, Partial, Picks, Probes, ScoringHeads, Span, TopK

_KERNEL_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_KERNEL_MAX_HEAD_SIZE = 256
# A toy model on a short input would wait longer for the compiler than for its attention.
_LLVM_FROM_KEYS, _LLVM_FROM_WIDTH = 256, 256


class Backend(NamedTuple):
    attend: Callable[[Tensor, Tensor, Tensor, AttentionParams], Partial]
    # q, k, v, the parameters, the forward's result and its gradient -> the gradients of q, k and v
    attend_backward: Callable[
        [Tensor, Tensor, Tensor, AttentionParams, Partial, Partial], tuple[Tensor, Tensor, Tensor]
    ]
    select: Callable[[list[ScoringHeads], TopK, float], Tensor]
    # For ops/prefill.py on a CPU. Triton's kernels for it take whole `Tiles`, so that nothing waits for the device.
    probe: Callable[[Probes, Tensor, float], tuple[Tensor, Tensor]] = probe_tiled
    attend_sampled: Callable[[Tensor, Tensor, Tensor, Tensor, float], Partial] = attend_sampled_tiled
    approximate_select: Callable[[ScoringHeads, Tensor, TopK, Tensor, float], Tensor] | None = None
    attend_picked: Callable[[Tensor, Tensor, Tensor, Span, Picks, float], Partial] | None = None
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = torch.nn.functional.linear
    quantize_step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] | None = None


@functools.cache
def load_backend(name: str) -> Backend:
    if name in ("tiled", "eager"):
        return Backend(attend_tiled, attend_tiled_backward, select_tiled)
    if name == "llvm":
        from .cpu.approximate_selection import approximate_select_llvm
        from .cpu.attention import attend_llvm, attend_llvm_backward, attend_picked_llvm, attend_sampled_llvm
        from .cpu.linear import linear_llvm
        from .cpu.norm import rms_norm_llvm
        from .cpu.probe import probe_llvm
        from .cpu.quantization import quantize_step_llvm
        from .cpu.selection import select_llvm

        own = probe_llvm, attend_sampled_llvm, approximate_select_llvm, attend_picked_llvm, linear_llvm
        return Backend(attend_llvm, attend_llvm_backward, select_llvm, *own, quantize_step_llvm, rms_norm_llvm)
    from .triton.attention import attend_triton, attend_triton_backward
    from .triton.selection import select_triton

    return Backend(attend_triton, attend_triton_backward, select_triton)


@torch.compiler.assume_constant_result  # so that torch.compile runs the checks and does not trace them
def _device_obstacle(name: str, device: torch.device) -> str | None:
    if name == "triton":
        return triton_obstacle(device)
    return llvm_obstacle() if device.type == "cpu" else f"the kernels need CPU tensors, and these are on {device}"


def _obstacle(name: str, q: Tensor, dropout: float) -> str | None:
    """Why the "triton" or "llvm" kernels cannot run."""
    if q.dtype not in _KERNEL_TYPES:
        return f"the kernels take bfloat16, float16 and float32, not {q.dtype}"
    if q.shape[-1] > _KERNEL_MAX_HEAD_SIZE:
        return f"the kernels take head sizes up to {_KERNEL_MAX_HEAD_SIZE}, not {q.shape[-1]}"
    if dropout:
        return "the kernels have no attention_dropout"
    return _device_obstacle(name, q.device)


def resolve_backend(name: str, q: Tensor, dropout: float, n_keys: int) -> str:
    """The back end that will run. One that is asked for by name runs or raises."""
    if name == "auto":
        kernels = "triton" if q.is_cuda else "llvm"
        worthwhile = q.is_cuda or n_keys >= _LLVM_FROM_KEYS or q.shape[1] * q.shape[3] >= _LLVM_FROM_WIDTH
        return kernels if worthwhile and _obstacle(kernels, q, dropout) is None else "tiled"
    if name in ("triton", "llvm") and (obstacle := _obstacle(name, q, dropout)):
        raise ValueError(f'attention_backend="{name}" cannot run: {obstacle}. Use "auto" or "tiled".')
    return name
