"""Attention over bands and listed blocks, and its gradients. Logits are in base 2 inside the kernels."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..types import EMPTY, AttentionParams, Partial
from .language import Value, across, call, loop, maximum, minimum, when, where
from .launch import LANES, dense, launch, tasks
from .memory import Array, scratch
from .tile_math import CHUNK, LOG2_E, Operands, add_to, exp2, floats, multiply, round_up, write_to
from .walk import Bounds, ByChunk, ByQuery, Run, Walk

_SLAB = 24  # rows whose scores are held at once
_RUN_NUMBERS = 3 * 2**15  # a run's sums stay in the second-level cache
_SLACK = 8  # a row's sums are rescaled only when a logit exceeds its reference by this much
_GATHER_BELOW = 16  # block size
_KEY_COLUMNS = range(0, CHUNK, LANES)
_NO_LISTS = torch.empty(1, 1, 1, 0, dtype=torch.int32, device="cpu")


class _Call:
    """What both kernels start from."""

    def __init__(self, arguments: tuple[Any, ...], head_size: int, walk: type[Walk]) -> None:
        self.q, self.k, self.v, lo, hi, ids, size, skips, self.group, self.length, self.scale = arguments
        self.walk = walk(Bounds(lo, hi, self.k.shape[2]), ids, size, skips, self.length, self.group)
        self.operands, self.n_rows = Operands(head_size, self.q, self.k, self.v), self.walk.spare_row + 1
        self.heads, self.n_units = self.q.shape[1], self.q.shape[1] // self.group
        self.n_runs = round_up(self.q.shape[2], self.length) // self.length
        self.queries, self.keys = self.operands.rows(self.n_rows), self.operands.by_channel()
        self.sums = scratch("float", self.n_rows, self.operands.padded)  # of the output, or of the queries' gradient
        self.logits, self.weights = scratch("float", _SLAB, CHUNK), scratch(self.operands.kind, _SLAB, CHUNK)

    def start(self, batch: Value, unit: Value, n: Value) -> Run:
        first = n * self.length
        run = Run(batch, unit * self.group, self.group, first, minimum(self.q.shape[2] - first, self.length))
        for row, index in run.rows():
            self.operands.copy(self.q.at(*index), self.queries.at(row))
            for column in self.operands.columns:
                self.sums.at(row).write(column, floats(0))
        return run

    def chunk_of(self, x: Array, run: Run) -> Callable[[Value], Array]:
        head = run.shared(x, self.heads)
        return lambda n: head.at(self.walk.keys[n])

    def score(self, rows: Array, packed: Array, first: Value, count: Value, scores: Array) -> None:
        """A slab's rows times a chunk that is packed by channel."""
        for n in loop(0, count, self.walk.height):
            here = [n + step for step in range(self.walk.height)]
            left = [rows.at(self.walk.rows[first + x]) for x in here]
            self.operands.product(left, packed, write_to([scores.at(x) for x in here]))

    def seen_logits(self, first: Value, n: Value) -> list[Value]:
        row, scale = self.logits.at(n), self.scale * LOG2_E
        return [self.walk.hide_unseen(first + n, column, row.read(column, LANES) * scale) for column in _KEY_COLUMNS]

    def add_weighted(self, packed: Array, first: Value, count: Value) -> None:
        """Adds to the sums a slab's weights times a chunk that is packed by key."""
        for n in loop(0, count, self.walk.height):
            here = [n + step for step in range(self.walk.height)]
            sums = [self.sums.at(self.walk.rows[first + x]) for x in here]
            self.operands.product([self.weights.at(x) for x in here], packed, add_to(sums))

    def write_sums(self, row: Value, factor: Value, target: Array) -> None:
        for column in self.operands.columns:
            target.write(column, self.sums.at(row).read(column, LANES) * factor, self.operands.size - column)


