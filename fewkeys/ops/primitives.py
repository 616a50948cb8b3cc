"""The primitives that mechanisms compose: bands, listed blocks, top-k selection, and mixing their results."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .autograd import attend_with_grad
from .backends import load_backend, resolve_backend
from .custom_ops import approximate_select, attend_picked, attend_sparse, attend_with_dots, select_sparse
from .eager import attend_eager, select_eager
from .layout import Layout
from .modes import first_order_only, refuse_export, refuse_transforms
from .quantization import dequantize, is_quantized
from .tiled.sampled import draw_keys, probe_wanted
from .tiles import TILE, WINDOW, Draw, ProbeSets, Tiles
from .types import AttentionParams, Blocks, Partial, Picks, ScoringHeads, Span, TopK

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# Keys. PyTorch's masked attention launches faster than our band kernel, but splits no row's keys over the device.
MASKED_UP_TO = 8192


def _masked_step(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    """A group's heads go as the queries of one head, since the fused kernels that take a mask take no groups."""
    batch, _, _, size = shape = q.shape
    return F.scaled_dot_product_attention(q.reshape(batch, k.shape[1], -1, size), k, v, bias, scale=scale).reshape(
        shape
    )


def _without_autocast(x: Tensor) -> AbstractContextManager[object]:
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


