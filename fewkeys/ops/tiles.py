"""The constants and arguments that the back ends share with the rule for long prompts, in ops/prefill.py."""

from typing import NamedTuple

from torch import Tensor

TILE = 128  # queries
WINDOW, SINKS = 128, 64  # keys before a tile and at the document's start, which are always read. The rest are far.
NEIGHBOURS = 13  # on each side of a key, for its mean score
MOST_WEIGHT = 8  # of a drawn key: a rare one that the probes misjudged would otherwise swamp the softmax
# Multiples of the golden ratio spread evenly and need no random state. Each head and tile starts elsewhere among them.
GOLDEN, HEAD_STEP = (5**0.5 - 1) / 2, 101


class Tiles(NamedTuple):
    """Consecutive tiles of one document's queries, and that document's keys and values up to their end."""

    q: Tensor  # (H, tiles * TILE, D)
    k: Tensor  # (Hkv, N, D)
    v: Tensor

    @property
    def first(self) -> int:
        """The first query's index in the document."""
        return self.k.shape[1] - self.q.shape[1]

    @property
    def grouped(self) -> Tensor:
        """The queries as (Hkv, group, tiles, TILE, D)."""
        return self.q.unflatten(0, (len(self.k), -1)).unflatten(2, (-1, TILE))


class ProbeSets(NamedTuple):
    """For each KV head and tile, S sets of P queries that take a full softmax. P is a multiple of 4."""

    queries: Tensor  # (Hkv, tiles, S, P): head in the group * TILE + place in the tile
    wanted: Tensor  # (Hkv, tiles, S): the other sets count as zeros


class Draw(NamedTuple):
    threshold: float
    offset: int  # the multiple of GOLDEN against which the first head's first tile draws its first key
