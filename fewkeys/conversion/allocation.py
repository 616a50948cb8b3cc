"""Divides layers into consecutive groups and shares a budget among them, at the least total error."""

from collections.abc import Iterable
from typing import NamedTuple

import torch


class Choice(NamedTuple):
    """One setting for the layers first <= n < stop."""

    first: int
    stop: int
    setting: int
    cost: int  # for all of its layers
    error: float


def cheapest(choices: Iterable[Choice], n_layers: int, n_groups: int, budget: int) -> list[Choice]:
    """At most `n_groups` choices that cover the layers in order, and cost at most `budget`. Exact."""
    ordered = sorted(choices)
    # least[n, r, b]: the least error to the first n layers, with at most r groups and a budget of b.
    least = torch.full((n_layers + 1, n_groups + 1, budget + 1), torch.inf, dtype=torch.float64)
    least[0], last = 0, torch.zeros_like(least, dtype=torch.long)
    for n, (first, stop, _, cost, error) in enumerate(ordered):
        if cost <= budget:
            known, offered = least[stop, 1:, cost:], least[first, :-1, : budget + 1 - cost] + error
            last[stop, 1:, cost:][offered < known] = n
            torch.fmin(known, offered, out=known)
    if not least[-1, -1, -1].isfinite():
        raise ValueError("No settings within the budget gave finite errors. Calibrate in float32 or bfloat16.")
    chosen: list[Choice] = []
    while n_layers:
        chosen.insert(0, ordered[int(last[n_layers, n_groups, budget])])
        n_layers, n_groups, budget = chosen[0].first, n_groups - 1, budget - chosen[0].cost
    return chosen
