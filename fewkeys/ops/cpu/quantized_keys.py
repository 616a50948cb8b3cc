"""A block of keys as unsigned bytes, four channels to a word and one key to a lane, for integer dot products.

Channel c of key n is about (center[c] + step[c] * (byte - middle)) * factor[n].
"""

from collections.abc import Iterator

from ..key_codes import BLOCK, HEADER, padded_size
from .language import Value, Variable, constant, emit, loop, maximum, minimum, shuffle, when, where
from .launch import LANES
from .memory import BFLOAT, Array, scratch
from .tile_math import Operands, floats, round_up

_NIBBLES = 0x0F0F0F0F


class FourBitKeys:
    """From the copy that ops/key_codes.py describes. A byte holds channel c below, and c + size / 2 above."""

    middle, largest, has_one_range = 7.5, 15, False

    def __init__(self, k: Array, head_size: int) -> None:
        self.operands, self.size = Operands(head_size, k), padded_size(head_size)
        self.n_words = self.size // 8
        self.spare = scratch("i32", HEADER + self.size + BLOCK * self.n_words)  # for a block that is not kept
        self.row = scratch("i8", self.size // 2)

    def load(self, k: Array, first: Value, stop: Value, codes: Array, block: Value) -> None:
        """Keys k[first:stop], which are `block` among the entries of `codes`."""
        is_kept = (stop - first).equals(BLOCK) & (block < codes.shape[0])
        entry = Array(where(is_kept, codes.at(block).pointer, self.spare.pointer), "i32", [None], [1])
        self.ranges = Array(entry.at(HEADER).pointer, BFLOAT, [2, self.size], [self.size, 1])
        self.codes = Array(entry.at(HEADER + self.size).pointer, "i32", [None] * 2, [self.n_words, 1])
        self.following = codes.at(block + 1)
        with when(entry[0].differs(stop)):
            self._find_ranges(k, first, stop)
            self._encode(k, first, stop)
            entry[0] = where(is_kept, stop, 0)

    def center_and_step(self, column: int) -> tuple[Value, Value]:
        return self.ranges.at(0).read(column, LANES), self.ranges.at(1).read(column, LANES)

    def words(self, key: Value) -> Iterator[tuple[int, Value]]:
        """For the LANES keys from this one on: each word's place among the channels, and its vector."""
        self.following.at(key * self.n_words).prefetch(LANES * self.n_words + HEADER + self.size)
        for n in range(self.n_words):
            packed = self.codes.at(key).read(n * LANES, LANES)
            yield n, packed & _NIBBLES
            yield n + self.n_words, packed >> 4 & _NIBBLES

    def scaled(self, key: Value, dots: Value) -> Value:
        return dots

    def _find_ranges(self, k: Array, first: Value, stop: Value) -> None:
        columns = range(0, self.size, LANES)
        lows, highs = ([Variable(floats(sign * 3e38)) for _ in columns] for sign in (1, -1))
        for key in loop(first, stop):
            for column, low, high in zip(columns, lows, highs, strict=True):
                x = self.operands.floats(k.at(key), column)
                low.value, high.value = minimum(x, low.value), maximum(x, high.value)
        for column, low, high in zip(columns, lows, highs, strict=True):
            self.ranges.at(0).write(column, (low.value + high.value) * 0.5)
            self.ranges.at(1).write(column, maximum((high.value - low.value) * (1 / 15), 1e-30))

    def _encode(self, k: Array, first: Value, stop: Value) -> None:
        ranges = {column: self.center_and_step(column) for column in range(0, self.size, LANES)}
        ranges = {column: (center, floats(1) / step) for column, (center, step) in ranges.items()}

        def code(key: Array, column: int) -> Value:
            center, inverse = ranges[column]
            x = (self.operands.floats(key, column) - center) * inverse + (self.middle + 0.5)
            return minimum(maximum(x, 0), 15).cast("fptosi", "i32")

        row, half = Array(self.row.pointer, "i32", [None], [1]), self.size // 2
        for n in loop(0, stop - first):
            for column in range(0, half, LANES):
                both = code(k.at(first + n), column) | code(k.at(first + n), column + half) << 4
                self.row.write(column, both.cast("trunc", "i8"))
            for word in range(self.n_words):
                self.codes.at(n & -LANES)[word * LANES + (n & LANES - 1)] = row[word]


def _by_word(pieces: list[Value]) -> list[Value]:
    """Transposes LANES vectors of four words. No shuffle crosses 128 bits, which would be slower than the loads."""
    while len(pieces) > 4:
        pairs = ((pieces[n], pieces[n + 4]) for n in range(len(pieces)) if not n & 4)
        pieces = [shuffle(a, b, range(2 * a.lanes)) for a, b in pairs]

    def mixed(a: Value, b: Value, order: tuple[int, ...], step: int) -> Value:
        return shuffle(a, b, (first + n + step for first in range(0, LANES, 4) for n in order))

    low, high = ([mixed(pieces[n], pieces[n + 1], (0, LANES, 1, LANES + 1), step) for n in (0, 2)] for step in (0, 2))
    return [mixed(a, b, (0, 1, LANES, LANES + 1), step) for a, b in (low, high) for step in (0, 2)]


class EightBitKeys:
    """From the keys of an int8 cache, which need no copy."""

    middle, largest, has_one_range = 128, 255, True  # for all blocks

    def __init__(self, k: Array, head_size: int) -> None:
        self.operands, self.size = Operands(head_size, k), round_up(head_size, 4 * LANES)

    def load(self, k: Array, first: Value, stop: Value, codes: Array, block: Value) -> None:
        self.k, self.first, self.last = k, first, stop - 1

    def center_and_step(self, column: int) -> tuple[Value, Value]:
        return floats(0), floats(1)

    def words(self, key: Value) -> Iterator[tuple[int, Value]]:
        self.k.at(self.first + key + 2 * BLOCK).prefetch(LANES * (self.operands.size + 2))
        rows = [self.k.at(minimum(self.first + key + n, self.last)) for n in range(LANES)]
        scales = constant(0, BFLOAT, LANES)
        for n, row in enumerate(rows):
            scale = Array(row.at(self.operands.size).pointer, BFLOAT, [1], [1]).read_bits(0, 0)
            scales = emit(BFLOAT, LANES, f"insertelement {scales}, {scale}, i32 {n}")
        self.scales = (scales.cast("zext", "i32") << 16).bits_as("float")
        for column in range(0, self.operands.size, 16):
            pieces = [row.read_bits(column, 16, self.operands.size - column).bits_as("i32", 4) for row in rows]
            for n, word in enumerate(_by_word(pieces), column // 4):
                if 4 * n < self.operands.size:
                    yield n, word ^ (0x80808080 - 2**32)

    def scaled(self, key: Value, dots: Value) -> Value:
        return dots * self.scales
