"""The attention function that a stock model calls with its rotated queries and its whole history of keys."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from ..cache.window import Keys
from ..modeling.attention import Step, dense_attention
from ..modeling.backbone import FewKeysModel
from ..modeling.fast_paths import plain_step
from ..modeling.parallel import stock_head_shard
from ..ops.quantization import is_quantized
from ..ops.types import Span
from .context import NO_DOCUMENTS, Documents, compute_dtype
from .mask import StockMask
from .support import check_call, refusal


def stock_attention(
    mechanism: type[FewKeysModel],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """(B, H, T, D) and twice (B, Hkv, N, D) -> (B, T, H, D), and no weights. `mechanism` is its backbone's class."""
    check_call(module, kwargs)
    if not hasattr(attention_mask, "prepare"):
        raise refusal("was given a ready-made 4-D mask, or builds its own")
    attend = _attend if attention_mask.is_fixed_step else _attend_uncompiled
    return attend(mechanism, module, query, key, value, attention_mask, **kwargs), None


def _attend(
    mechanism: Any,
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: StockMask,
    dropout: float = 0.0,
    scaling: float | None = None,
    documents: Documents = NO_DOCUMENTS,
    **_: Any,
) -> Tensor:
    form = None if mask.is_fixed_step else (q.shape, k.shape, v.shape, q.dtype, k.dtype, q.device, scaling, dropout)
    if (attend := mask.plain_steps.get(form)) and mask.takes_plain_step(k, v):
        return attend(q, k, v).transpose(1, 2).contiguous()
    given = q, k, v
    width, dtype = v.shape[3], compute_dtype(q if is_quantized(v) else v)
    if is_quantized(v):
        width, q = q.shape[3], q.to(dtype)
    elif width > k.shape[3]:
        raise refusal("has values wider than its keys")
    elif width < k.shape[3]:  # latent attention; the primitives take one head size
        v = F.pad(v, (0, k.shape[3] - width))
    if not (q.dtype == k.dtype == v.dtype == dtype or is_quantized(v)):
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    keys, step = mask.prepare(mechanism.cache_class, module, k, v, documents)
    step, layout, length = step._replace(dropout=dropout, scale=scaling), keys.layout, q.shape[2]
    if length < layout.live.shape[1]:
        keys = keys._replace(layout=layout.once(("last", length), lambda: layout.last(length)))
    if mask.window is not None:
        out = _sliding(q, keys, step, mask)
    elif step.config.is_dense(step.layer_idx):
        if step.setting("dense_windows"):
            raise refusal("has a layer that attends to every key, though its config says otherwise")
        out = dense_attention(q, keys, step)
    else:
        if step.indices.keep_all and step.layer_idx in step.indices.by_layer and not ModuleTracker().is_bw:
            raise refusal("loops over its layers, so in training their shared picks would overwrite each other")
        if shard := mask.once("head shard", lambda: stock_head_shard(module, q, k, width)):
            step = step._replace(shard=shard)
        out = mechanism.attention_class.attend(q, keys, step)
        if form and all(map(operator.is_, given, (q, k, v), strict=True)) and (attend := plain_step(q, keys, step)):
            mask.plain_steps[form] = attend
    return (out if out.shape[3] == width else out[..., :width]).transpose(1, 2).contiguous()


_attend_uncompiled = torch.compiler.disable(_attend)


def _sliding(q: Tensor, keys: Keys, step: Step, mask: StockMask) -> Tensor:
    """A layer that the model itself gives a window."""
    k, v, layout, offset = keys
    if step.layout.plain:
        return step.primitives(q).window(q, k, v, layout, mask.window)

    def by_columns() -> Span:
        span, behind = layout.span(mask.window), mask.slots_before_window(q.device)[:, -q.shape[2] :]
        # Padding attends too, as under SDPA: RecurrentGemma's recurrence passes its output on.
        return Span(
            torch.maximum(span.lo, behind if offset is None else behind - offset), layout.stop, width=span.width
        )

    return step.primitives(q).band(q, k, v, layout.once(("by columns", mask.window), by_columns)).out
