"""Which rows meet which keys. A row is one head of one query, and keys come in chunks with a bit mask for each row."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .language import Value, Variable, constant, loop, maximum, minimum, when, where
from .launch import LANES
from .memory import Array, scratch
from .tile_math import CHUNK, HEIGHT, round_up


class Run(NamedTuple):
    """Neighbouring queries of one row of the batch, and `group` neighbouring heads that share their keys."""

    batch: Value
    head: Value
    group: Value
    first: Value
    length: Value

    def rows(self) -> Iterator[tuple[Value, tuple[Value, Value, Value]]]:
        """Each row's number, and its index in a (B, H, T, ...) tensor."""
        for query in loop(0, self.length):
            for head in loop(0, self.group):
                yield query * self.group + head, (self.batch, self.head + head, self.first + query)

    def shared(self, x: Array, heads: Value) -> Array:
        """The run's part of x (B, fewer heads, ...)."""
        return x.at(self.batch, self.head * x.shape[1] // heads)


class Bounds(NamedTuple):
    """A span, which is cut to the keys that exist."""

    lo: Array
    hi: Array
    n_keys: Value

    def of(self, run: Run, query: Value) -> tuple[Value, Value]:
        lo, hi = (bound.at(run.batch)[run.first + query] for bound in (self.lo, self.hi))
        lo = minimum(maximum(lo, 0), self.n_keys)
        return lo, maximum(minimum(hi, self.n_keys), lo)

    def chunks(self, run: Run) -> Iterator[Value]:
        """The first key of each chunk that the run reaches."""
        first, stop = Variable(self.n_keys), Variable(0)
        for query in loop(0, run.length):
            lo, hi = self.of(run, query)
            with when(hi > lo):
                first.value, stop.value = minimum(first.value, lo), maximum(stop.value, hi)
        with when(stop.value > 0):
            yield from loop(first.value & -CHUNK, stop.value, CHUNK)


def _bits_below(n: Value) -> Value:
    return where(n >= CHUNK, -1, (constant(1) << maximum(n, 0)) - 1)


def _bits(lo: Value, hi: Value) -> Value:
    return _bits_below(hi) & (_bits_below(lo) ^ -1)


class Walk:
    """While `chunks` yields, `keys` holds the chunk, and the first `count` of `rows` see the keys in their `masks`."""

    height = HEIGHT

    def __init__(self, span: Bounds, ids: Array, size: Value, skips: Value, length: Value, group: Value) -> None:
        self.span, self.ids, self.size, self.skips = span, ids, size, skips
        self.spare_row = length * group  # fills up the last few rows of a product
        self.keys, self.count = scratch("i64", CHUNK), Variable(0)
        self.rows, self.masks = (scratch("i64", self.spare_row + self.height) for _ in range(2))

    def chunks(self, run: Run, heads: Value) -> Iterator[None]:
        raise NotImplementedError

    def slabs(self, size: int) -> Iterator[tuple[Value, Value]]:
        """The start and length of each piece of `rows` that is worked at once."""
        for first in loop(0, self.count.value, size):
            yield first, minimum(self.count.value - first, size)

    def hide_unseen(self, n: Value, column: int, logits: Value) -> Value:
        seen = (self.masks[n] >> column).cast("trunc", f"i{LANES}").bits_as("i1", LANES)
        return where(seen, logits, -float("inf"))

    def _add_query(self, run: Run, query: Value, mask: Value) -> None:
        for head in loop(0, run.group):
            self.rows[self.count.value], self.masks[self.count.value] = query * run.group + head, mask
            self.count.value += 1

    def _visit(self) -> Iterator[None]:
        for n in range(self.height):
            self.rows[self.count.value + n] = self.spare_row
        yield
        self.count.value = constant(0)


class ByChunk(Walk):
    """Takes the keys in order, each chunk with all the run's queries that see some of it."""

    def __init__(self, span: Bounds, ids: Array, size: Value, skips: Value, length: Value, group: Value) -> None:
        super().__init__(span, ids, size, skips, length, group)
        self.has_lists = ids.shape[3] > 0
        # Which keys of each chunk each query lists. Reading an entry clears it for the next run.
        self.listed = scratch("i64", where(self.has_lists, span.n_keys // CHUNK + 1, 1), round_up(length, 8) + 8)

    def chunks(self, run: Run, heads: Value) -> Iterator[None]:
        self._mark_listed(run, run.shared(self.ids, heads))
        for first in self.span.chunks(run):
            listed = self.listed.at(where(self.has_lists, first // CHUNK, 0))
            for query in loop(0, run.length):
                wanted = listed[query] ^ (self.skips * -1)
                with when(wanted.differs(0) | self.skips.differs(0)):
                    listed[query] = 0
                    lo, hi = self.span.of(run, query)
                    mask = wanted & _bits(lo - first, hi - first)
                    with when(mask.differs(0)):
                        self._add_query(run, query, mask)
            with when(self.count.value > 0):
                for n in loop(0, CHUNK):
                    self.keys[n] = minimum(first + n, self.span.n_keys - 1)
                yield from self._visit()

    def _mark_listed(self, run: Run, ids: Array) -> None:
        for query in loop(0, run.length):
            span_lo, span_hi = self.span.of(run, query)
            for n in loop(0, ids.shape[1]):
                start = ids.at(run.first + query)[n] * self.size
                lo, hi = maximum(start, span_lo), minimum(start + self.size, span_hi)
                with when(hi > lo):
                    for first in loop(lo & -CHUNK, hi, CHUNK):
                        listed = self.listed.at(first // CHUNK)
                        listed[query] |= _bits(lo - first, hi - first)


class ByQuery(Walk):
    """Gathers each query's listed keys into chunks of its own. Suits blocks much smaller than a chunk."""

    height = HEIGHT // 2

    def __init__(self, span: Bounds, ids: Array, size: Value, skips: Value, length: Value, group: Value) -> None:
        super().__init__(span, ids, size, skips, length, group)
        self.gathered = scratch("i64", ids.shape[3] * size + 1)

    def chunks(self, run: Run, heads: Value) -> Iterator[None]:
        ids = run.shared(self.ids, heads)
        for query in loop(0, run.length):
            (lo, hi), found, own = self.span.of(run, query), Variable(0), ids.at(run.first + query)
            for within in loop(0, self.size):
                for n in loop(0, ids.shape[1]):
                    key: Any = own[n] * self.size + within
                    self.gathered[found.value] = key
                    found.value += ((key >= lo) & (key < hi)).count()
            for first in loop(0, found.value, CHUNK):
                for n in loop(0, CHUNK):
                    self.keys[n] = self.gathered[minimum(first + n, found.value - 1)]
                self._add_query(run, query, _bits_below(found.value - first))
                yield from self._visit()
