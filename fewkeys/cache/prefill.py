"""What the forwards that read one prompt under `strict_budget=False` have in common."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


class Prefill:
    def __init__(self) -> None:
        self.n_following: Sequence[int] = (0,)  # by row, or for all: the open document's tokens in later forwards
        self.with_draft = False  # the forward holds the prompt's last token, and then a draft
        self._counts: dict[torch.device, Tensor] = {}  # of keys and queries; adding to them waits for no device

    @contextmanager
    def followed_by(self, n_tokens: Sequence[int] = (0,), draft: bool = False) -> Iterator[None]:
        self.n_following, self.with_draft = n_tokens, draft
        try:
            yield
        finally:
            self.n_following, self.with_draft = (0,), False

    def count(self, n_keys: Tensor, n_queries: Tensor) -> None:
        """Adds one layer's."""
        self._counts[n_keys.device] = self._counts.get(n_keys.device, 0) + torch.stack([n_keys, n_queries])

    @property
    def keys_per_query(self) -> float | None:
        n_keys, n_queries = sum((counts.cpu() for counts in self._counts.values()), torch.tensor([0, 0])).tolist()
        return n_keys / n_queries if n_queries else None
