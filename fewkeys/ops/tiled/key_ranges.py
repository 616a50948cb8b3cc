"""The range of keys that each tile of queries sees, copied to the host once per span."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..types import Span

_INT_MAX = 2**31 - 1


class KeyRange(NamedTuple):
    rows: slice
    queries: slice
    first: int  # some query sees this key, and none an earlier one
    stop: int
    all_first: int  # every query sees the keys from here to `all_stop`
    all_stop: int


def key_ranges(span: Span, tile: int) -> list[KeyRange]:
    """One entry for each tile of queries that sees anything: per row, or for all rows where they agree."""

    def measure() -> list[KeyRange]:
        n_rows, length = span.lo.shape
        sees = span.hi > span.lo
        # All four become maxima over a tile.
        bounds = torch.stack([-span.lo.where(sees, _INT_MAX), span.hi.where(sees, 0), span.lo, -span.hi])
        size = min(tile, length)
        table = F.pad(bounds, (0, -length % size), value=-_INT_MAX).unflatten(2, (-1, size)).amax(3)
        return [
            KeyRange(slice(row, row + 1 if n_rows > 1 else None), slice(n * size, (n + 1) * size), -a, b, c, -d)
            for row, tiles in enumerate(table.permute(1, 2, 0).tolist())
            for n, (a, b, c, d) in enumerate(tiles)
            if b > 0
        ]

    return span.once(("key_ranges", tile), measure)
