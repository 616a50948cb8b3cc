"""A sparse back end's forward and backward, as one autograd function."""

from typing import Any

import torch
from torch import Tensor

from .backends import Backend, load_backend
from .modes import first_order_only, refuse_transforms
from .types import EMPTY, AttentionParams, Blocks, Partial


class _Attend(torch.autograd.Function):
    """Saves the output and log-sum-exp; the backward recomputes the scores from them."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, backend: Backend
    ) -> tuple[Tensor, Tensor]:
        out, lse = backend.attend(q, k, v, params)
        # Saved rather than kept on ctx, so that gradient checkpointing frees the lists too.
        lists = [None if blocks is None else blocks.ids for blocks in (params.only, params.skip)]
        ctx.save_for_backward(q, k, v, out, lse, *lists)
        ctx.sizes = [blocks and blocks.size for blocks in (params.only, params.skip)]
        ctx.params, ctx.backend = params._replace(only=None, skip=None), backend
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        refuse_transforms(d_out, d_lse)
        q, k, v, out, lse, *lists = ctx.saved_tensors
        only, skip = (size and Blocks(ids, size) for ids, size in zip(lists, ctx.sizes, strict=True))
        with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
            lse = torch.where(lse > EMPTY / 2, lse, -EMPTY)  # exp(logit - lse) is then 0 for a query that saw nothing
            grads = ctx.backend.attend_backward(
                q, k, v, ctx.params._replace(only=only, skip=skip), Partial(out, lse), Partial(d_out, d_lse)
            )
        return *first_order_only(grads, (q, k, v, d_out, d_lse)), None, None


@torch.compiler.disable
def attend_with_grad(backend: str, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Partial:
    seed = int(torch.randint(2**62, ())) if params.dropout else 0
    return Partial(*_Attend.apply(q, k, v, params._replace(seed=seed), load_backend(backend)))