def _forward(out: Array, lse: Array, *arguments: Any, head_size: int, walk: type[Walk]) -> None:
    this = _Call(arguments, head_size, walk)
    operands, values = this.operands, this.operands.by_key()
    references, masses = scratch("float", this.n_rows), scratch("float", this.n_rows, LANES)
    for task in tasks(this.q.shape[0] * this.n_units * this.n_runs):
        unit = task // this.n_runs
        run = this.start(unit // this.n_units, unit % this.n_units, task % this.n_runs)
        for row, _ in run.rows():
            references[row] = EMPTY
            masses.at(row).write(0, floats(0))
        for _ in this.walk.chunks(run, this.heads):
            operands.pack_by_channel(this.chunk_of(this.k, run), this.keys)
            operands.pack_by_key(this.chunk_of(this.v, run), values)
            for first, count in this.walk.slabs(_SLAB):
                this.score(this.queries, this.keys, first, count, this.logits)
                for n in loop(0, count):
                    row, logits = this.walk.rows[first + n], this.seen_logits(first, n)
                    top, mass = functools.reduce(maximum, logits), masses.at(row)
                    with when((top > references[row] + _SLACK).count() > 0):
                        highest = across(maximum, top)
                        shrink = exp2((references[row] - highest).spread(LANES))
                        references[row] = highest
                        mass.write(0, mass.read(0, LANES) * shrink)
                        this.write_sums(row, shrink, this.sums.at(row))
                    reference = references[row]
                    weights = [exp2(x - reference) for x in logits]
                    mass.write(0, functools.reduce(operator.add, weights) + mass.read(0, LANES))
                    for column, x in zip(_KEY_COLUMNS, weights, strict=True):
                        operands.write_weights(this.weights.at(n), column, x)
                this.add_weighted(values, first, count)
        for row, index in run.rows():
            total = across(operator.add, masses.at(row).read(0, LANES))
            this.write_sums(row, floats(1) / where(total.equals(0), 1, total), out.at(*index))
            logarithm = references[row] * math.log(2) + call("float", 0, "llvm.log.f32", total)
            lse.at(*index[:2])[index[2]] = where(total.equals(0), EMPTY, logarithm)


def _add_to_keys(this: _Call, weights: Array, rows: Array, first: Value, count: Value, grad: Array) -> None:
    """Adds to the chunk's gradient a slab's transposed weights times its rows."""
    height = 4
    for key in loop(0, CHUNK, height):
        multiply(
            lambda n, key=key: [weights.at(n)[key + step] for step in range(height)],  # type: ignore[misc]
            lambda n, column: rows.at(this.walk.rows[first + n]).read(column, LANES),
            count,
            this.operands.size,
            height,
            add_to([grad.at(this.walk.keys[key + step]) for step in range(height)]),
        )


def _backward(
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array,
    d_q: Array,
    d_k: Array,
    d_v: Array,
    *arguments: Any,
    head_size: int,
    walk: type[Walk],
) -> None:
    """d_k and d_v are (shares, B, Hkv, N, padded D). Each task adds to a part of its own, in a fixed order."""
    this = _Call(arguments, head_size, walk)
    operands, (n_shares, batch_size, kv_heads) = this.operands, d_k.shape[:3]
    d_rows, values, keys = operands.rows(this.n_rows), operands.by_channel(), operands.by_key()
    references, deltas = (scratch("float", this.n_rows) for _ in range(2))
    d_logits, units_per_head = scratch("float", _SLAB, CHUNK), this.n_units // kv_heads
    for task in tasks(n_shares * batch_size * kv_heads):
        part = share, batch, kv_head = task % n_shares, task // n_shares // kv_heads, task // n_shares % kv_heads
        for piece in loop(share, units_per_head * this.n_runs, n_shares):
            run = this.start(batch, kv_head * units_per_head + piece // this.n_runs, piece % this.n_runs)
            for row, index in run.rows():
                operands.copy(d_out.at(*index), d_rows.at(row))
                products = (
                    out.at(*index).read(column, LANES, head_size - column) * d_rows.at(row).read(column, LANES)
                    for column in operands.columns
                )
                delta = across(operator.add, functools.reduce(operator.add, products))
                deltas[row] = delta - d_lse.at(*index[:2])[index[2]]
                references[row] = lse.at(*index[:2])[index[2]] * LOG2_E
            for _ in this.walk.chunks(run, this.heads):
                operands.pack_by_channel(this.chunk_of(this.k, run), this.keys)
                operands.pack_by_channel(this.chunk_of(this.v, run), values)
                operands.pack_by_key(this.chunk_of(this.k, run), keys)
                for first, count in this.walk.slabs(_SLAB):
                    this.score(this.queries, this.keys, first, count, this.logits)
                    this.score(d_rows, values, first, count, d_logits)
                    for n in loop(0, count):
                        row = this.walk.rows[first + n]
                        reference, delta = references[row], deltas[row]
                        for column, logits in zip(_KEY_COLUMNS, this.seen_logits(first, n), strict=True):
                            weights = exp2(minimum(logits - reference, 1))
                            slopes = weights * (d_logits.at(n).read(column, LANES) - delta) * this.scale
                            this.logits.at(n).write(column, weights)
                            d_logits.at(n).write(column, slopes)
                            operands.write_weights(this.weights.at(n), column, slopes)
                    this.add_weighted(keys, first, count)
                    _add_to_keys(this, d_logits, this.queries, first, count, d_k.at(*part))
                    _add_to_keys(this, this.logits, d_rows, first, count, d_v.at(*part))
            for row, index in run.rows():
                this.write_sums(row, floats(1), d_q.at(*index))


def _launch(
    kernel: Callable[..., None], own: list[Tensor], q: Tensor, k: Tensor, v: Tensor, params: AttentionParams
) -> None:
    batch, heads, length, head_size = q.shape
    ids, size = params.only or params.skip or (_NO_LISTS, 1)
    units = max(k.shape[1], ids.shape[1])  # sets of heads with one key head and one list
    group, skips = heads // units, int(params.only is None)
    enough_tasks = -(-length * batch * units // (4 * torch.get_num_threads()))
    run = max(min(_RUN_NUMBERS // (group * head_size), 512, enough_tasks, length), 1)
    walk = ByChunk if skips or size >= _GATHER_BELOW else ByQuery
    shared = params.span.lo, params.span.hi, ids, size, skips, group, run, float(params.scale)
    launch(kernel, *own, dense(q), dense(k), dense(v), *shared, head_size=head_size, walk=walk)


def _like_queries(q: Tensor) -> Tensor:
    """Token-major, as the projections on either side have it."""
    _, heads, length, size = q.shape
    return q.new_empty_strided(q.shape, (length * heads * size, size, heads * size, 1))


def attend_llvm(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Partial:
    result = Partial(_like_queries(q), q.new_empty(q.shape[:3], dtype=torch.float32))
    _launch(_forward, [*result], q, k, v, params)
    return result


def attend_llvm_backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, result: Partial, grad: Partial
) -> tuple[Tensor, Tensor, Tensor]:
    threads, n_heads, size = torch.get_num_threads(), len(q) * k.shape[1], q.shape[3]
    # Where key heads are too few to keep the threads evenly busy, several threads share one and are summed afterwards.
    n_shares = 1 if n_heads >= 4 * threads else min(threads // math.gcd(threads, n_heads), 8)
    shape = n_shares, len(q), *k.shape[1:3], round_up(size, LANES)
    d_q, shares = _like_queries(q), [q.new_zeros(shape, dtype=torch.float32) for _ in range(2)]
    _launch(_backward, [*result, dense(grad.out), grad.lse, d_q, *shares], q, k, v, params)
    d_k, d_v = (functools.reduce(Tensor.add_, x.unbind())[..., :size] for x in shares)
    return d_q, d_k.to(k.dtype), d_v.to(v.dtype)
