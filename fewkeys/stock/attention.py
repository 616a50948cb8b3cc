"""The attention function that a stock model calls with its rotated queries and its whole history of keys."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ..cache.nsa import NSALayer
from ..cache.storage import Store
from ..cache.window import Keys
from ..configuration.base import FewKeysConfig
from ..modeling.memory_sparse import HeadGroup, pick_keys, read_keys
from ..modeling.nsa import Branches
from ..ops.primitives import Primitives
from ..pretrained import PRETRAINED_DEFAULTS, pretrained_config
from .mask import StockMask

# The settings that need no new weights and no cache of our own.
_SETTINGS = {
    "nsa": ("compress_block_size", "select_block_size", "nsa_select_topk", "sliding_window_size"),
    "memory_sparse": ("sparse_topk", "recent_window_size", "index_topk_freq", "index_topk_pattern", "index_scope"),
}
# Keywords by which a model asks for something that the primitives don't do.
_UNSUPPORTED = {
    "softcap": "soft-caps its attention logits",
    "s_aux": "has learned attention sinks",
    "position_bias": "adds a bias to its attention logits",
    "alibi": "adds a bias to its attention logits",
    "indices": "selects its own keys",
    "output_attentions": "was asked for attention weights, which are never formed",
}


def _refuse(name: str, cause: str) -> ValueError:
    return ValueError(f'attn_implementation="{name}" cannot serve this model: it {cause}. Use "sdpa" or "eager".')


def stock_settings(name: str, source: PreTrainedConfig) -> FewKeysConfig:
    """Our config for a stock model: the pretrained defaults, changed by the dict `source.fewkeys`."""
    overrides, allowed = getattr(source, "fewkeys", None) or {}, (*_SETTINGS[name], "attention_backend")
    if not isinstance(overrides, dict) or overrides.keys() - set(allowed):
        raise ValueError(
            f"config.fewkeys must be a dict with some of {', '.join(allowed)}, but is {overrides!r}. "
            "Other settings need fewkeys.convert."
        )
    return pretrained_config(name, source, {"num_hidden_layers": source.num_hidden_layers}, overrides)


def check_stock_model(name: str, model: nn.Module) -> None:
    """Raises at load for what can be told from the model's class and config."""
    config: PreTrainedConfig = model.config
    if name not in PRETRAINED_DEFAULTS:
        raise ValueError(
            f'attn_implementation="{name}" needs weights that a {type(model).__name__} does not have. '
            f'Convert it instead: fewkeys.convert(model_or_id, "{name}", data=texts).'
        )
    if not model._can_set_attn_implementation():  # type: ignore[operator]
        raise _refuse(name, "does not use transformers' attention interface")
    if config.is_encoder_decoder:
        raise _refuse(name, "is not a causal decoder")
    if getattr(config, "attn_logit_softcapping", None):
        raise _refuse(name, _UNSUPPORTED["softcap"])
    stock_settings(name, config.get_text_config())


def _nsa(config: Any, layer_idx: int, ops: Primitives, q: Tensor, seen: Keys, mask: StockMask, whole: Any) -> Tensor:
    # A stock cache has no place for summaries, so they are worked out again from its keys.
    store = NSALayer(config, layer_idx, kept=False)
    summaries = store.means("summary_keys", seen.keys, whole), store.means("summary_values", seen.values, whole)
    return Branches(config, layer_idx, ops, seen.layout, (seen.keys, seen.values, *summaries)).by_mass(q)


def _memory_sparse(
    config: Any, layer_idx: int, ops: Primitives, q: Tensor, seen: Keys, mask: StockMask, whole: Any
) -> Tensor:
    group, full_layer = HeadGroup(slice(None), q, seen, None), config.full_layer_of(layer_idx)
    if full_layer == layer_idx:
        mask.picks[layer_idx] = pick_keys(config, layer_idx, ops, [group])
    elif full_layer not in mask.picks:
        raise _refuse("memory_sparse", f"gives layer {layer_idx} no picks from layer {full_layer}")
    return ops.merge(read_keys(config, layer_idx, ops, group, mask.picks[full_layer].to(q.device)))


@torch.compiler.disable
def stock_attention(
    name: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    mask = attention_mask
    if not isinstance(mask, StockMask):
        raise _refuse(name, "was given a ready-made 4-D mask, or builds its own")
    for keyword, cause in _UNSUPPORTED.items():
        if kwargs.get(keyword) is not None and kwargs[keyword] is not False:
            raise _refuse(name, cause)
    if kwargs.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise _refuse(name, "is not a causal decoder")
    if value.shape[3] != key.shape[3]:
        raise _refuse(name, "has values of another size than its keys")
    config = mask.once("settings", lambda: stock_settings(name, module.config))
    alignment = config.alignment if mask.window is None else 1
    whole = mask.layout(alignment, kwargs.get("position_ids"), kwargs.get("cu_seq_lens_q")).to(query.device)
    layout = whole.once("queries", lambda: whole.last(mask.length))
    # Under autocast, RoPE can leave queries and keys wider than the values.
    dtype = torch.get_autocast_dtype(value.device.type) if torch.is_autocast_enabled(value.device.type) else value.dtype
    q, n_keys = query.to(dtype), mask.live.shape[1]  # a static cache hands over its unused end too
    k, v = (Store(kept=False).append("", x[:, :, :n_keys].to(dtype), whole) for x in (key, value))
    ops = Primitives(config.attention_backend, q, scaling, dropout)
    if mask.window is not None:
        out = ops.band(q, k, v, mask.window_span(whole)).out
    else:
        if not module.training:  # in training, gradient checkpointing comes back for them
            for spent in sorted(mask.picks)[:-1]:
                del mask.picks[spent]
        mechanism = _nsa if name == "nsa" else _memory_sparse
        out = mechanism(config, module.layer_idx, ops, q, Keys(k, v, layout), mask, whole)
    return out.transpose(1, 2).contiguous(), None
