"""Top-k selection by quantised keys, for the few queries of a decode step. See `Primitives.approximate_select`.

One kernel takes each head's exponentials, a chunk of keys to a task, so that one row keeps every thread busy. A second
sums the probabilities over each list's heads, and picks.
"""

import functools
import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ..key_codes import BLOCK
from ..types import EMPTY, ScoringHeads, TopK
from .language import (
    Value,
    Variable,
    call,
    constant,
    integers,
    loop,
    maximum,
    minimum,
    reduce_lanes,
    repeat,
    shuffle,
    when,
    where,
)
from .launch import AVX512, HAS_BYTE_DOT, LANES, dense, launch, tasks
from .memory import Array, scratch
from .quantized_keys import EightBitKeys, FourBitKeys
from .row_topk import RowTopK
from .tile_math import LOG2_E, exp2, floats, rough_exp2, round_up

_CHUNK = 8 * BLOCK  # keys, whose logits stay in the first-level cache
_UNROLL = 4 * LANES
_HEADS = 4  # per pass over a block
_QUERIES = 8  # per launch, which bounds the memory for a long draft
_MOST = 63  # of a query's bytes, so that two products with 255 fit in 16 bits


class _ByteDots:
    """Adds to each lane the dot product of its four bytes. The unsigned ones are at most `largest`."""

    def __init__(self, largest: int) -> None:
        self.sums = [constant(0, "i32", LANES)] * 2  # two chains hide the latency
        self.pairs: list[Value] = []  # 16-bit sums that are not yet in those
        self.most_pairs = 2**15 // (2 * largest * _MOST)

    def add(self, unsigned: Value, signed: Value) -> None:
        if HAS_BYTE_DOT:
            added = call("i32", LANES, "llvm.x86.avx512.vpdpbusd.512", self.sums[0], unsigned, signed)
            self.sums = [self.sums[1], added]
            return
        name = "llvm.x86.avx512.pmaddubs.w.512" if AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
        pairs = call("i16", 2 * LANES, name, *(x.bits_as("i8", 4 * LANES) for x in (unsigned, signed)))
        self.pairs.append(self.pairs[-1] + pairs if self.pairs else pairs)
        if len(self.pairs) == self.most_pairs:
            self._widen()

    def total(self) -> Value:
        if self.pairs:
            self._widen()
        return self.sums[0] + self.sums[1]

    def _widen(self) -> None:
        name = "llvm.x86.avx512.pmaddw.d.512" if AVX512 else "llvm.x86.avx2.pmadd.wd"
        self.sums[0] += call("i32", LANES, name, self.pairs[-1], constant(1, "i16", 2 * LANES))
        self.pairs = []


def _quantize_query(q: Array, keys: Any, scale: Value, target: Array) -> tuple[Value, Value]:
    """Writes its bytes for this block. A logit is their dot product times the first result, plus the second."""
    columns = range(0, keys.size, LANES)
    channels = [(q.read(x, LANES, keys.operands.size - x) * scale, *keys.center_and_step(x)) for x in columns]
    weights = [x * step for x, _, step in channels]
    largest = reduce_lanes(maximum, functools.reduce(maximum, (maximum(x, x * -1) for x in weights)))
    unit, offset = maximum(largest, 1e-30) * (1 / _MOST), floats(0)
    inverse = constant(1, "float") / unit
    for column, (x, center, _), weight in zip(columns, channels, weights, strict=True):
        rounded = call("float", LANES, f"llvm.rint.v{LANES}f32", minimum(maximum(weight * inverse, -_MOST), _MOST))
        target.write(column, rounded.cast("fptosi", "i32").cast("trunc", "i8"))
        offset += x * center - rounded * (unit * keys.middle)
    return unit, reduce_lanes(operator.add, offset)


