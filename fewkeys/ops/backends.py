"""Choosing a back end, and calling the sparse ones from autograd and from compiled code."""

import functools
import importlib.util
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cpu.support import LLVM_OBSTACLE
from .tiled.attention import attend_tiled, attend_tiled_backward
from .tiled.selection import select_tiled
from .types import EMPTY, AttentionParams, Blocks, Partial, ScoringHeads, Span, TopK, accumulation_dtype

HAS_TRITON = importlib.util.find_spec("triton") is not None
_KERNEL_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_KERNEL_MAX_HEAD_SIZE = 256
_LLVM_FROM_KEYS = 256  # a shorter input would wait longer for the compiler than for its attention


class Backend(NamedTuple):
    attend: Callable[[Tensor, Tensor, Tensor, AttentionParams], Partial]
    # q, k, v, reading, the forward's result and its gradient -> the gradients of q, k and v
    attend_backward: Callable[
        [Tensor, Tensor, Tensor, AttentionParams, Partial, Partial], tuple[Tensor, Tensor, Tensor]
    ]
    select: Callable[[list[ScoringHeads], TopK, float], Tensor]


@functools.cache
def _load(name: str) -> Backend:
    if name == "tiled":
        return Backend(attend_tiled, attend_tiled_backward, select_tiled)
    if name == "llvm":
        from .cpu.attention import attend_llvm, attend_llvm_backward
        from .cpu.selection import select_llvm

        return Backend(attend_llvm, attend_llvm_backward, select_llvm)
    from .triton.attention import attend_triton, attend_triton_backward
    from .triton.selection import select_triton

    return Backend(attend_triton, attend_triton_backward, select_triton)


def _obstacle(name: str, q: Tensor, dropout: float) -> str | None:
    """Why the "triton" or "llvm" kernels cannot run."""
    if name == "triton" and not HAS_TRITON:
        return "Triton is not installed"
    if q.dtype not in _KERNEL_TYPES:
        return f"the kernels take bfloat16, float16 and float32, not {q.dtype}"
    if q.shape[-1] > _KERNEL_MAX_HEAD_SIZE:
        return f"the kernels take head sizes up to {_KERNEL_MAX_HEAD_SIZE}, not {q.shape[-1]}"
    if dropout:
        return "the kernels have no attention_dropout"
    if name == "llvm":
        return LLVM_OBSTACLE if q.is_cpu else f"the kernels need CPU tensors, and these are on {q.device}"
    if not q.is_cuda:
        from .triton.launch import INTERPRETED

        return None if INTERPRETED else f"the kernels need CUDA tensors, and these are on {q.device}"
    return None


def resolve_backend(name: str, q: Tensor, dropout: float, n_keys: int) -> str:
    """The back end that will run. One that is asked for by name runs or raises."""
    if name == "auto":
        kernels = "triton" if q.is_cuda else "llvm"
        usable = _obstacle(kernels, q, dropout) is None
        return kernels if usable and (q.is_cuda or n_keys >= _LLVM_FROM_KEYS) else "tiled"
    if name in ("triton", "llvm") and (obstacle := _obstacle(name, q, dropout)):
        raise ValueError(f'attention_backend="{name}" cannot run: {obstacle}. Use "auto" or "tiled".')
    return name


