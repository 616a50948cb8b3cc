"""The modes of PyTorch that a kernel cannot follow: higher derivatives, forward mode, torch.func and export.

A kernel reads raw memory, so each of these would go wrong silently if it were not refused.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

USE_EAGER = 'Use attn_implementation="eager" (for a stock model, after fewkeys.convert), which runs on plain autograd.'


def is_transformed(*tensors: Tensor) -> bool:
    """Whether a torch.func transform is active, or a tensor has a forward-mode tangent or is a batch of gradients."""
    if torch._C._are_functorch_transforms_active():
        return True
    if torch.compiler.is_compiling():
        return False
    return any(torch._C._functorch.is_legacy_batchedtensor(x) or unpack_dual(x).tangent is not None for x in tensors)


def refuse_transforms(*tensors: Tensor) -> None:
    if is_transformed(*tensors):
        raise NotImplementedError(
            f"The fast attention back ends support no forward-mode AD, torch.func or batched gradients. {USE_EAGER}"
        )


def refuse_vmap(*tensors: Tensor | None) -> None:
    """For masks, positions and routes, which the host must be able to read."""
    functorch: Any = torch._C._functorch
    for x in tensors if is_transformed() else ():
        while x is not None and functorch.is_functorch_wrapped_tensor(x):
            if functorch.is_batchedtensor(x):
                raise NotImplementedError(
                    "torch.vmap cannot map over masks, positions or MoSRAH's routes. Pass the rows as one batch."
                )
            x = functorch.get_unwrapped(x)


class RaiseInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, grad: Tensor, *sources: Tensor) -> Tensor:
        ctx.message = message
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> NoReturn:
        raise NotImplementedError(ctx.message)


def first_order_only(
    grads: Sequence[Tensor | None],
    sources: Sequence[Tensor] = (),
    message: str = f"The fast attention back ends have no second derivative. {USE_EAGER}",
) -> tuple[Tensor | None, ...]:
    """A backward's results, which raise if they are differentiated with respect to anything that leads to `sources`.

    torch's `once_differentiable` hangs its error outside the graph, where `autograd.grad` never comes, so that a
    Hessian-vector product just lacks a term.
    """
    if not torch.is_grad_enabled():  # in a backward, only create_graph=True enables it
        return tuple(grads)
    return tuple(None if grad is None else RaiseInBackward.apply(message, grad, *sources) for grad in grads)


@torch.compiler.assume_constant_result  # traced, `is_exporting` is true under torch.compile too in some releases
def _is_recorded() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def refuse_export() -> None:
    if _is_recorded():
        raise NotImplementedError(
            "fewkeys attention does not support torch.export or ONNX export: the graph would hold the example's "
            "padding and length. Use torch.compile, or save_pretrained."
        )
