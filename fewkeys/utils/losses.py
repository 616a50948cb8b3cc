"""Next-token losses of any causal LM."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

_MOST_SCORED = 4096
_ROWS = 32  # of float32 logits at a time, so that they stay in the processor's cache


def logit_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """(n, vocabulary) and (n,) -> (n,) in float32."""
    pieces = zip(logits.split(_ROWS), targets.to(logits.device).split(_ROWS), strict=True)
    return torch.cat([F.cross_entropy(rows.float(), wanted, reduction="none") for rows, wanted in pieces])


@torch.no_grad()
def losses_at(model: PreTrainedModel, tokens: Tensor, places: Tensor) -> Tensor:
    """The loss of each of tokens[places], given the tokens before it. `tokens` is (T,)."""
    before = (places - 1).to(model.device)
    logits = model(tokens[None].to(model.device), use_cache=False, logits_to_keep=before).logits[0]
    if len(logits) == len(tokens):  # a family that ignores logits_to_keep
        logits = logits[before]
    return logit_losses(logits, tokens[places]).cpu()


def thinned(places: Tensor) -> Tensor:
    """An even sample, since the logits are most of a forward's memory."""
    return places[:: -(-len(places) // _MOST_SCORED)]


def token_losses(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """The losses of a passage's tokens, or of an even sample if there are many."""
    return losses_at(model, tokens, thinned(torch.arange(1, len(tokens))))


def perplexity(losses: Tensor) -> float:
    return float(losses.double().mean().exp())
