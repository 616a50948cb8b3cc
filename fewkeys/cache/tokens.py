"""What identifies an input token, and how long a prefix two inputs share.

A token is its id. One that came as an embedding, or stands for part of an image, is a negative hash of that.
"""

from typing import NamedTuple

import torch
from torch import Tensor

UNKNOWN = -1  # an id or a position that matches any


class Tokens(NamedTuple):
    """Each is (B, T)."""

    ids: Tensor
    positions: Tensor
    live: Tensor

    def first(self, n_columns: int) -> Tokens:
        return Tokens(*(x[:, :n_columns] for x in self))

    def rows(self, rows: Tensor | slice) -> Tokens:
        return Tokens(*(x[rows] for x in self))


def as_hash(number: Tensor) -> Tensor:
    """Any integers, as int32 values below `UNKNOWN`."""
    return UNKNOWN - 1 - number % (2**31 - 19)


def embedding_hashes(embeddings: Tensor) -> Tensor:
    """(B, T, d) -> (B, T)."""
    bits = embeddings.detach().float().contiguous().view(torch.int32)
    odd = torch.arange(1, 2 * bits.shape[2], 2, dtype=torch.int32, device=bits.device)
    return as_hash((bits >> 15).bitwise_xor_(bits).mul_(odd).sum(2))


def common_prefix(cached: Tokens, prompt: Tokens) -> Tensor:
    """(B,): the leading columns in which each pair of rows has the same live tokens at the same positions."""

    def match(ours: Tensor, theirs: Tensor) -> Tensor:
        return (ours == theirs) | (ours == UNKNOWN) | (theirs == UNKNOWN)

    same = match(cached.ids, prompt.ids) & match(cached.positions, prompt.positions)
    return ((cached.live == prompt.live) & (same | ~cached.live)).cumprod(1).sum(1)