def _exponentials(
    weights: Array,
    statistics: Array,
    q: Array,
    k: Array,
    codes: Array,
    lo: Array,
    hi: Array,
    scale: Value,
    head_size: int,
    height: int,
) -> None:
    """Fills `weights` (B, T, H, keys from `lo` on) with exp2(logit - the chunk's highest), and `statistics`
    (B, T, H, 2, chunks) with that highest and the chunk's sum.
    """
    keys = (EightBitKeys if k.kind == "i8" else FourBitKeys)(k, head_size)
    kv_heads, group, n_chunks = k.shape[1], q.shape[1] // k.shape[1], weights.shape[3] // _CHUNK
    query_bytes, logits = scratch("i8", keys.size), scratch("float", group, _CHUNK + _UNROLL)
    query_words = scratch("i32", group, keys.size // 4, LANES)  # each in every lane, ready to be an operand
    units, offsets = scratch("float", group), scratch("float", group)
    n_tasks = q.shape[0] * kv_heads * n_chunks
    for task in tasks(n_tasks):
        rising = n_tasks - 1 - task
        batch, kv_head, chunk = rising // n_chunks // kv_heads, rising // n_chunks % kv_heads, rising % n_chunks
        for query in loop(0, q.shape[2]):
            start = lo.at(batch)[query] + chunk * _CHUNK
            length = minimum(minimum(hi.at(batch)[query], k.shape[2]) - start, _CHUNK)
            for first in loop(0, length, BLOCK):
                count, block = minimum(length - first, BLOCK), (chunk * _CHUNK + first) // BLOCK
                keys.load(k.at(batch, kv_head), start + first, start + first + count, codes.at(batch, kv_head), block)
                with when(first.equals(0)) if keys.has_one_range else nullcontext():
                    for head in loop(0, group):
                        own_q = q.at(batch, kv_head * group + head, query)
                        units[head], offsets[head] = _quantize_query(own_q, keys, scale, query_bytes)
                        for n in range(keys.size // 4):
                            word = query_bytes.words()[n].bits_as("i32")
                            query_words.at(head, n).write(0, word.broadcast(LANES))
                for first_head in loop(0, group, height):
                    heads = [minimum(first_head + n, group - 1) for n in range(height)]
                    affine = [(units[head], offsets[head]) for head in heads]
                    for key in loop(0, count, LANES):
                        sums = [_ByteDots(keys.largest) for _ in heads]
                        for place, word in keys.words(key):
                            for head, own in zip(heads, sums, strict=True):
                                own.add(word, query_words.at(head, place).read_bits(0, LANES))
                        for head, own, (unit, offset) in zip(heads, sums, affine, strict=True):
                            dots = own.total().cast("sitofp", "float") * unit + offset
                            logits.at(head).write(first + key, keys.scaled(key, dots))
            with when(length > 0):
                for head in loop(0, group):
                    index = batch, query, kv_head * group + head
                    highest, total = _exponentiate(logits.at(head), length, weights.at(*index, chunk * _CHUNK))
                    statistics.at(*index, 0)[chunk], statistics.at(*index, 1)[chunk] = highest, total


def _exponentiate(logits: Array, length: Value, target: Array) -> tuple[Value, Value]:
    steps = range(0, _UNROLL, LANES)
    for step in steps:
        logits.write(length + step, floats(EMPTY))
    maxima, total = Variable(floats(EMPTY)), Variable(floats(0))
    for n in loop(0, length, _UNROLL):
        maxima.value = maximum(functools.reduce(maximum, (logits.read(n + x, LANES) for x in steps)), maxima.value)
    highest, target = reduce_lanes(maximum, maxima.value), Array(target.pointer, target.kind, [None], [1])
    for n in loop(0, length, _UNROLL):
        x = rough_exp2(maximum(logits.read(n, _UNROLL) - highest, -60))  # the floor avoids subnormal numbers
        target.write(n, (x.bits_as("i32") >> 16).cast("trunc", target.kind))
        total.value += functools.reduce(operator.add, (shuffle(x, x, range(n, n + LANES)) for n in steps))
    return highest, reduce_lanes(operator.add, total.value)


def _pick(
    picks: Array, weights: Array, statistics: Array, lo: Array, hi: Array, last: Array, sample: Array, n_keys: Value
) -> None:
    """Fills `picks` (B, lists, T, count + n) from the keys between `lo` and `last`, and then from `sample`."""
    (n_rows, n_lists, n_queries), room = picks.shape[:3], weights.shape[3]
    count = picks.shape[3] - sample.shape[3]
    group, row_topk, scores = weights.shape[2] // n_lists, RowTopK(room, count), scratch("float", room + LANES)
    factors = scratch("float", group, statistics.shape[4])
    for task in tasks(n_rows * n_lists * n_queries):
        batch, own, query = task // n_queries // n_lists, task // n_queries % n_lists, task % n_queries
        start, heads = lo.at(batch)[query], weights.at(batch, query)
        n_chunks = round_up(maximum(minimum(hi.at(batch)[query], n_keys) - start, 0), _CHUNK) // _CHUNK
        n_candidates = maximum(minimum(last.at(batch)[query], n_keys) - start, 0)
        for head in loop(0, group):
            _normalizers(statistics.at(batch, query, own * group + head), n_chunks, factors.at(head))
        for first in loop(0, n_candidates, BLOCK):
            totals = [Variable(floats(0)) for _ in range(0, BLOCK, LANES)]
            for head in loop(0, group):
                factor, row = factors.at(head)[first // _CHUNK], heads.at(own * group + head)
                for n, total in enumerate(totals):
                    total.value += row.read(first + n * LANES, LANES) * factor
            for n, total in enumerate(totals):
                scores.write(first + n * LANES, total.value)
        target = picks.at(batch, own, query)
        row_topk.write(scores, constant(0), n_candidates, target)
        for place in loop(0, n_picked := minimum(count, n_candidates)):
            target[place] += start
        _add_sample(target, n_picked, count, sample.at(batch, 0, query))


def _add_sample(picks: Array, n_picked: Value, first: Value, sample: Array) -> None:
    """Writes it from `first` on, with -1 for what has been picked. Both rise."""
    place = Variable(0)
    for n in loop(0, sample.shape[0]):
        key = sample[n]
        with repeat(lambda key=key: (place.value < n_picked) & (picks[place.value] < key)):  # type: ignore[misc]
            place.value += 1
        picks[first + n] = where((place.value < n_picked) & picks[place.value].equals(key), -1, key)


def _normalizers(statistics: Array, n_chunks: Value, factors: Array) -> None:
    """What turns each chunk's exponentials into probabilities."""

    def read(row: int, first: Value, fill: float) -> Value:
        exists = integers(range(LANES)) < (n_chunks - first).cast("trunc", "i32")
        return where(exists, statistics.at(row).read(first, LANES), fill)

    maxima, total = Variable(floats(EMPTY)), Variable(floats(0))
    for n in loop(0, n_chunks, LANES):
        maxima.value = maximum(read(0, n, EMPTY), maxima.value)
    highest = reduce_lanes(maximum, maxima.value)
    for n in loop(0, n_chunks, LANES):
        factors.write(n, exp2(maximum(read(0, n, EMPTY) - highest, -50)))
        total.value += factors.read(n, LANES) * read(1, n, 0)
    for n in loop(0, n_chunks, LANES):
        factors.write(n, factors.read(n, LANES) / reduce_lanes(operator.add, total.value))


def approximate_select_llvm(
    scorer: ScoringHeads,
    codes: Tensor,
    topk: TopK,
    sample: Tensor,
    scale: float,
    gather: Callable[[Tensor, int], Tensor] | None = None,
) -> Tensor:
    """Under tensor parallelism, `gather` adds the other processes' heads along a dimension."""
    q, k, (batch, heads, length, size) = dense(scorer.q), dense(scorer.k), scorer.q.shape
    picks = q.new_empty(batch, topk.lists or heads, length, topk.count + sample.shape[3], dtype=torch.int32)
    n_chunks, at_once = round_up(k.shape[2], _CHUNK) // _CHUNK, min(length, _QUERIES)
    weights = q.new_empty(batch, at_once, heads, n_chunks * _CHUNK, dtype=torch.bfloat16)
    statistics = q.new_empty(batch, at_once, heads, 2, round_up(n_chunks, LANES), dtype=torch.float32)
    constants = {"head_size": size, "height": min(heads // k.shape[1], _HEADS)}
    whole = q, picks, scorer.span.lo, scorer.span.hi, topk.candidates.hi, sample
    parts = [whole] if length == at_once else zip(*(x.split(at_once, min(x.ndim - 1, 2)) for x in whole), strict=True)
    for own_q, own_picks, lo, hi, last, own_sample in parts:
        launch(_exponentials, weights, statistics, own_q, k, codes, lo, hi, scale * LOG2_E, **constants)
        by_head = (x if gather is None else gather(x, 2) for x in (weights, statistics))
        launch(_pick, own_picks, *by_head, lo, hi, last, own_sample, k.shape[2])
    return picks
