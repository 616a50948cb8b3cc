"""Weighted sums of whole head vectors, each in one pass over memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..modes import first_order_only, refuse_transforms
from .launch import cdiv, head_sizes, token_major
from .tile_math import load_vectors, store_vectors


@triton.jit(do_not_specialize=["n_vectors"])
def _mix_kernel(
    inputs: tl.tuple, weights_at: tl.tensor, out_at: tl.tensor, n_vectors: tl.tensor,
    D: tl.constexpr, PADDED_D: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """out (n_vectors, D) = the sum over n of weights[:, n] * inputs[n]."""
    vector_ids = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid, out = vector_ids < n_vectors, tl.zeros([ROWS, PADDED_D], tl.float32)
    for n in tl.static_range(len(inputs)):
        weight = tl.load(weights_at + vector_ids * len(inputs) + n, valid, other=0.0)
        out += load_vectors(inputs[n] + vector_ids * D, valid, D, PADDED_D).to(tl.float32) * weight[:, None]
    store_vectors(out_at + vector_ids * D, out, valid, D)


@triton.jit(do_not_specialize=["n_vectors"])
def _dots_kernel(
    inputs: tl.tuple, grad_at: tl.tensor, dots_at: tl.tensor, weights_at: tl.tensor, scaled: tl.tuple,
    n_vectors: tl.tensor,
    D: tl.constexpr, PADDED_D: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """dots[:, n] = grad . inputs[n] for (n_vectors, D) tensors and, given weights, scaled[n] = weights[:, n] * grad."""
    vector_ids = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid = vector_ids < n_vectors
    grad = load_vectors(grad_at + vector_ids * D, valid, D, PADDED_D).to(tl.float32)
    for n in tl.static_range(len(inputs)):
        vectors = load_vectors(inputs[n] + vector_ids * D, valid, D, PADDED_D).to(tl.float32)
        tl.store(dots_at + vector_ids * len(inputs) + n, tl.sum(grad * vectors, 1), valid)
        if weights_at is not None:
            weight = tl.load(weights_at + vector_ids * len(inputs) + n, valid, other=0.0)
            store_vectors(scaled[n] + vector_ids * D, grad * weight[:, None], valid, D)


def _launch(kernel: Any, like: Tensor, *arguments: object) -> None:
    sizes, n_vectors = head_sizes(like), like.shape[:3].numel()
    rows = 2048 // sizes["PADDED_D"]
    with torch.cuda.device_of(like):
        kernel[(cdiv(n_vectors, rows),)](*arguments, n_vectors, ROWS=rows, **sizes)


def vector_dots(a: Tensor, b: Tensor) -> Tensor:
    """(a * b).sum(-1) in float32, for contiguous 4-D tensors."""
    dots = a.new_empty(a.shape[:3], dtype=torch.float32)
    _launch(_dots_kernel, a, (a,), b, dots, None, None)
    return dots


def _mix(weights: Tensor, *inputs: Tensor) -> Tensor:
    out = torch.empty_like(inputs[0])
    _launch(_mix_kernel, out, inputs, weights, out)
    return out


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(weights, *inputs)
        return _mix(weights, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_transforms(grad)
        weights, *inputs = ctx.saved_tensors
        d_weights, d_inputs = torch.empty_like(weights), tuple(torch.empty_like(x) for x in inputs)
        _launch(_dots_kernel, grad, tuple(inputs), grad.contiguous(), d_weights, weights, d_inputs)
        return first_order_only((d_weights, *d_inputs), (grad, weights, *inputs))


def mix_triton(outputs: list[Tensor], weights: Tensor) -> Tensor:
    refuse_transforms(weights, *outputs)
    weights = weights.float().expand(-1, *outputs[0].shape[:3]).permute(1, 3, 2, 0).contiguous()
    mix = _Mix.apply if torch.is_grad_enabled() else _mix
    return mix(weights, *map(token_major, outputs)).transpose(1, 2)
