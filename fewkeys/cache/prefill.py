"""What the forwards that read one prompt under `strict_budget=False` have in common."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor


class Prefill:
    def __init__(self) -> None:
        self.n_following = 0  # the prompt's tokens after the running forward's
        self._n_keys: Tensor | float = 0.0  # tensors, so that counting waits for no device
        self._n_queries: Tensor | float = 0.0

    @contextmanager
    def followed_by(self, n_tokens: int) -> Iterator[None]:
        self.n_following = n_tokens
        try:
            yield
        finally:
            self.n_following = 0

    def count(self, n_keys: Tensor, n_queries: Tensor) -> None:
        """Adds one layer's."""
        self._n_keys, self._n_queries = self._n_keys + n_keys.double(), self._n_queries + n_queries.double()

    @property
    def keys_per_query(self) -> float | None:
        return float(self._n_keys / self._n_queries) if self._n_queries else None
