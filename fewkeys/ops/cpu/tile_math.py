"""Matrix products between any rows of queries and a tile of keys, whose scores lie along the vector lanes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .language import Value, Variable, call, constant, loop, maximum, minimum, shuffle, where
from .launch import AVX512, HAS_BFLOAT_DOT, LANES
from .memory import BFLOAT, Array, scratch

KEY_TILE = 64  # keys; one i64 says which of them a query sees
HEIGHT = 6  # rows whose sums stay in registers
PANEL = (4 if AVX512 else 2) * LANES  # and columns
LOG2_E = math.log2(math.e)


def floats(x: float) -> Value:
    return constant(x, "float", LANES)


def round_up(n: Any, unit: Any) -> Any:
    return (n + unit - 1) // unit * unit


def exp2(x: Value, degree: int = 6) -> Value:
    """For x below 128. Exactly 0 below -100, which keeps sums off the slow path for subnormal numbers."""
    magic = 1.5 * 2**23 + 127  # adding it leaves the biased exponent of the nearest integer in the low bits
    shifted = x + magic
    fraction, series = x - (shifted - magic), floats(math.log(2) ** degree / math.factorial(degree))
    for n in reversed(range(degree)):
        series = series * fraction + math.log(2) ** n / math.factorial(n)
    return where(x < -100, 0, series * (shifted.bits_as("i32") << 23).bits_as("float"))


def rough_exp2(x: Value) -> Value:
    """Within 6%, by writing x into a float's exponent and fraction (Schraudolph, 1999)."""
    return (x * 2**23 + 127 * 2**23).cast("fptosi", "i32").bits_as("float")


def logaddexp2(a: Value, b: Value) -> Value:
    """log2(2 ** a + 2 ** b), where at most one is -inf."""
    high = maximum(a, b)
    ratio = exp2(minimum(a, b) - high)
    z, series = ratio / (ratio + 2), floats(0)  # log(1 + ratio) = 2 atanh(z), and z is at most 1/3
    for n in range(13, 0, -2):
        series = series * (z * z) + 2 * LOG2_E / n
    return high + series * z


def _zip(a: Value, b: Value, first: int, stop: int) -> Value:
    return shuffle(a, b, (n + side for n in range(first, stop) for side in (0, a.lanes)))


def transposed(rows: list[Value]) -> list[Value]:
    half = LANES // 2
    for _ in range(half.bit_length()):
        rows = [_zip(rows[n], rows[n + half], first, first + half) for n in range(half) for first in (0, half)]
    return rows


def lane_sums(vectors: Iterable[Sequence[Value]]) -> list[Value]:
    """Takes LANES lists of vectors. Lane n of each result is the sum over that vector of list n."""
    pending: list[Sequence[Value]] = []
    for n, merged in enumerate(vectors):
        for gap in (1 << level for level in range((n ^ n + 1).bit_length() - 1)):
            own, other = ([(lane ^ flip) + LANES * bool(lane & gap) for lane in range(LANES)] for flip in (0, gap))
            merged = [shuffle(a, b, own) + shuffle(a, b, other) for a, b in zip(pending.pop(), merged, strict=True)]
        pending.append(merged)
    return list(pending[0])


def add_product(total: Value, a: Value, b: Value, paired: bool) -> Value:
    """If `paired`, each word of a and b holds two bfloat16 numbers and both products are added."""
    if not paired:
        return total + a * b
    pairs = (x.bits_as("bfloat", 2 * LANES) for x in (a, b))
    return call("float", LANES, "llvm.x86.avx512bf16.dpbf16ps.512", total, *pairs)


def multiply(
    left: Callable[[Value], Sequence[Value]],
    right: Callable[[Value, int], Value],
    depth: Any,
    width: int,
    height: int,
    take: Callable[[int, int, Value], None],
    paired: bool = False,
    panel: int = PANEL,
) -> None:
    """Passes `take` each row, column and vector of the sum over n of left(n)[row] * right(n, column).

    Sums are float32, `paired` or not.
    """
    for first in range(0, width, panel):
        columns = range(first, min(first + panel, width), LANES)
        sums = [[Variable(floats(0)) for _ in columns] for _ in range(height)]
        for n in loop(0, depth):
            vectors = [right(n, column) for column in columns]
            for row_sums, word in zip(sums, left(n), strict=True):
                broadcast = word.broadcast(LANES)
                for total, vector in zip(row_sums, vectors, strict=True):
                    total.value = add_product(total.value, vector, broadcast, paired)
        for row, row_sums in enumerate(sums):
            for column, total in zip(columns, row_sums, strict=True):
                take(row, column, total.value)


