"""MoSRAH's two routers and their auxiliary losses. Logits and probabilities are (B, T, L), and heads (B, T, K)."""

import torch
from torch import Tensor

from ..ops.layout import Layout
from ..ops.rows import place


def best_heads(logits: Tensor, count: int, used: Tensor | None = None) -> Tensor:
    if used is not None:
        logits = logits.clamp(min=torch.finfo(logits.dtype).min).masked_fill(used, -torch.inf)
    return logits.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def head_mask(heads: Tensor, n_heads: int, live: Tensor) -> Tensor:
    """(..., L): which heads each live token goes to."""
    return heads.new_zeros(*heads.shape[:-1], n_heads, dtype=torch.bool).scatter_(-1, heads, True) & live[..., None]


class Rounds:
    """Arranges a forward's tokens as (B, rounds, tokens per round, ...), starting with the open round."""

    def __init__(self, layout: Layout, length: int) -> None:
        self.live, self.length = layout.live, length
        self.n_rounds = layout.n_new // length + 2
        self.index = (layout.slot - layout.past_stop // length * length).clamp(min=0)
        self.present = self.arrange(layout.live[..., None])[..., 0]

    def arrange(self, x: Tensor) -> Tensor:
        placed = place(x[:, None], self.index, self.live, self.n_rounds * self.length)
        return placed[:, 0].unflatten(1, (self.n_rounds, self.length))

    def per_token(self, x: Tensor) -> Tensor:
        """The inverse of `arrange`."""
        return x.flatten(1, 2).gather(1, self.index[..., None].expand(len(x), -1, x.shape[3]))


def _rounds(layout: Layout, length: int) -> Rounds:
    return layout.once(("rounds", length), lambda: Rounds(layout, length))


def route_in_rounds(logits: Tensor, count: int, layout: Layout, already_used: Tensor | None) -> Tensor:
    """In order, each token of a round takes its best heads that are still free. Rounds are routed side by side."""
    batch, length, n_heads = logits.shape
    if length == 1:
        return best_heads(logits, count, None if already_used is None else already_used[:, None])
    rounds = _rounds(layout, n_heads // count)
    arranged = rounds.arrange(logits.detach())
    used = logits.new_zeros(batch, rounds.n_rounds, n_heads, dtype=torch.bool)
    if already_used is not None:
        used[:, 0] = already_used
    turns = []
    for turn in range(rounds.length):
        turns.append(best_heads(arranged[:, :, turn], count, used))
        used |= head_mask(turns[-1], n_heads, rounds.present[:, :, turn])
    return rounds.per_token(torch.stack(turns, 2))


def _document_sums(x: Tensor, layout: Layout) -> Tensor:
    """At each token, the sum of x (B, T, n) over the live tokens of its document."""
    if layout.plain:
        return x.sum(1, keepdim=True).expand_as(x)
    document = layout.opens_document.cumsum(1)[..., None].expand_as(x)
    sums = x.new_zeros(len(x), x.shape[1] + 1, x.shape[2]).scatter_add(1, document, x * layout.live[..., None])
    return sums.gather(1, document)


def regret_loss(probabilities: Tensor, routed: Tensor, count: int, layout: Layout) -> Tensor:
    """(B, T): the mean regret, over its finished rounds and the heads, of each token's document."""
    rounds = _rounds(layout, probabilities.shape[2] // count)
    regret = (rounds.arrange(probabilities).amax(2) - rounds.arrange(probabilities * routed).sum(2)).mean(2)
    finished = rounds.present.all(2).to(regret.dtype).expand_as(regret)
    by_round = torch.stack([regret * finished, finished], 2)[:, :, None].expand(-1, -1, rounds.length, -1)
    total, n_finished = _document_sums(rounds.per_token(by_round), layout).unbind(2)
    return total / n_finished.clamp(min=1)


def balance_loss(probabilities: Tensor, routed: Tensor, count: int, layout: Layout) -> Tensor:
    """(B, T): the load-balancing loss (Fedus et al., arXiv 2101.03961) of each token's document. It is 1 when even."""
    loads = _document_sums(routed.to(probabilities.dtype), layout)
    n_tokens = (loads.sum(2) / count).clamp(min=1)
    return probabilities.shape[2] * (loads * _document_sums(probabilities, layout)).sum(2) / (count * n_tokens**2)
