"""Calls into the sparse back ends, each of which torch.compile sees as one custom operator."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .backends import load_backend
from .types import AttentionParams, Blocks, Partial, Picks, ScoringHeads, Span, TopK, accumulation_dtype

# A checkpoint's copy of this file registers its own.
_NAMESPACE = re.sub(r"\W", "_", __name__, flags=re.ASCII)
_LIBRARY = torch.library.Library(_NAMESPACE, "FRAGMENT")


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
    params = AttentionParams(
        Span(lo, hi, width=width), scale, only=None if skips else blocks, skip=blocks if skips else None
    )
    out, lse = load_backend(backend).attend(q, k, v, params)
    return out.contiguous(), lse.contiguous()


def _attend_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=accumulation_dtype(q.dtype))


def _with_dots_flat(
    q: Tensor, k: Tensor, v: Tensor, lo: Tensor, hi: Tensor, width: int, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    from .triton.attention import attend_with_dots

    return attend_with_dots(q, k, v, AttentionParams(Span(lo, hi, width=width), scale))


def _with_dots_shapes(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse = _attend_shapes(q.transpose(1, 2))
    return out, lse, lse.new_empty(*lse.shape, k.shape[2])


def _select_flat(
    flat_scorers: list[Tensor | None],
    lo: Tensor,
    hi: Tensor,
    width: int,
    count: int,
    lists: int | None,
    pool: int,
    scale: float,
    backend: str,
) -> Tensor:
    groups: Any = (flat_scorers[n : n + 7] for n in range(0, len(flat_scorers), 7))
    scorers = [ScoringHeads(q, k, Span(first, stop), *rest) for q, k, first, stop, *rest in groups]
    return load_backend(backend).select(scorers, TopK(Span(lo, hi, width=width), count, lists, pool), scale)


def _select_shapes(
    flat_scorers: list[Tensor], lo: Tensor, hi: Tensor, width: int, count: int, lists: int | None, *_: Any
) -> Tensor:
    batch, heads, length, _size = flat_scorers[0].shape
    return lo.new_empty(batch, lists or heads, length, count)


def _approximate_flat(
    q: Tensor, k: Tensor, codes: Tensor, bounds: list[Tensor], sample: Tensor, count: int, lists: int, scale: float
) -> Tensor:
    """It fills `codes`, which no compiler needs to know: they are a memo, and change no result."""
    select: Any = load_backend("llvm").approximate_select
    lo, hi, last = bounds
    return select(ScoringHeads(q, k, Span(lo, hi)), codes, TopK(Span(lo, last), count, lists), sample, scale)


def _approximate_shapes(
    q: Tensor, k: Tensor, codes: Tensor, bounds: list[Tensor], sample: Tensor, count: int, lists: int, _: float
) -> Tensor:
    return sample.new_empty(len(q), lists, q.shape[2], count + sample.shape[3])


def _picked_flat(
    q: Tensor, k: Tensor, v: Tensor, lo: Tensor, hi: Tensor, ids: Tensor, n_best: int, log_weight: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    attend: Any = load_backend("llvm").attend_picked
    out, lse = attend(q, k, v, Span(lo, hi), Picks(ids, n_best, log_weight), scale)
    return out.contiguous(), lse


def _linear_flat(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return load_backend("llvm").linear(x, weight, bias)


def _linear_shape(x: Tensor, weight: Tensor, _: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))


def _operators(name: str, function: Callable[..., Any], shapes: Callable[..., Any]) -> dict[bool, Any]:
    """One for back ends that read bounds back to the host, which a CUDA graph must leave out, and one for Triton."""
    operators = {}
    for is_replayable, suffix, tags in (False, "", (torch.Tag.cudagraph_unsafe,)), (True, "_replayable", ()):
        # Not `custom_op`, whose checks at every call take as long as some of these kernels.
        _LIBRARY.define(name + suffix + torch.library.infer_schema(function, mutates_args=()), tags=tags)
        _LIBRARY.impl(name + suffix, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{_NAMESPACE}::{name}{suffix}", shapes, lib=_LIBRARY)
        operators[is_replayable] = getattr(getattr(torch.ops, _NAMESPACE), name + suffix).default
    return operators


_ATTEND = _operators("attend", _attend_flat, _attend_shapes)
_WITH_DOTS = _operators("attend_with_dots", _with_dots_flat, _with_dots_shapes)[True]
_SELECT = _operators("select", _select_flat, _select_shapes)
_APPROXIMATE = _operators("approximate_select", _approximate_flat, _approximate_shapes)[False]
_PICKED = _operators("attend_picked", _picked_flat, _attend_shapes)[False]
_LINEAR = _operators("linear", _linear_flat, _linear_shape)[False]


def attend_sparse(backend: str, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Partial:
    """Attention without gradients or dropout."""
    if not torch.compiler.is_compiling():
        return load_backend(backend).attend(q, k, v, params)
    span, blocks = params.span, params.only if params.skip is None else params.skip
    ids, size = (None, 1) if blocks is None else blocks
    flat = q, k, v, span.lo, span.hi, span.width, params.scale, ids, size, params.skip is not None, backend
    return Partial(*_ATTEND[backend == "triton"](*flat))


def attend_with_dots(q: Tensor, k: Tensor, v: Tensor, span: Span, scale: float) -> tuple[Partial, Tensor]:
    """A band on the Triton kernels, without gradients, and its dot products."""
    attend = _WITH_DOTS if torch.compiler.is_compiling() else _with_dots_flat
    out, lse, dots = attend(q, k, v, span.lo, span.hi, span.width, scale)
    return Partial(out.transpose(1, 2), lse.transpose(1, 2)), dots


def select_sparse(backend: str, scorers: list[ScoringHeads], topk: TopK, scale: float) -> Tensor:
    if not torch.compiler.is_compiling():
        return load_backend(backend).select(scorers, topk, scale)
    flat = [x for q, k, span, *rest in scorers for x in (q, k, span.lo, span.hi, *rest)]
    candidates, count, lists, pool = topk
    bounds = candidates.lo, candidates.hi, candidates.width
    return _SELECT[backend == "triton"](flat, *bounds, count, lists, pool, scale, backend)


def approximate_select(scorer: ScoringHeads, codes: Tensor, topk: TopK, sample: Tensor, scale: float) -> Tensor:
    if not torch.compiler.is_compiling():
        return load_backend("llvm").approximate_select(scorer, codes, topk, sample, scale)  # type: ignore[misc]
    bounds = [scorer.span.lo, scorer.span.hi, topk.candidates.hi]
    return _APPROXIMATE(scorer.q, scorer.k, codes, bounds, sample, topk.count, topk.lists, scale)


def attend_picked(q: Tensor, k: Tensor, v: Tensor, near: Span, picks: Picks, scale: float) -> Partial:
    if not torch.compiler.is_compiling():
        return load_backend("llvm").attend_picked(q, k, v, near, picks, scale)  # type: ignore[misc]
    return Partial(*_PICKED(q, k, v, near.lo, near.hi, *picks, scale))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On the CPU kernels, for a few tokens and without gradients."""
    return (_LINEAR if torch.compiler.is_compiling() else _linear_flat)(x, weight, bias)