class Primitives:
    """The primitives on one back end ("auto", "eager", "tiled", "llvm" or "triton"), for queries like `q`.

    Keys and values may be quantised. `n_keys`, the length of the context, matters only to the choice that "auto" makes.
    """

    def __init__(
        self, backend: str, q: Tensor, scale: float | None = None, dropout: float = 0.0, n_keys: int = 2**30
    ) -> None:
        refuse_export()
        self.backend = resolve_backend(backend, q, dropout, n_keys)
        self.scale = q.shape[-1] ** -0.5 if scale is None else scale
        self.dropout = dropout

    def band(self, q: Tensor, k: Tensor, v: Tensor, span: Span, skip: Blocks | None = None) -> Partial:
        """Attention of q (B, H, T, D) over each query's span of k and v (B, Hkv, N, D), without the `skip` blocks."""
        return self._attend(q, k, v, AttentionParams(span, self.scale, skip=skip, dropout=self.dropout))

    def scoring_band(self, q: Tensor, k: Tensor, v: Tensor, span: Span) -> tuple[Partial, ScoringHeads]:
        """`band`, and its heads ready for `select` on the same keys, with the softmax statistics that it computed."""
        dots = None
        if self._backend_for(k) == "triton" and q.shape[2] == 1 and not torch.is_grad_enabled():
            refuse_transforms(q, k, v)
            result, dots = attend_with_dots(q, k, v, span, self.scale)
        else:
            result = self.band(q, k, v, span)
        return result, ScoringHeads(q, k, span, lse=result.lse, dots=dots)

    def blocks(self, q: Tensor, k: Tensor, v: Tensor, span: Span, blocks: Blocks) -> Partial:
        """Attention over the keys of the listed blocks that lie in each query's span."""
        return self._attend(q, k, v, AttentionParams(span, self.scale, only=blocks, dropout=self.dropout))

    def window(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, window: int | None = None, sinks: int = 0
    ) -> Tensor:
        """Causal attention over a window and the document's first tokens, or over everything."""
        if sinks and window is not None and window + sinks < layout.n_slots:
            spans = layout.sink_span(sinks), layout.span(window, sinks=sinks)
            return self.merge([self.band(q, k, v, span) for span in spans])
        window = None if sinks else window
        if q.shape[2] == 1 and not (layout.fresh or torch.is_grad_enabled()):
            return self.step(q, k, v, layout, window)(q, k, v)
        if layout.sees_all(window) and layout.fresh and self._may_fuse(q):
            refuse_transforms(q, k, v)
            k, v = dequantize(k, q.dtype), dequantize(v, q.dtype)
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale, enable_gqa=True)
            if not torch.compiler.is_compiling() and out.grad_fn is not None:  # PyTorch's error names no way out
                out.grad_fn.register_hook(lambda grads, _: first_order_only(grads))
            return out
        return self.band(q, k, v, layout.span(window)).out

    def step(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, window: int | None = None) -> Attend:
        """`window` for one query and without gradients, as a function that serves every layer with tensors like these.

        On a CPU that is `band`, which takes a group's heads together.
        """
        if q.is_cuda and layout.all_live and self._may_fuse(q) and not is_quantized(k):
            refuse_transforms(q, k, v)
            if layout.sees_all(window):
                return partial(F.scaled_dot_product_attention, scale=self.scale, enable_gqa=True)
            if k.shape[2] <= MASKED_UP_TO:
                return partial(_masked_step, bias=layout.bias(window, k.shape[2], q.dtype), scale=self.scale)
        span = layout.span(window)
        return lambda q, k, v: self.band(q, k, v, span).out

    def _may_fuse(self, q: Tensor) -> bool:
        """Elsewhere PyTorch's attention may fall back to building every score."""
        is_fused = q.device.type == "cpu" or (q.is_cuda and q.element_size() == 2 and q.shape[-1] <= 256)
        return is_fused and self.backend not in ("eager", "llvm") and not self.dropout

    def select(self, scorers: list[ScoringHeads], topk: TopK) -> Tensor:
        """(B, lists, T, n <= count): each query's best candidates in no set order, and -1 where there are too few.

        A candidate's score is its attention probability summed over the scoring heads, or its logit if `topk.lists` is
        None. Ties go to the earlier one.
        """
        q, k = scorers[-1].q, scorers[-1].k
        n_candidates = k.shape[2] // topk.pool
        if topk.count == 0 or topk.count >= n_candidates:
            ids = torch.arange(min(topk.count, n_candidates), device=q.device, dtype=torch.int32)
            return torch.where(topk.candidates.covers(ids), ids, -1).expand(len(q), topk.lists or q.shape[1], -1, -1)
        with torch.no_grad(), _without_autocast(q):  # torch.compile cannot follow no_grad as a decorator here
            if self.backend == "eager":
                return select_eager([x._replace(k=dequantize(x.k, q.dtype)) for x in scorers], topk, self.scale)
            refuse_transforms(q, k)
            return select_sparse(self._backend_for(k), scorers, topk, self.scale)

    @property
    def reads_codes(self) -> bool:
        return self.backend == "llvm"

    def approximate_select(self, scorer: ScoringHeads, codes: Tensor, topk: TopK, sample: Tensor) -> Tensor:
        """`select` by summed probability, for a few queries whose candidates begin where their span does.

        The picks are followed by the rising `sample` (B or 1, 1, T, n), with -1 for each key that is among them.
        The CPU kernels score 4-bit keys, which they keep in `codes` (see ops/key_codes.py), or those of an int8 cache.
        The other back ends score the keys themselves.
        """
        if self.reads_codes and 0 < topk.count < scorer.k.shape[2]:
            return self._select_by_codes(scorer, codes, topk, sample)
        best = self.select([scorer], topk)
        if not sample.shape[3]:
            return best
        best, sample = best.sort().values, sample.expand(*best.shape[:3], -1).contiguous()
        nearest = best.gather(3, torch.searchsorted(best, sample).clamp_(max=best.shape[3] - 1))
        return torch.cat([best, sample.masked_fill(nearest == sample, -1)], 3)

    def _select_by_codes(self, scorer: ScoringHeads, codes: Tensor, topk: TopK, sample: Tensor) -> Tensor:
        return approximate_select(scorer, codes, topk, sample, self.scale)

    def picked(self, q: Tensor, k: Tensor, v: Tensor, near: Span, picks: Picks) -> Partial:
        """Where `reads_codes`: one softmax over a span and the picks before it, without gradients."""
        refuse_transforms(q, k, v)
        return attend_picked(q, k, v, near, picks, self.scale)

    def probe(self, tiles: Tiles, sets: ProbeSets, squares: Tensor) -> Tensor:
        """Adds to `squares` (Hkv, tiles, N) the mean squared probability that a tile's probes give each key before it.

        Returns each wanted probe's sum of those squares over the far keys, (Hkv, tiles, S, P).
        """
        if (backend := self._backend_for(tiles.k)) == "triton":
            from .triton.probe import probe_triton

            return probe_triton(tiles, sets, squares, self.scale)
        with _without_autocast(squares):
            return probe_wanted(load_backend(backend).probe, tiles, sets, squares, self.scale)

    def sampled(self, tiles: Tiles, scores: Tensor, draw: Draw, out: Tensor) -> Tensor:
        """Fills `out` (H, T, D) with each tile's attention over its window and the keys drawn by `scores`.

        Returns how many were drawn. It has no gradient.
        """
        if (backend := self._backend_for(tiles.k)) == "triton":
            from .triton.sampled import attend_sampled_triton

            return attend_sampled_triton(tiles, scores, draw, out, self.scale)
        probabilities = draw_keys(scores, tiles.first, draw)
        index = torch.arange(tiles.first, tiles.k.shape[1], device=out.device)[None]
        with _without_autocast(out):
            far = load_backend(backend).attend_sampled(*tiles, probabilities, self.scale)
        window = Span(index // TILE * TILE - WINDOW, index + 1, WINDOW + TILE)
        near = self.band(tiles.q[None], tiles.k[None], tiles.v[None], window)
        out.copy_(self.merge([near, Partial(far.out[None], far.lse[None])])[0])
        return probabilities.count_nonzero()

    def mix(self, outputs: Sequence[Tensor], weights: Tensor) -> Tensor:
        """The sum of (B, H, T, D) outputs, under weights broadcastable to (len(outputs), B, H, T)."""
        if self.backend == "triton" and not torch.compiler.is_compiling():  # a compiler fuses the lines below itself
            from .triton.mix import mix_triton

            return mix_triton(list(outputs), weights)
        weights = weights.to(outputs[0].dtype)[..., None]
        total = outputs[0] * weights[0]
        for n in range(1, len(outputs)):
            total = total.addcmul_(outputs[n], weights[n])
        return total

    def merge(self, parts: Sequence[Partial]) -> Tensor:
        """One softmax over the parts' keys, which must be disjoint."""
        if len(parts) == 1:
            return parts[0].out
        if len(parts) == 2 and parts[0].out.shape[2] == 1 and parts[0].out.is_cpu:  # fewer operators per decode step
            (first, first_lse), (second, second_lse) = parts
            return first.lerp(second, (second_lse - first_lse).sigmoid()[..., None].to(first.dtype))
        return self.mix([part.out for part in parts], torch.stack([part.lse for part in parts]).softmax(0))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Partial:
        with _without_autocast(q):
            if self.backend == "eager":
                return attend_eager(q, dequantize(k, q.dtype), dequantize(v, q.dtype), params)
            refuse_transforms(q, k, v)
            if params.dropout or (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)):
                return attend_with_grad(self.backend, q, dequantize(k, q.dtype), dequantize(v, q.dtype), params)
            return attend_sparse(self._backend_for(k), q, k, v, params)

    def _backend_for(self, k: Tensor) -> str:
        return "tiled" if self.backend == "triton" and is_quantized(k) else self.backend  # Triton's read no int8
