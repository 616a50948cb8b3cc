"""The loss that teaches a student its teacher's next-token distribution (Hinton et al., arXiv 1503.02531)."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..ops.modes import first_order_only, is_transformed
from ..ops.types import accumulation_dtype
from .losses import token_chunks

_CPU_CHUNK, _GPU_CHUNK = 2**18, 2**26  # logits at a time: on a CPU, their float32 copies stay in its cache
_FIRST_ORDER_ONLY = (
    "distillation_loss supports no second derivative, forward-mode AD or torch.func. Use torch.nn.functional.kl_div."
)


def distillation_loss(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """KL(teacher || student) in nats, summed over the tokens of logits (..., vocabulary)."""
    return token_divergences(student_logits.flatten(0, -2), teacher_logits.detach().flatten(0, -2)).sum()


@torch.no_grad()
def hidden_divergence(model: PreTrainedModel, student: Tensor, teacher: Tensor) -> float:
    """The mean KL(teacher || student) between what `model.lm_head` predicts from two final hidden states (..., H)."""
    chunks = token_chunks(model, student.flatten(0, -2), teacher.flatten(0, -2))
    return float(torch.cat([token_divergences(*map(model.lm_head, chunk)) for chunk in chunks]).mean())


def token_divergences(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """(n, vocabulary) twice -> (n,): KL(teacher || student)."""
    if is_transformed(student_logits):
        raise NotImplementedError(_FIRST_ORDER_ONLY)
    return _Divergence.apply(student_logits, teacher_logits)


class _Divergence(torch.autograd.Function):
    """Keeps one tensor like the logits, where autograd keeps three in float32."""

    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor) -> Tensor:
        dtype = accumulation_dtype(student.dtype)
        divergence = student.new_empty(len(student), dtype=dtype)
        gradient = torch.empty_like(student) if ctx.needs_input_grad[0] else None
        n_rows = max((_CPU_CHUNK if student.is_cpu else _GPU_CHUNK) // student.shape[1], 1)
        for first in range(0, len(student), n_rows):
            rows = slice(first, first + n_rows)
            log_q, log_p = student[rows].log_softmax(1, dtype), teacher[rows].log_softmax(1, dtype)
            p = log_p.exp()
            divergence[rows] = log_p.clamp_(min=torch.finfo(dtype).min).sub_(log_q).mul_(p).sum(1)
            if gradient is not None:
                gradient[rows] = log_q.exp_().sub_(p)
        ctx.save_for_backward(gradient, divergence)
        return divergence

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradient, divergence = ctx.saved_tensors
        return first_order_only((gradient * grad[:, None].to(gradient.dtype), None), (divergence,), _FIRST_ORDER_ONLY)