class _Attend(torch.autograd.Function):
    """Saves the output and log-sum-exp; the backward recomputes the scores from them."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, reading: AttentionParams, backend: Backend
    ) -> tuple[Tensor, Tensor]:
        out, lse = backend.attend(q, k, v, reading)
        # Saved rather than kept on ctx, so that gradient checkpointing frees the lists too.
        lists = [None if blocks is None else blocks.ids for blocks in (reading.only, reading.skip)]
        ctx.save_for_backward(q, k, v, out, lse, *lists)
        ctx.sizes = [blocks and blocks.size for blocks in (reading.only, reading.skip)]
        ctx.reading, ctx.backend = reading._replace(only=None, skip=None), backend
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *lists = ctx.saved_tensors
        only, skip = (size and Blocks(ids, size) for ids, size in zip(lists, ctx.sizes, strict=True))
        lse = torch.where(lse > EMPTY / 2, lse, -EMPTY)  # exp(logit - lse) is then 0 for a query that saw nothing
        with torch.autocast(q.device.type, enabled=False):
            grads = ctx.backend.attend_backward(
                q, k, v, ctx.reading._replace(only=only, skip=skip), Partial(out, lse), Partial(d_out, d_lse)
            )
        return *grads, None, None


# Compiled code sees each primitive as one operator. A checkpoint's copy of this file registers its own.
_NAMESPACE = re.sub(r"\W", "_", __name__, flags=re.ASCII)


def _attend_flat(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lo: Tensor,
    hi: Tensor,
    width: int,
    scale: float,
    ids: Tensor | None,
    size: int,
    skips: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    blocks = None if ids is None else Blocks(ids, size)
    reading = AttentionParams(
        Span(lo, hi, width=width), scale, only=None if skips else blocks, skip=blocks if skips else None
    )
    out, lse = _load(backend).attend(q, k, v, reading)
    return out.contiguous(), lse.contiguous()


def _attend_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=accumulation_dtype(q.dtype))


def _keeping_dots_flat(
    q: Tensor, k: Tensor, v: Tensor, lo: Tensor, hi: Tensor, width: int, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    from .triton.attention import attend_keeping_dots

    return attend_keeping_dots(q, k, v, AttentionParams(Span(lo, hi, width=width), scale))


def _keeping_dots_shapes(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse = _attend_shapes(q.transpose(1, 2))
    return out, lse, lse.new_empty(*lse.shape, k.shape[2])


def _select_flat(
    flat_voters: list[Tensor | None],
    lo: Tensor,
    hi: Tensor,
    width: int,
    count: int,
    lists: int | None,
    pool: int,
    scale: float,
    backend: str,
) -> Tensor:
    groups: Any = (flat_voters[n : n + 7] for n in range(0, len(flat_voters), 7))
    voters = [ScoringHeads(q, k, Span(first, stop), *rest) for q, k, first, stop, *rest in groups]
    return _load(backend).select(voters, TopK(Span(lo, hi, width=width), count, lists, pool), scale)


def _select_shapes(
    flat_voters: list[Tensor], lo: Tensor, hi: Tensor, width: int, count: int, lists: int | None, *_: Any
) -> Tensor:
    batch, heads, length, _size = flat_voters[0].shape
    return lo.new_empty(batch, lists or heads, length, count)


def _operators(name: str, function: Callable[..., Any], shapes: Callable[..., Any]) -> dict[bool, Any]:
    """One for back ends that read bounds back to the host, which a CUDA graph must leave out, and one for Triton."""
    reading_back, replayable = (
        torch.library.custom_op(f"{_NAMESPACE}::{name}{suffix}", function, mutates_args=(), tags=tags)
        for suffix, tags in (("", (torch.Tag.cudagraph_unsafe,)), ("_replayable", ()))
    )
    for operator in (reading_back, replayable):
        operator.register_fake(shapes)
    return {False: reading_back, True: replayable}


_ATTEND = _operators("attend", _attend_flat, _attend_shapes)
_KEEPING_DOTS = _operators("attend_keeping_dots", _keeping_dots_flat, _keeping_dots_shapes)[True]
_SELECT = _operators("select", _select_flat, _select_shapes)


@torch.compiler.disable
def _attend_with_grad(backend: str, q: Tensor, k: Tensor, v: Tensor, reading: AttentionParams) -> Partial:
    seed = int(torch.randint(2**62, ())) if reading.dropout else 0
    return Partial(*_Attend.apply(q, k, v, reading._replace(seed=seed), _load(backend)))


def attend_sparse(backend: str, q: Tensor, k: Tensor, v: Tensor, reading: AttentionParams) -> Partial:
    if reading.dropout or (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)):
        return _attend_with_grad(backend, q, k, v, reading)
    if not torch.compiler.is_compiling():
        return _load(backend).attend(q, k, v, reading)
    span, blocks = reading.span, reading.only if reading.skip is None else reading.skip
    ids, size = (None, 1) if blocks is None else blocks
    flat = q, k, v, span.lo, span.hi, span.width, reading.scale, ids, size, reading.skip is not None, backend
    return Partial(*_ATTEND[backend == "triton"](*flat))


def attend_with_dots(q: Tensor, k: Tensor, v: Tensor, span: Span, scale: float) -> tuple[Partial, Tensor]:
    """A band on the Triton kernels, without gradients, and its dot products."""
    attend = _KEEPING_DOTS if torch.compiler.is_compiling() else _keeping_dots_flat
    out, lse, dots = attend(q, k, v, span.lo, span.hi, span.width, scale)
    return Partial(out.transpose(1, 2), lse.transpose(1, 2)), dots


def select_sparse(backend: str, voters: list[ScoringHeads], ballot: TopK, scale: float) -> Tensor:
    if not torch.compiler.is_compiling():
        return _load(backend).select(voters, ballot, scale)
    flat = [x for q, k, span, *rest in voters for x in (q, k, span.lo, span.hi, *rest)]
    candidates, count, lists, pool = ballot
    bounds = candidates.lo, candidates.hi, candidates.width
    return _SELECT[backend == "triton"](flat, *bounds, count, lists, pool, scale, backend)
