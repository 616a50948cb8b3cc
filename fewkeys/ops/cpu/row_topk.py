"""Top-k of one row of scores, by bisection on the k-th highest rather than by sorting."""

import operator

from ..types import MIN_PROBABILITY
from .language import (
    Value,
    Variable,
    call,
    constant,
    constant_bytes,
    integers,
    loop,
    maximum,
    reduce_lanes,
    repeat,
    when,
    where,
)
from .launch import AVX512, LANES
from .memory import Array, scratch
from .tile_math import round_up

_LOWEST = -(2**31)


def _ordered_bits(scores: Array, index: Value, lanes: int) -> Value:
    """Ranks: integers in the order of the scores. NaN has a place among them too, so every search ends."""
    bits = scores.read(index, lanes).bits_as("i32")
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def _count_from(ranks: Array, length: Value, threshold: Value) -> Value:
    n_below, thresholds = Variable(constant(0, "i32", LANES)), threshold.cast("trunc", "i32").broadcast(LANES)
    for n in loop(0, length, LANES):
        n_below.value -= (ranks.read(n, LANES) < thresholds).cast("sext", "i32")
    return round_up(length, LANES) - reduce_lanes(operator.add, n_below.value).cast("sext", "i64")


def _write_kept(positions: Array, first: Value, kept: Value) -> None:
    """Writes `first` plus the number of each lane that is kept, and perhaps garbage up to LANES entries."""
    first = first.cast("trunc", "i32")
    if AVX512:
        call("void", 0, "llvm.masked.compressstore.v16i32", integers(range(LANES)) + first, positions.pointer, kept)
        return
    lanes = (bytes(n for n in range(8) if mask >> n & 1).ljust(8, b"\0") for mask in range(256))
    table = Array(constant_bytes("set_bits", b"".join(lanes)), "i8", [256, 8], [8, 1])
    positions.write(0, table.at(kept.bits_as("i8", 0).cast("zext", "i64")).read(0, 8).cast("zext", "i32") + first)


def _find_threshold(ranks: Array, length: Value, count: Value) -> Value:
    """A rank that exactly `count` entries reach, or where ties rule that out, the highest that more reach."""
    threshold, step = Variable(_LOWEST), Variable(2**31)
    with repeat(lambda: step.value > 0):
        reached = _count_from(ranks, length, threshold.value + step.value)
        threshold.value += where(reached >= count, step.value, 0)
        step.value = where(reached.equals(count), 0, step.value >> 1)
    return threshold.value


class RowTopK:
    def __init__(self, n_scores: Value, count: Value) -> None:
        self.count, self.n_groups = count, round_up(count * 2, LANES)
        self.n_shortlisted = Variable(0)
        self.ranks, self.positions = (scratch("i32", maximum(n_scores, self.n_groups) + 2 * LANES) for _ in range(2))

    def write(self, scores: Array, lo: Value, hi: Value, picks: Array) -> None:
        """Picks among scores[lo:hi], by rising position, with ties to the earlier. Overwrites the scores after hi."""
        with when(hi - lo <= self.count):
            for n in loop(0, self.count):
                picks[n] = where(lo + n < hi, lo + n, -1)
        with when(hi - lo > self.count):
            scores.write(hi, constant(-1, "i32", LANES))  # the bits of the lowest rank
            length = self.n_shortlisted.value = self._shortlist(scores, lo, hi)
            threshold = _find_threshold(self.ranks, length, self.count)
            n_above = where(threshold < 2**31 - 1, _count_from(self.ranks, length, threshold + 1), 0)
            ties, seen, taken = Variable(self.count - n_above), Variable(0), Variable(0)
            with repeat(lambda: taken.value < self.count):
                rank = self.ranks[seen.value]
                tied = rank.equals(threshold) & (ties.value > 0)
                picks[taken.value] = self.positions[seen.value]
                taken.value += ((rank > threshold) | tied).count()
                ties.value -= tied.count()
                seen.value += 1

    def underflowed(self, lo: Value, hi: Value) -> Value:
        """After `write`: whether it had a choice, and picked a score below MIN_PROBABILITY."""
        lowest = constant(MIN_PROBABILITY, "float").bits_as("i32").cast("sext", "i64")
        return (hi - lo > self.count) & (_count_from(self.ranks, self.n_shortlisted.value, lowest) < self.count)

    def _shortlist(self, scores: Array, lo: Value, hi: Value) -> Value:
        """Keeps the scores that reach the count-th highest among some groups' maxima, as all the best must."""
        lowest = constant(_LOWEST, "i32", LANES)
        for n in loop(0, self.n_groups, LANES):
            self.ranks.write(n, lowest)
        group = Variable(0)
        for n in loop(lo, hi, LANES):
            self.ranks.write(group.value, maximum(self.ranks.read(group.value, LANES), _ordered_bits(scores, n, LANES)))
            group.value = where(group.value + LANES < self.n_groups, group.value + LANES, 0)
        thresholds = _find_threshold(self.ranks, self.n_groups, self.count).cast("trunc", "i32").broadcast(LANES)
        length = Variable(0)
        for n in loop(lo, hi, LANES):
            kept = _ordered_bits(scores, n, LANES) >= thresholds
            _write_kept(Array(self.positions.at(length.value).pointer, "i32", [None], [1]), n, kept)
            length.value += kept.count()
        for n in loop(0, length.value):
            self.ranks[n] = _ordered_bits(scores, self.positions[n], 0)
        self.ranks.write(length.value, lowest)
        return length.value
