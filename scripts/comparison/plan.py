"""The tasks, each with the settings that every model shares on it."""

from typing import NamedTuple


class Plan(NamedTuple):
    layers: int = 4
    width: int = 128
    length: int = 1024
    window: int = 64
    block: int = 16  # nsa's; the two newest, which it always reads, must lie inside the window
    picks: int = 32  # memory_sparse's
    batch: int = 8
    steps: int = 350
    learning_rate: float = 2e-3
    held_out_rows: int = 256  # at most
    book_vocabulary: int = 2048
    facts: int = 32
    values: int = 16
    eased_share: float = 0.5  # of the recall steps
    fact_tokens: bool = False  # each pair of a key and a value has its own token, and is not the sum of two

    @property
    def reach(self) -> int:
        """How far back a token's output can depend on another through windows alone, stacked over the layers."""
        return self.layers * (self.window - 1)


BOOKS = "books"  # the other tasks are recall
_NARROW = Plan(width=64, length=128, window=8, block=4, picks=4, learning_rate=3e-3, book_vocabulary=512, facts=16)
_TOKENS = _NARROW._replace(layers=2, length=64, batch=16, steps=500, facts=8, values=8, eased_share=0, fact_tokens=True)

FULL = {
    BOOKS: Plan(steps=600),
    "scattered": Plan(),
    "crowded": Plan(length=256, window=8, block=4, picks=8, batch=16, steps=600, facts=128),
    "tokens": _TOKENS,
}
SMALL = {
    BOOKS: _NARROW,
    "scattered": _NARROW,
    "crowded": _NARROW._replace(steps=500, facts=48),
    "tokens": _TOKENS,
}
QUICK = {name: plan._replace(batch=2, steps=4, held_out_rows=4) for name, plan in SMALL.items()}
