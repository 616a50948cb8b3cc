"""The backbone's small parts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from ..configuration.base import FewKeysConfig
from ..ops.modes import is_transformed
from .linear import FastLinear
from .norm import fused_rms_norm

Initializer = Callable[[Tensor], object]
_CPU_CHUNK, _GPU_CHUNK = 2**10, 2**16  # tokens
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")


def initialized(linear: nn.Linear, initializer: Initializer) -> nn.Linear:
    """Gives a layer's weight a starting value other than the usual one, whenever a checkpoint has none."""
    linear.initializer = initializer  # type: ignore[assignment]
    initializer(linear.weight)
    return linear


def in_chunks(per_token: Callable[[Tensor], Tensor], x: Tensor, *called: nn.Module) -> Tensor:
    """`per_token(x)`, shaped like x (..., d). In inference, chunks keep temporaries small, and on a CPU in cache.

    If anyone can see the inputs of the modules that it calls, they get the whole of x.
    """
    size = _CPU_CHUNK if x.is_cpu else _GPU_CHUNK
    is_small = x.numel() <= size * x.shape[-1]
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or is_small or any(map(_is_observed, called)):
        return per_token(x)
    tokens, out = x.flatten(0, -2)[None], None
    for first in range(0, tokens.shape[1], size):
        chunk = per_token(tokens[:, first : first + size])
        out = chunk.new_empty(tokens.shape) if out is None else out
        out[:, first : first + size] = chunk
    assert out is not None
    return out.view(x.shape)


def _is_observed(module: nn.Module) -> bool:
    """Whether it has a hook or a patched forward, or is or holds an adapter, a quantised layer or the like."""
    every_module = nn.modules.module
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return True
    for part in module.modules():
        is_plain = type(part) in (MLP, RMSNorm, nn.Linear, FastLinear) or type(part).__module__.endswith(_ACTIVATIONS)
        has_plain_weights = all(type(weight) is nn.Parameter for weight in part.parameters(recurse=False))
        hooks = part._forward_hooks or part._forward_pre_hooks
        if hooks or "forward" in vars(part) or not (is_plain and has_plain_weights):
            return True
    return False


class Learned(nn.Module):
    """A bare parameter. It is a module so that PEFT's `modules_to_save` can reach it."""

    def __init__(self, *shape: int, initializer: Initializer) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.initializer = initializer
        initializer(self.weight)

    def forward(self, like: Tensor) -> Tensor:
        return self.weight.to(like.dtype, copy=True)  # a copy outlives offloading and resharding


class RMSNorm(nn.Module):
    in_generate = False  # on the CPU kernels; see modeling/linear.py

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and x.dtype == self.weight.dtype:  # one fused kernel
            return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)
        if self.in_generate and (out := fused_rms_norm(x, self.weight, self.eps)) is not None:
            return out
        if x.is_cpu and x.requires_grad and not is_transformed(x):  # autograd would keep float32 copies of x
            normed = checkpoint(
                F.rms_norm, x, x.shape[-1:], eps=self.eps, use_reentrant=False, preserve_rng_state=False
            )
            return self.weight * normed
        return self.weight * F.rms_norm(x, x.shape[-1:], eps=self.eps)


class MLP(nn.Module):
    def __init__(self, config: FewKeysConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        assert inner is not None
        self.gate_proj = nn.Linear(width, inner, config.mlp_bias)
        self.up_proj = nn.Linear(width, inner, config.mlp_bias)
        self.down_proj = nn.Linear(inner, width, config.mlp_bias)
        self.act_fn = ACT2FN[config.hidden_act]

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
