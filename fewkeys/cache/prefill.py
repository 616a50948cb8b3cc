"""What the forwards of one call of `generate` have in common."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


class Prefill:
    def __init__(self) -> None:
        # While a prompt is read, by row or for all: the open document's tokens in later forwards.
        self.n_following: Sequence[int] | None = None
        self.n_before_draft: int | None = None  # in assisted decoding, the next forward's columns that are prompt
        self.every_row_is_long = False  # its open document is known to be past STRICT_UP_TO
        self.is_stepping = False  # the prompt is in a growing cache, and `generate` adds one live token to each row
        self.budgets: list[int] | None = None  # of the sparse layers, kept while it does
        self._counts: dict[torch.device, Tensor] = {}  # of keys and queries; adding to them waits for no device

    @contextmanager
    def followed_by(self, n_tokens: Sequence[int] | None = None, n_before_draft: int | None = None) -> Iterator[None]:
        self.n_following, self.n_before_draft = n_tokens, n_before_draft
        try:
            yield
        finally:
            self.n_following = self.n_before_draft = None

    def forget_rows(self) -> None:
        """For when the cache may go on otherwise than by the steps of `generate`."""
        self.every_row_is_long, self.is_stepping, self.budgets = False, False, None

    def n_decoded(self, length: int) -> int:
        """How many of a forward's columns are new tokens. They come after those of the prompt."""
        if self.n_before_draft is not None:
            return length - self.n_before_draft
        return int(length == 1 and self.n_following is None)

    def after_prompt(self, length: int) -> Sequence[int]:
        """Where the prompt ends, counted from the end of a forward of this length."""
        return self.n_following or (-self.n_decoded(length),)

    def count(self, n_keys: Tensor, n_queries: Tensor) -> None:
        """Adds one layer's."""
        self._counts[n_keys.device] = self._counts.get(n_keys.device, 0) + torch.stack([n_keys, n_queries])

    @property
    def keys_per_query(self) -> float | None:
        n_keys, n_queries = sum((counts.cpu() for counts in self._counts.values()), torch.tensor([0, 0])).tolist()
        return n_keys / n_queries if n_queries else None
