"""Iterates over the tiles of keys that a tile of queries sees.

A row is one head of one query. Each tile of keys comes with the rows that see some of it, and a bitmask for each.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .language import Value, Variable, call, constant, loop, maximum, minimum, when, where
from .launch import LANES
from .memory import Array, scratch
from .tile_math import HEIGHT, KEY_TILE, LOG2_E, round_up


class QueryTile(NamedTuple):
    """`length` neighbouring queries of one row of the batch, and `group` neighbouring heads that share their keys."""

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
        """The tile's part of x (B, fewer heads, ...)."""
        return x.at(self.batch, self.head * x.shape[1] // heads)


class Bounds(NamedTuple):
    """A span, clamped to the keys that exist."""

    lo: Array
    hi: Array
    n_keys: Value

    def of(self, tile: QueryTile, query: Value) -> tuple[Value, Value]:
        lo, hi = (bound.at(tile.batch)[tile.first + query] for bound in (self.lo, self.hi))
        lo = minimum(maximum(lo, 0), self.n_keys)
        return lo, maximum(minimum(hi, self.n_keys), lo)

    def key_tiles(self, tile: QueryTile) -> Iterator[Value]:
        """The first key of each tile of keys that the queries reach."""
        first, stop = Variable(self.n_keys), Variable(0)
        for query in loop(0, tile.length):
            lo, hi = self.of(tile, query)
            with when(hi > lo):
                first.value, stop.value = minimum(first.value, lo), maximum(stop.value, hi)
        with when(stop.value > 0):
            yield from loop(first.value & -KEY_TILE, stop.value, KEY_TILE)


def _bits_below(n: Value) -> Value:
    return where(n >= KEY_TILE, -1, (constant(1) << maximum(n, 0)) - 1)


def _bits(lo: Value, hi: Value) -> Value:
    return _bits_below(hi) & (_bits_below(lo) ^ -1)


class TileIterator:
    """While `key_tiles` yields, `keys` has their positions, and the first `count` of `rows` see those in `masks`."""

    height = HEIGHT

    def __init__(self, span: Bounds, ids: Array, size: Value, skips: Value, length: Value, group: Value) -> None:
        """`ids` (B, lists, T, n) lists blocks of `size` keys: those to leave out if `skips` is 1, else those to read.

        A tile has `length` queries and `group` heads.
        """
        self.span, self.ids, self.size, self.skips = span, ids, size, skips
        self.spare_row = length * group  # fills up the last few rows of a product
        self.keys, self.count = scratch("i64", KEY_TILE), Variable(0)
        self.rows, self.masks = (scratch("i64", self.spare_row + self.height) for _ in range(2))

    def key_tiles(self, tile: QueryTile, heads: Value) -> Iterator[None]:
        raise NotImplementedError

    def upcoming(self, n: Value) -> Value:
        """The key that will most likely follow `keys[n]`, for prefetching."""
        return self.keys[n] + KEY_TILE

    def row_batches(self, size: int) -> Iterator[tuple[Value, Value]]:
        """The start and length of each batch of `rows` whose logits are held at once."""
        for first in loop(0, self.count.value, size):
            yield first, minimum(self.count.value - first, size)

    def mask_or_bias(self, n: Value, column: int, logits: Value) -> Value:
        seen = (self.masks[n] >> column).cast("trunc", f"i{LANES}").bits_as("i1", LANES)
        return where(seen, logits, -float("inf"))

    def _add_query(self, tile: QueryTile, query: Value, mask: Value) -> None:
        for head in loop(0, tile.group):
            self.rows[self.count.value], self.masks[self.count.value] = query * tile.group + head, mask
            self.count.value += 1

    def _yield_tile(self) -> Iterator[None]:
        for n in range(self.height):
            self.rows[self.count.value + n] = self.spare_row
        yield
        self.count.value = constant(0)


class ByKeyTile(TileIterator):
    """Takes the keys in order, each tile of them with all the queries that see some of it."""

    def __init__(self, span: Bounds, ids: Array, size: Value, skips: Value, length: Value, group: Value) -> None:
        super().__init__(span, ids, size, skips, length, group)
        self.has_lists = ids.shape[3] > 0
        # Which keys of each key tile each query lists. Reading an entry clears it for the next query tile.
        self.listed = scratch("i64", where(self.has_lists, span.n_keys // KEY_TILE + 1, 1), round_up(length, 8) + 8)

    def key_tiles(self, tile: QueryTile, heads: Value) -> Iterator[None]:
        self._fill_bitmasks(tile, tile.shared(self.ids, heads))
        for first in self.span.key_tiles(tile):
            listed = self.listed.at(where(self.has_lists, first // KEY_TILE, 0))
            for query in loop(0, tile.length):
                wanted = listed[query] ^ (self.skips * -1)
                with when(wanted.differs(0) | self.skips.differs(0)):
                    listed[query] = 0
                    lo, hi = self.span.of(tile, query)
                    mask = wanted & _bits(lo - first, hi - first)
                    with when(mask.differs(0)):
                        self._add_query(tile, query, mask)
            with when(self.count.value > 0):
                for n in loop(0, KEY_TILE):
                    self.keys[n] = minimum(first + n, self.span.n_keys - 1)
                yield from self._yield_tile()

    def _fill_bitmasks(self, tile: QueryTile, ids: Array) -> None:
        for query in loop(0, tile.length):
            span_lo, span_hi = self.span.of(tile, query)
            for n in loop(0, ids.shape[1]):
                start = ids.at(tile.first + query)[n] * self.size
                lo, hi = maximum(start, span_lo), minimum(start + self.size, span_hi)
                with when(hi > lo):
                    for first in loop(lo & -KEY_TILE, hi, KEY_TILE):
                        listed = self.listed.at(first // KEY_TILE)
                        listed[query] |= _bits(lo - first, hi - first)


class ByQuery(TileIterator):
    """Gathers each query's listed keys into tiles of its own. Suits blocks much smaller than a tile."""

    height = HEIGHT // 2

    def __init__(self, span: Bounds, ids: Array, size: Value, skips: Value, length: Value, group: Value) -> None:
        super().__init__(span, ids, size, skips, length, group)
        self.gathered = scratch("i64", ids.shape[3] * size + 2 * KEY_TILE)

    def upcoming(self, n: Value) -> Value:
        return self.gathered[self.first + KEY_TILE + n]

    def key_tiles(self, tile: QueryTile, heads: Value) -> Iterator[None]:
        ids = tile.shared(self.ids, heads)
        for query in loop(0, tile.length):
            (lo, hi), found, own = self.span.of(tile, query), Variable(0), ids.at(tile.first + query)
            for within in loop(0, self.size):
                for n in loop(0, ids.shape[1]):
                    key: Any = own[n] * self.size + within
                    self.gathered[found.value] = key
                    found.value += ((key >= lo) & (key < hi)).count()
            for first in loop(0, found.value, KEY_TILE):
                for n in loop(0, KEY_TILE):
                    self.keys[n] = self.gathered[minimum(first + n, found.value - 1)]
                self.first = first
                self._add_query(tile, query, _bits_below(found.value - first))
                yield from self._yield_tile()


class ByPick(TileIterator):
    """Gathers one query's `Picks` that lie before its span, and then takes the span. The sample comes first."""

    height = HEIGHT // 2

    def __init__(self, span: Bounds, ids: Array, n_best: Value, log_weight: Any, length: Value, group: Value) -> None:
        super().__init__(span, ids, n_best, constant(0), length, group)
        self.n_best, self.log_weight = n_best, log_weight
        self.gathered, self.bias = scratch("i64", ids.shape[3] + 1), scratch("float", KEY_TILE)
        self.following = scratch("i64", KEY_TILE)

    def upcoming(self, n: Value) -> Value:
        return self.following[n]

    def key_tiles(self, tile: QueryTile, heads: Value) -> Iterator[None]:
        ids, found = tile.shared(self.ids, heads).at(tile.first), Variable(0)
        lo, hi = self.span.of(tile, constant(0))

        def gather(first: Any, stop: Value) -> Value:
            for n in loop(first, stop):
                self.gathered[found.value] = key = ids[n]
                found.value += ((key >= 0) & (key < lo)).count()
            return found.value

        n_sampled, n_picked = gather(self.n_best, ids.shape[0]), gather(0, self.n_best)
        total, bias = n_picked + hi - lo, self.log_weight.at(tile.batch, 0)[tile.first] * LOG2_E

        def key_at(place: Value) -> Value:
            place = minimum(place, total - 1)
            return where(place < n_picked, self.gathered[minimum(place, n_picked)], lo + place - n_picked)

        for first in loop(0, total, KEY_TILE):
            for n in loop(0, KEY_TILE):
                self.keys[n], self.following[n] = key_at(first + n), key_at(first + KEY_TILE + n)
                self.bias[n] = where(first + n < total, where(first + n < n_sampled, bias, 0), -float("inf"))
            self._add_query(tile, constant(0), constant(-1))
            yield from self._yield_tile()

    def mask_or_bias(self, n: Value, column: int, logits: Value) -> Value:
        return logits + self.bias.read(column, LANES)


class BySample(TileIterator):
    """Gathers the keys that were drawn for the whole tile. `ids` (B, Hkv, tiles, N) holds their probabilities, or 0."""

    def __init__(self, span: Bounds, ids: Array, size: Value, skips: Value, length: Value, group: Value) -> None:
        super().__init__(span, ids, size, skips, length, group)
        self.length, self.gathered = length, scratch("i32", ids.shape[3] + 2 * KEY_TILE)
        self.bias = scratch("float", KEY_TILE)
        for row in loop(0, self.spare_row):
            self.rows[row] = row

    def key_tiles(self, tile: QueryTile, heads: Value) -> Iterator[None]:
        probabilities, found = tile.shared(self.ids, heads).at(tile.first // self.length), Variable(0)
        for key in loop(0, probabilities.shape[0]):
            self.gathered[found.value] = key
            found.value += (probabilities[key] > 0).count()
        for first in loop(0, found.value, KEY_TILE):
            for n in loop(0, KEY_TILE):
                self.keys[n] = key = self.gathered[minimum(first + n, found.value - 1)]
                bias = call("float", 0, "llvm.log2.f32", probabilities[key]) * -1
                self.bias[n] = where(first + n < found.value, bias, -float("inf"))
            self.first, self.count.value = first, self.spare_row
            yield from self._yield_tile()

    upcoming = ByQuery.upcoming

    def mask_or_bias(self, n: Value, column: int, logits: Value) -> Value:
        """Adds -log2(probability) to each logit, and -inf past the last drawn key."""
        return logits + self.bias.read(column, LANES)
