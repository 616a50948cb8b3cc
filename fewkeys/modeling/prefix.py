"""PEFT's prefix tuning, which hands a model its learned keys and values in one of transformers' caches.

The forward runs with a placeholder token in front for each of them, and every layer swaps the placeholders' keys and
values for the learned ones. So summaries, windows and running means cover the prefix as they cover any first tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from ..configuration.base import FewKeysConfig
from ..integrations.trainer import callers

Prefix = tuple[Tensor, Tensor]  # one layer's keys and values, (B, Hkv, P, D)


def learned_prefix(cache: Any, config: FewKeysConfig) -> list[Prefix] | None:
    """None unless PEFT made this cache. Anyone else would expect the forward to write to it."""
    if not isinstance(cache, DynamicCache) or not any(
        getattr(getattr(caller, "active_peft_config", None), "is_prompt_learning", False)
        for caller in callers("forward", "generate")
    ):
        return None
    prefix = [(layer.keys, layer.values) for layer in cache.layers]
    wanted = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
    if (given := (len(prefix), *prefix[0][0].shape[1::2])) != wanted:
        raise ValueError(
            f"The prefix has (layers, KV heads, head size) = {given}, and the model {wanted}. "
            "Leave num_layers, num_attention_heads and token_dim out of the PrefixTuningConfig."
        )
    return prefix


def with_placeholders(
    length: int, x: Tensor, mask: Tensor | None, position_ids: Tensor | None, cu_seq_lens: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The embeddings (B, length + T, d) and their positions. PEFT has extended the mask and raised the positions."""
    is_packed = cu_seq_lens is not None
    if position_ids is not None:
        starts = (position_ids == length) & (True if mask is None else mask[:, -x.shape[1] :].to(position_ids) > 0)
        is_packed |= bool((starts.sum(1) > 1).any())
        first = torch.arange(length, device=position_ids.device).expand(len(position_ids), -1)
        position_ids = torch.cat([first, position_ids], 1)
    if is_packed:
        raise ValueError("A tuned prefix comes before only one document of a row. Turn packing and padding_free off.")
    return F.pad(x, (0, 0, length, 0), value=1), position_ids  # not 0, which has no direction to normalise


def swap_in(prefix: Prefix, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """k and v (B, Hkv, P + T, D), with the prefix in the placeholders' place."""
    k, v = (torch.cat([new.to(x), x[:, :, new.shape[2] :]], 2) for new, x in zip(prefix, (k, v), strict=True))
    return k, v
