"""Least squares over more tokens than fit in memory."""

import torch
from torch import Tensor

from ..ops.types import accumulation_dtype

_RIDGES = (1e-4, 1e-3, 1e-2, 0.04, 0.15, 0.6, 3.0)  # of each feature's own energy


class Regression:
    """Finds W with features @ W close to targets, shrunk towards zero as far as helps on unseen batches."""

    def __init__(self) -> None:
        self.halves = [(torch.zeros(()), torch.zeros(()))] * 2  # for alternate batches, X'X and X'Y

    def add(self, features: Tensor, targets: Tensor, weights: Tensor | float = 1.0) -> None:
        """(..., m) and (..., n), at least twice. `weights` (..., 1) scale each token's error."""
        x, y = ((part.to(accumulation_dtype(part.dtype)) * weights).flatten(0, -2) for part in (features, targets))
        (gram, cross), other = self.halves
        self.halves = [other, (gram + x.T @ x, cross + x.T @ y)]

    def solve(self) -> Tensor:
        """(m, n)."""
        (gram, cross), (other_gram, other_cross) = self.halves

        def unseen_error(ridge: float) -> float:
            matrix = _ridge_solution(gram, cross, ridge)
            return float((matrix * (other_gram @ matrix - 2 * other_cross)).sum())

        # Twice the tokens need half the shrinking.
        return _ridge_solution(gram + other_gram, cross + other_cross, min(_RIDGES, key=unseen_error) / 2)


def _ridge_solution(gram: Tensor, cross: Tensor, ridge: float) -> Tensor:
    energy = gram.diagonal() + 1e-3 * gram.diagonal().mean() + 1e-20
    return torch.linalg.solve(gram + torch.diag(ridge * energy), cross)


def token_weights(states: Tensor) -> Tensor:
    """(..., 1). The next norm divides an error by the size of its token's state, which varies a thousandfold."""
    return states.to(accumulation_dtype(states.dtype)).square().mean(-1, keepdim=True).clamp(min=1e-12).rsqrt()
