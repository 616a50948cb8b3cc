"""The squared attention probabilities that sets of probes give each key. See `Primitives.probe`."""

import functools
import operator
from collections.abc import Callable

import torch
from torch import Tensor

from ..types import EMPTY, Probes
from .language import Value, Variable, constant, integers, loop, maximum, minimum, reduce_lanes, repeat, when, where
from .launch import LANES, dense, launch, tasks
from .memory import Array, scratch
from .tile_math import KEY_TILE, LOG2_E, Operands, exp2, floats, rough_exp2, round_up

_HEIGHT = 4  # probes per product; it divides their number
_COLUMNS = range(0, KEY_TILE, LANES)
_LOWEST, _HIGHEST = -60, 100  # exponents, between which sums neither underflow nor overflow
_MOST_PASSES = 32  # an infinite logit would overflow for ever


class _ProbeSet:
    """One set's exponentials over all keys, by tile of keys. Logits are in base 2.

    They are taken relative to the first tile's largest logit, which spares a pass for the true maximum.
    """

    def __init__(self, q: Array, k: Array, n_key_tiles: Value, scale: Value, head_size: int) -> None:
        self.operands, self.size, self.scale = Operands(head_size, q, k), q.shape[1], scale * LOG2_E
        self.queries, self.keys = self.operands.rows(self.size), self.operands.by_channel()
        self.weights = scratch(self.operands.kind, n_key_tiles, self.size, KEY_TILE)
        self.shifts, self.sums, self.far_sums = (scratch("float", self.size, LANES) for _ in range(3))

    def start(self, q: Array, k: Array) -> None:
        def keep_highest(row: Value, column: int, logits: Value) -> None:
            _set(self.shifts.at(row), maximum(_get(self.shifts.at(row)), logits))

        for row in loop(0, self.size):
            self.operands.copy(q.at(row), self.queries.at(row))
            _set(self.shifts.at(row), floats(EMPTY))
        self._logits(k, constant(0), keep_highest)
        for row in loop(0, self.size):
            _set(self.shifts.at(row), reduce_lanes(maximum, _get(self.shifts.at(row))).broadcast(LANES))

    def exponentiate(self, k: Array, stops: Array) -> Value:
        """Fills `weights` with exp2(logit - shift), and `sums`, again with a higher shift if they overflow.

        Returns the number of key tiles.
        """
        first, last, overflowed = Variable(k.shape[0]), Variable(0), Variable(1)
        for row in loop(0, self.size):
            first.value, last.value = minimum(first.value, stops[row]), maximum(last.value, stops[row])
        n_unmasked, n_tiles = first.value // KEY_TILE, round_up(last.value, KEY_TILE) // KEY_TILE

        def keep(n: Value, is_masked: bool, row: Value, column: int, logits: Value) -> None:
            x = minimum(maximum(logits - _get(self.shifts.at(row)), _LOWEST), _HIGHEST)
            x = rough_exp2(x) if self.operands.paired else exp2(x)
            if is_masked:
                x = where(integers(range(LANES)) < (stops[row] - n * KEY_TILE - column).cast("trunc", "i32"), x, 0)
            self.operands.write_weights(self.weights.at(n, row), column, x)
            _set(self.sums.at(row), _get(self.sums.at(row)) + x)

        with repeat(lambda: (overflowed.value > 0) & (overflowed.value < _MOST_PASSES)):
            for row in loop(0, self.size):
                _set(self.sums.at(row), floats(0))
            for begin, end, is_masked in (0, n_unmasked, False), (n_unmasked, n_tiles, True):
                for n in loop(begin, end):
                    self._logits(k, n, functools.partial(keep, n, is_masked))
            n_passes, overflowed.value = overflowed.value, constant(0)
            for row in loop(0, self.size):
                with when((_get(self.sums.at(row)) >= 2.0**_HIGHEST).count() > 0):
                    _set(self.shifts.at(row), _get(self.shifts.at(row)) + _HIGHEST)
                    overflowed.value = n_passes + 1
        return n_tiles

    def normalize(self, n_tiles: Value, far: Array, by_key: Array, by_probe: Array) -> None:
        """Writes each key's mean squared probability, and each probe's sum of squares over the `far` keys."""
        for row in loop(0, self.size):
            _set(self.sums.at(row), floats(1) / reduce_lanes(operator.add, _get(self.sums.at(row))))
            _set(self.far_sums.at(row), floats(0))
        share = floats(1) / self.size.cast("sitofp", "float")
        for n in loop(0, n_tiles):
            is_far = where((n * KEY_TILE >= far[0]) & (n * KEY_TILE < far[1]), floats(1), 0)
            totals = [Variable(floats(0)) for _ in _COLUMNS]
            for row in loop(0, self.size):
                weights = (self.weights.at(n, row).read(x, LANES) * _get(self.sums.at(row)) for x in _COLUMNS)
                squares = [x * x for x in (maximum(x, 1e-15) for x in weights)]  # subnormal numbers are slow
                _set(
                    self.far_sums.at(row),
                    functools.reduce(operator.add, squares) * is_far + _get(self.far_sums.at(row)),
                )
                for total, x in zip(totals, squares, strict=True):
                    total.value += x
            for column, total in zip(_COLUMNS, totals, strict=True):
                by_key.write(n * KEY_TILE + column, total.value * share)
        for row in loop(0, self.size):
            by_probe[row] = reduce_lanes(operator.add, _get(self.far_sums.at(row)))

    def _logits(self, k: Array, n: Value, take: Callable[[Value, int, Value], None]) -> None:
        """Passes `take` each row, column and vector of the logits over tile n."""
        self.operands.pack_by_channel(lambda key: k.at(minimum(n * KEY_TILE + key, k.shape[0] - 1)), self.keys)

        def scaled(first: Value, step: int, column: int, dots: Value) -> None:
            take(first + step, column, dots * self.scale)

        for first in loop(0, self.size, _HEIGHT):
            for key in range(2 * _HEIGHT):  # the next tile, a little at a time
                k.at((n + 1) * KEY_TILE + (2 * first + key) % KEY_TILE).prefetch(self.operands.size)
            rows = [self.queries.at(first + step) for step in range(_HEIGHT)]
            self.operands.product(rows, self.keys, functools.partial(scaled, first))


def _get(vector: Array) -> Value:
    return vector.read(0, LANES)


def _set(vector: Array, x: Value) -> None:
    vector.write(0, x)


def _probe(
    by_key: Array, by_probe: Array, q: Array, heads: Array, stops: Array, far: Array, k: Array, scale: Value, size: int
) -> None:
    probes = _ProbeSet(q, k, by_key.shape[1] // KEY_TILE, scale, size)
    for n in tasks(q.shape[0]):
        probes.start(q.at(n), k.at(heads[n]))
        n_tiles = probes.exponentiate(k.at(heads[n]), stops.at(n))
        probes.normalize(n_tiles, far.at(n), by_key.at(n), by_probe.at(n))


def probe_llvm(probes: Probes, k: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    by_key = k.new_zeros(len(probes.q), round_up(k.shape[1], KEY_TILE), dtype=torch.float32)
    by_probe = by_key.new_empty(probes.q.shape[:2])
    launch(_probe, by_key, by_probe, dense(probes.q), *probes[1:], dense(k), float(scale), size=probes.q.shape[2])
    return by_key[:, : k.shape[1]], by_probe
