"""The attention function that a stock model calls with its rotated queries and its whole history of keys."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from ..cache.nsa import NSALayer
from ..cache.storage import Store
from ..cache.window import Keys
from ..modeling.memory_sparse import HeadGroup, pick_keys, read_keys
from ..modeling.nsa import Branches
from ..ops.layout import Layout
from ..ops.primitives import Primitives
from .mask import StockMask
from .support import check_call, refusal, stock_settings


def _nsa(config: Any, layer_idx: int, ops: Primitives, q: Tensor, seen: Keys, whole: Layout) -> Tensor:
    # A stock cache has no place for summaries, so they are worked out again from its keys.
    summaries = NSALayer(config, layer_idx, kept=False).summaries(seen.keys, seen.values, whole)
    return Branches(config, layer_idx, ops, seen.layout, (seen.keys, seen.values, *summaries)).by_mass(q)


def _memory_sparse(config: Any, module: Any, ops: Primitives, q: Tensor, seen: Keys, mask: StockMask) -> Tensor:
    layer_idx, depth = module.layer_idx, config.num_hidden_layers
    if layer_idx >= depth:
        raise refusal("has more attention layers than num_hidden_layers says")
    # Sliding and recurrent layers share no picks. Configs name them in many ways, so we note those that come here.
    config.dense_windows[layer_idx] = None
    mask.once("pattern checked", config.check_fields)
    group, full_layer = HeadGroup(slice(None), q, seen, None), config.full_layer_of(layer_idx)
    if full_layer == layer_idx:
        if not module.training:  # in training, gradient checkpointing comes back for earlier picks
            mask.picks.clear()
        elif layer_idx in mask.picks and not ModuleTracker().is_bw:
            raise refusal("loops over its layers, so in training their shared picks would overwrite each other")
        mask.picks[layer_idx] = pick_keys(config, layer_idx, ops, [group])[0]
    picks = mask.picks[full_layer][:, :, -q.shape[2] :].to(q.device)
    return ops.merge(read_keys(config, layer_idx, ops, group, picks))


@torch.compiler.disable
def stock_attention(
    name: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    window_only: tuple[int, int] | None = None,  # a window and its sinks, as a baseline in place of the mechanism
    **kwargs: Any,
) -> tuple[Tensor, None]:
    mask = attention_mask
    check_call(module, kwargs)
    if not isinstance(mask, StockMask):
        raise refusal("was given a ready-made 4-D mask, or builds its own")
    if value.shape[3] > key.shape[3]:
        raise refusal("has values wider than its keys")
    if mask.window is None and mask.kv_offset:
        raise refusal("has a cache that forgets keys which its layers should see")
    config = mask.once("settings", lambda: stock_settings(name, module.config))
    alignment = config.alignment if mask.window is None else 1
    whole = mask.layout(alignment, kwargs.get("position_ids"), kwargs.get("cu_seq_lens_q")).to(query.device)
    n_queries = query.shape[2]
    layout = whole.once(("queries", n_queries), lambda: whole.last(n_queries))
    # Under autocast, RoPE can leave queries and keys wider than the values.
    dtype = torch.get_autocast_dtype(value.device.type) if torch.is_autocast_enabled(value.device.type) else value.dtype
    q, n_keys = query.to(dtype), mask.live.shape[1]  # a static cache hands over its unused end too
    width = value.shape[3]
    if width < key.shape[3]:  # latent attention; the primitives take one head size
        value = F.pad(value, (0, key.shape[3] - width))
    k, v = (Store(kept=False).append("", x[:, :, :n_keys].to(dtype), whole) for x in (key, value))
    ops = Primitives(config.attention_backend, q, scaling, dropout, n_keys)
    if mask.window is not None:
        out = ops.band(q, k, v, mask.window_span(whole, n_queries)).out
    elif window_only:
        out = ops.window(q, k, v, layout, *window_only)
    elif name == "nsa":
        out = _nsa(config, module.layer_idx, ops, q, Keys(k, v, layout), whole)
    else:
        out = _memory_sparse(config, module, ops, q, Keys(k, v, layout), mask)
    return out[..., :width].transpose(1, 2).contiguous(), None
