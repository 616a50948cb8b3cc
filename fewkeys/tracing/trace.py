"""The result of `trace_keys`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
lazy from matplotlib.figure import Figure

from .drawing import COLOURS, Shares, draw_map, marked_text
from .recording import Reads

_ROWS = ("queries", "layers", "heads", "parts")
_MOST_ROWS = 1024  # about the pixels of a map's height


@dataclass(eq=False)
class KeyTrace:
    """`reads[layer][part]` is a boolean tensor (heads, queries, tokens). docs/tracing.md describes the parts.

    In the methods, `query` is one of the traced positions, by default the last. Without a `layer` or `head`, they
    take all. A layer's routed heads are numbered after its others.
    """

    tokens: list[str] = field(repr=False)
    queries: list[int]
    reads: dict[int, Reads] = field(repr=False)

    def positions(self, query: int | None = None, layer: int | None = None, head: int | None = None) -> list[int]:
        """The tokens whose own keys the query reads, in order. Summaries and memory entries are no such keys."""
        parts = self._shares([self._place(query)], layer, head, COLOURS.keys() - {"summary", "memory"}).tokens
        return parts.sum((0, 1)).nonzero()[:, 0].tolist()

    def html(self, query: int | None = None, layer: int | None = None, head: int | None = None) -> str:
        """The text, with each token coloured by how the query reads it, and by how many of the heads do."""
        place = self._place(query)
        return marked_text(self.tokens, self.queries[place], self._shares([place], layer, head))

    def _repr_html_(self) -> str:
        return self.html()

    def plot(
        self, rows: str | None = None, query: int | None = None, layer: int | None = None, head: int | None = None
    ) -> Figure:
        """A map with a column per token. Its `rows` are "queries" or, for one query, "layers", "heads" or "parts"."""
        rows = rows or ("queries" if query is None and len(self.queries) > 1 else "layers")
        if rows not in _ROWS:
            raise ValueError(f"rows must be one of {', '.join(_ROWS)}, but is {rows!r}.")
        places = [self._place(query)]
        if rows == "queries" and query is None:
            places = list(range(0, len(self.queries), -(-len(self.queries) // _MOST_ROWS)))
        heads = [(n, h, part) for n, h, part, seen in self._heads(layer, head) if seen[places].any()]
        choices: dict[str, tuple[Any, ...]] = {"": (layer, head)}
        if rows == "layers":
            choices = {f"layer {n}": (n, head) for n, _, _ in heads}
        elif rows == "heads":
            choices = {f"layer {n}, head {h}": (n, h) for n, h, _ in sorted(heads)}
        elif rows == "parts":
            choices = {part: (layer, head, [part]) for _, _, part in heads}
        shares = [self._shares(places, *choice) for choice in choices.values() or [(layer, head)]]
        labels = [f"query {self.queries[n]}" for n in places] if rows == "queries" or not heads else list(choices)
        title = "" if rows == "queries" else f"Query {self.queries[places[0]]}"
        return draw_map(self.tokens, labels, Shares(*(torch.cat(x, 1) for x in zip(*shares, strict=True))), title)

    def _place(self, query: int | None) -> int:
        position = self.queries[-1] if query is None else query + len(self.tokens) * (query < 0)
        if position not in self.queries:
            raise ValueError(f"Position {query} was not traced. Pass it to trace_keys among the queries.")
        return self.queries.index(position)

    def _heads(self, layer: int | None, head: int | None) -> Iterator[tuple[int, int, str, Tensor]]:
        """Each layer, head and part that was asked for, with what its queries read (Q, keys)."""
        if layer is not None and layer not in self.reads:
            raise ValueError(f"layer must be one of those that were traced, {list(self.reads)}, but is {layer!r}.")
        found = False
        for n in self.reads if layer is None else [layer]:
            n_plain = max(len(seen) for part, seen in self.reads[n].items() if part != "routed")
            for part, by_head in self.reads[n].items():
                for h, seen in enumerate(by_head, n_plain if part == "routed" else 0):
                    if head in (None, h):
                        found = True
                        yield n, h, part, seen
        if not found:
            raise ValueError(f"There is no head {head!r} in the chosen layers. Heads count from 0.")

    def _shares(self, places: list[int], layer: int | None, head: int | None, parts: Iterable[str] = COLOURS) -> Shares:
        n_entries = max(reads["memory"].shape[2] if "memory" in reads else 0 for reads in self.reads.values())
        shares = Shares(
            torch.zeros(len(COLOURS), len(places), len(self.tokens)), torch.zeros(1, len(places), n_entries)
        )
        is_active: dict[tuple[int, int], Any] = {}  # a routed head serves only some queries
        for n, h, part, seen in self._heads(layer, head):
            seen = seen[places]
            is_active[n, h] = seen.any(1, keepdim=True) | is_active.get((n, h), False)
            if part in parts:
                total = shares.memory[0] if part == "memory" else shares.tokens[list(COLOURS).index(part)]
                total[:, : seen.shape[1]] += seen
        n_heads = torch.stack(list(is_active.values())).sum(0).clamp(min=1)
        return Shares(shares.tokens / n_heads, shares.memory / n_heads)
