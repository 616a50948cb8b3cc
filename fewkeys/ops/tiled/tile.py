"""Attention within one dense tile: q is (A, U, G, t, D), k and v are (A, U, n, D), and a mask is (A, U, t, n).

A and U are batch dimensions, and a group's G heads share keys and mask. A row that is masked throughout gets a
log-sum-exp near EMPTY and an arbitrary finite output.
"""

import math

import torch
from torch import Tensor

from ..quantization import dequantize
from ..types import EMPTY, AttentionParams, Partial, accumulation_dtype

_FUSED_FROM_KEYS = 96  # below this, two matrix products beat PyTorch's fused CPU kernel


def keys_at_once(k: Tensor) -> int:
    """How many of k (B, Hkv, N, D) to convert to another type at a time."""
    return max((2**19 if k.is_cpu else 2**25) // (k.numel() // k.shape[2]), 256)


class Tiles:
    """The tiles of one call. Forward and backward visit them in the same order, and so draw the same dropout."""

    def __init__(self, params: AttentionParams, device: torch.device) -> None:
        self.scale, self.dropout = params.scale, params.dropout
        self.generator = torch.Generator(device).manual_seed(params.seed) if params.dropout else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Partial:
        k, v = dequantize(k, q.dtype), dequantize(v, q.dtype)
        if q.device.type == "cpu" and not self.dropout and k.shape[2] >= _FUSED_FROM_KEYS:
            bias = None if visible is None else _bias(visible, q).expand(-1, -1, *q.shape[2:4], -1).flatten(2, 3)
            out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q.flatten(2, 3), k, v, attn_mask=bias, scale=self.scale
            )
            if not _leaked(lse, visible):
                return Partial(out.unflatten(2, q.shape[2:4]), lse.unflatten(2, q.shape[2:4]))
        logits = self._logits(q, k, visible)
        weights = logits.softmax(-1)
        lse = logits.amax(-1) - weights.amax(-1).log_()
        if self.dropout:
            weights *= self._kept(weights)
        return Partial((weights.flatten(2, 3) @ v.to(weights.dtype)).view(q.shape), lse)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, d_out: Tensor, lse: Tensor, delta: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The tile's terms of dq, dk and dv. `lse` and `delta` are (A, U, G, t), over all of each query's keys."""
        q, k, v, d_out = (x.to(lse.dtype) for x in (q, k, v, d_out))
        # The floor keeps exp off its slow path for underflow; the mask then makes the zeros exact.
        weights = self._logits(q, k, None).sub_(lse[..., None]).clamp_(-80, 0).exp_()
        if visible is not None:
            weights *= visible[:, :, None]
        weights, d_out = weights.flatten(2, 3), d_out.flatten(2, 3)
        d_logits, dropped = d_out @ v.mT, weights
        if self.dropout:
            kept = self._kept(weights)
            d_logits, dropped = d_logits.mul_(kept), weights * kept
        d_v = dropped.mT @ d_out
        d_logits.sub_(delta.flatten(2, 3)[..., None]).mul_(weights)
        return (d_logits @ k).mul_(self.scale).view(q.shape), (d_logits.mT @ q.flatten(2, 3)).mul_(self.scale), d_v

    def _logits(self, q: Tensor, k: Tensor, visible: Tensor | None) -> Tensor:
        dtype = accumulation_dtype(q.dtype)
        logits = (q.flatten(2, 3).to(dtype) @ k.to(dtype).mT).unflatten(2, q.shape[2:4])
        if visible is None:
            return logits.mul_(self.scale)
        if not q.is_cpu or _leaked(logits, visible):
            return logits.mul_(self.scale).masked_fill_(~visible[:, :, None], EMPTY)
        return torch.add(_bias(visible, q), logits, alpha=self.scale, out=logits)  # faster than a fill on a CPU

    def _kept(self, weights: Tensor) -> Tensor:
        kept = weights.new_empty(weights.shape).bernoulli_(1 - self.dropout, generator=self.generator)
        return kept.div_(1 - self.dropout)


def _leaked(x: Tensor, visible: Tensor | None) -> bool:
    """Whether x may hold a masked key's inf or NaN, which an additive mask does not remove."""
    return visible is not None and not math.isfinite(x.sum())


def _bias(visible: Tensor, q: Tensor) -> Tensor:
    return visible[:, :, None].view(torch.uint8).to(accumulation_dtype(q.dtype)).sub_(1).mul_(-EMPTY)