def add_to(rows: Sequence[Array]) -> Callable[[int, int, Value], None]:
    return lambda row, column, x: rows[row].write(column, rows[row].read(column, LANES) + x)


def write_to(rows: Sequence[Array]) -> Callable[[int, int, Value], None]:
    return lambda row, column, x: rows[row].write(column, x)


class Operands:
    """Copies of head vectors in the form that the processor multiplies: bfloat16 where it can, or else float32."""

    def __init__(self, size: int, *sources: Array, may_pair: bool = True) -> None:
        self.paired = may_pair and HAS_BFLOAT_DOT and all(source.kind in (BFLOAT, "i8") for source in sources)
        self.kind, self.per_word = (BFLOAT, 2) if self.paired else ("float", 1)
        self.size, self.padded = size, round_up(size, LANES * self.per_word)
        self.columns = range(0, size, LANES)
        self.degree = 4 if self.paired else 6  # of exp2's series; 4 errs by 4e-5, far below bfloat16's spacing

    def rows(self, count: Any) -> Array:
        return scratch(self.kind, count, self.padded)

    def copy(self, source: Array, row: Array) -> None:
        for column in self.columns:
            row.write(column, self._read(source, column, LANES))

    def write_weights(self, row: Array, column: int, weights: Value) -> None:
        row.write(column, weights.cast("fptrunc", "bfloat") if self.paired else weights)

    def by_channel(self) -> Array:
        return scratch("float", self.padded // self.per_word, KEY_TILE)

    def by_key(self) -> Array:
        return scratch("float", KEY_TILE // self.per_word, round_up(self.size, LANES))

    def pack_by_channel(self, key: Callable[[Value], Array], packed: Array) -> None:
        """Stores a tile of keys transposed, as (D, KEY_TILE), for a product with queries."""
        step = LANES * self.per_word
        for first in loop(0, KEY_TILE, LANES):
            keys = [key(first + n) for n in range(LANES)]
            for column in range(0, self.size, step):
                square = [self._read(row, column, step).bits_as("float", LANES) for row in keys]
                for n, vector in enumerate(transposed(square)):
                    packed.at(column // self.per_word + n).write(first, vector)

    def pack_by_key(self, key: Callable[[Value], Array], packed: Array) -> None:
        """Stores a tile of keys or values as (KEY_TILE, D), for a product with weights."""
        for n in loop(0, KEY_TILE // self.per_word):
            keys = [key(n * self.per_word + side) for side in range(self.per_word)]
            for column in self.columns:
                sides = [self._read(row, column, LANES) for row in keys]
                packed.at(n).write(column, _zip(sides[0], sides[1], 0, LANES) if self.paired else sides[0])

    def product(self, rows: Sequence[Array], packed: Array, take: Callable[[int, int, Value], None]) -> None:
        words = [row.words() for row in rows]
        multiply(
            lambda n: [row[n] for row in words],
            lambda n, column: packed.at(n).read(column, LANES),
            packed.shape[0],
            packed.shape[1],
            len(rows),
            take,
            self.paired,
        )

    def floats(self, source: Array, column: int, lanes: int = LANES) -> Value:
        """Of a head vector, which may be quantised as in ops/quantization.py."""
        x = source.read(column, lanes, self.size - column)
        return x.cast("sitofp", "float") * self.scale_of(source) if source.kind == "i8" else x

    def scale_of(self, source: Array) -> Value:
        return Array(source.at(self.size).pointer, BFLOAT, [1], [1])[0]

    def _read(self, source: Array, column: int, lanes: int) -> Value:
        if self.paired and source.kind == BFLOAT:
            return source.read_bits(column, lanes, self.size - column)
        x = self.floats(source, column, lanes)
        return x.cast("fptrunc", "bfloat").bits_as(BFLOAT) if self.paired else x
