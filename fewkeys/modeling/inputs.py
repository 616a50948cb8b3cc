"""Reading masks, positions and labels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache.prefill import Prefill
from ..configuration.base import FewKeysConfig
from ..ops.layout import document_starts

IGNORED = -100


def check_dense_prompt(config: FewKeysConfig, dense_prompt: bool | None) -> None:
    if dense_prompt and not config.has_dense_form:
        raise ValueError(
            'dense_prompt needs memory_sparse, or nsa with gate="mass": '
            "no other model becomes dense attention once its budget is lifted. Leave it out."
        )


def check_labels(labels: Tensor | None, strict_budget: bool) -> None:
    if labels is not None and not strict_budget:
        raise ValueError("Under strict_budget=False a token sees later ones, so it takes no labels. Leave it out.")


def fast_prefill(cache: Any, strict_budget: bool) -> Prefill | None:
    """What a forward's layers get for `strict_budget`."""
    if strict_budget:
        return None
    if not hasattr(cache, "prefill"):
        raise ValueError("strict_budget=False serves to fill one of our caches. Pass one, or use_cache=True.")
    if not (hasattr(cache.config, "strict_budget") and cache.config.has_dense_form):
        raise ValueError('strict_budget=False needs memory_sparse, or nsa with gate="mass". Leave it out.')
    if torch.is_grad_enabled():
        raise ValueError("strict_budget=False has no gradients. Call the model under torch.no_grad().")
    return cache.prefill


def live_tokens(
    x: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, cu_seq_lens: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """A boolean mask that ends with the tokens of x (B, T, ...), and which of those open a document."""
    batch, length = x.shape[:2]
    if not batch or not length:
        raise ValueError(f"The input has {batch} rows of {length} tokens. Pass at least one token.")
    if attention_mask is None:
        attention_mask = torch.ones(batch, length, dtype=torch.bool, device=x.device)
    shape = tuple(getattr(attention_mask, "shape", ()))
    if len(shape) != 2 or shape[0] != batch or shape[1] < length:
        raise ValueError(
            f"attention_mask must be ({batch}, cached tokens + {length}), but is {shape}. Custom 4-D masks are not "
            "supported: mark padding with a 2-D mask, and packed documents with position_ids that restart at 0."
        )
    if position_ids is not None:
        if tuple(position_ids.shape) not in ((batch, length), (1, length)):
            raise ValueError(f"position_ids must be ({batch} or 1, {length}), but is {tuple(position_ids.shape)}.")
        position_ids = position_ids.to(x.device)
    mask = attention_mask.to(x.device, torch.bool)
    return mask, document_starts(mask[:, -length:], position_ids, cu_seq_lens)


def next_token_targets(labels: Tensor, live: Tensor, starts: Tensor | None) -> Tensor:
    """(B, T): the label that each token predicts. Padding is stepped over, and no document sees the next."""
    length = labels.shape[1]
    columns = torch.arange(length, device=labels.device).where(live, length)
    following = F.pad(columns[:, 1:], (0, 1), value=length).flip(1).cummin(1).values.flip(1)
    if starts is not None:
        labels = labels.masked_fill(starts, IGNORED)
    return F.pad(labels, (0, 1), value=IGNORED).gather(1, following).where(live, IGNORED)
