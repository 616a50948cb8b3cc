"""The parts of attention for one query of one head, from which a mechanism's fused decode step is put together."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from ..types import EMPTY
from .language import Value, Variable, loop, maximum, minimum, reduce_lanes, where
from .launch import LANES
from .memory import Array
from .tile_math import LOG2_E, add_to, exp2, floats, lane_sums, multiply

Rows = Callable[[Value], Array]


def dots(out: Array, first: Any, query: Array, key: Rows, count: Value, size: int) -> None:
    """Fills out[first : first + count], and overwrites up to LANES more."""
    parts = {column: query.read(column, LANES, size - column) for column in range(0, size, LANES)}

    def product(row: Array) -> list[Value]:
        return [functools.reduce(operator.add, (x * row.read(n, LANES, size - n) for n, x in parts.items()))]

    for n in loop(0, count, LANES):
        (sums,) = lane_sums(product(key(minimum(n + lane, count - 1))) for lane in range(LANES))
        out.write(first + n, sums)


def softmax(logits: Array, count: Value, scale: Any) -> None:
    """Of the scaled logits, in place. It overwrites LANES more."""
    logits.write(count, floats(-float("inf")))
    maxima, sums = Variable(floats(EMPTY)), Variable(floats(0))
    for n in loop(0, count, LANES):
        maxima.value = maximum(logits.read(n, LANES), maxima.value)
    highest = reduce_lanes(maximum, maxima.value)
    for n in loop(0, count, LANES):
        logits.write(n, weights := exp2((logits.read(n, LANES) - highest) * (scale * LOG2_E)))
        sums.value += weights
    total = reduce_lanes(operator.add, sums.value)
    for n in loop(0, count, LANES):
        logits.write(n, logits.read(n, LANES) / where(total.equals(0), 1, total))


def clear(sums: Array, size: int) -> None:
    for column in range(0, size, LANES):
        sums.write(column, floats(0))


def add_values(sums: Array, weights: Array, first: Any, value: Rows, count: Value, size: int) -> None:
    """Under weights[first : first + count]. `sums` has whole vectors."""

    def read(n: Value, column: int) -> Value:
        return value(n).read(column, LANES, size - column)

    multiply(lambda n: [weights[first + n]], read, count, size, 1, add_to([sums]), panel=8 * LANES)
