"""Top-k selection. Each thread holds the logits of a few queries at a time."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from ..types import EMPTY, ScoringHeads, TopK
from .language import Value, Variable, call, constant, loop, maximum, minimum, reduce_lanes, when, where
from .launch import LANES, dense, launch, tasks
from .memory import ARGUMENTS, RESULT, Array, scratch
from .row_topk import RowTopK
from .tile_iterator import Bounds, QueryTile
from .tile_math import HEIGHT, KEY_TILE, LOG2_E, Operands, exp2, floats, logaddexp2, round_up, write_to

_ROWS = 48  # enough to pay for packing the keys
_UNDERFLOWED = -2  # as a query's first pick, until it is ranked again


def _table(n_rows: Value, n_keys: Value) -> Array:
    """Rows with room after the last key, and a length that spreads them over the cache's sets."""
    return scratch("float", n_rows, round_up(n_keys, KEY_TILE) + LANES)


class _Scorer:
    """Scratch space for one `ScoringHeads`. The heads that it scores at once share a KV head and a list."""

    def __init__(self, arguments: tuple[Any, ...], n_lists: Value, length: Value, head_size: int) -> None:
        self.q, self.k, lo, hi, self.offset = arguments
        self.span, self.heads = Bounds(lo, hi, self.k.shape[2]), self.q.shape[1]
        self.group, self.operands = self.heads // maximum(self.k.shape[1], n_lists), Operands(head_size, self.q, self.k)
        n_rows = round_up(length * self.group, HEIGHT)
        self.queries, self.keys = self.operands.rows(n_rows), self.operands.by_channel()
        self.logits = _table(n_rows, self.k.shape[2])

    def score(self, tile: QueryTile, span: Bounds) -> None:
        """Fills `logits`, which are not yet scaled."""
        for row, index in tile.rows():
            self.operands.copy(self.q.at(*index), self.queries.at(row))
        keys, last = tile.shared(self.k, self.heads), self.k.shape[2] - 1

        def key(first: Value, n: Value) -> Array:
            keys.at(first + n + KEY_TILE).prefetch(self.operands.size)
            return keys.at(minimum(first + n, last))

        for first in span.key_tiles(tile):
            self.operands.pack_by_channel(functools.partial(key, first), self.keys)
            for n in loop(0, tile.length * tile.group, HEIGHT):
                rows = [n + step for step in range(HEIGHT)]
                targets = [self.logits.at(row, first).words() for row in rows]
                self.operands.product([self.queries.at(row) for row in rows], self.keys, write_to(targets))

    def add_probabilities(
        self, tile: QueryTile, query: Value, scale: Value, scores: Array, first: Value, stop: Value, log: bool
    ) -> None:
        """Adds the softmax of each of the query's heads to scores[first:stop]. With `log`, those are in log2."""
        lo, hi = self.span.of(tile, query)
        offset = constant(0) if self.offset is None else self.offset.at(tile.batch)[0]
        for head in loop(0, tile.group):
            logits = self.logits.at(query * tile.group + head)
            maxima = Variable(floats(-3e38))
            row_sum = Variable(floats(0))
            logits.write(hi, floats(-float("inf")))
            for n in loop(lo, hi, LANES):
                maxima.value = maximum(maxima.value, logits.read(n, LANES))
            highest = reduce_lanes(maximum, maxima.value)
            for n in loop(lo, hi, LANES):
                exponents = (logits.read(n, LANES) - highest) * (scale * LOG2_E)
                weights = exp2(exponents)
                logits.write(n, exponents if log else weights)
                row_sum.value += weights
            logits.write(hi, floats(-float("inf") if log else 0))
            total = reduce_lanes(operator.add, row_sum.value)
            normalizer = call("float", 0, "llvm.log.f32", total) * LOG2_E if log else floats(1) / total
            for n in loop(maximum(lo, first - offset), minimum(hi, stop - offset), LANES):
                old, own = scores.read(n + offset, LANES), logits.read(n, LANES)
                scores.write(n + offset, logaddexp2(old, own - normalizer) if log else old + own * normalizer)


def _pool(scores: Array, start: Value, stop: Value, pool: Value, log: bool) -> None:
    """scores[n] becomes the sum of scores[n * pool : (n + 1) * pool], for start <= n < stop."""
    for n in loop(start, stop):
        total = Variable(floats(EMPTY) if log else constant(0, "float"))
        for key in loop(n * pool, (n + 1) * pool):
            total.value = logaddexp2(total.value, scores[key].broadcast(LANES)) if log else total.value + scores[key]
        scores[n] = reduce_lanes(maximum, total.value) if log else total.value


def _select(
    picks: Array,
    lo: Array,
    hi: Array,
    pool: Value,
    length: Value,
    scale: Value,
    *flat: Any,
    head_size: int,
    rank_by: str,
) -> None:
    """Fills `picks` (B, lists, T, count), in tiles of `length` queries. `flat` has five arguments for each scorer.

    Ranking by "probability" flags the queries where that underflows, and returns 1 if there are any. Ranking by
    "log probability" redoes those queries.
    """
    batch_size, n_lists, n_queries, count = picks.shape
    summed, log = rank_by != "logit", rank_by == "log probability"
    sharing = n_lists if summed else constant(1)
    scorers = [_Scorer(flat[n : n + 5], sharing, length, head_size) for n in range(0, len(flat), 5)]
    last, n_tiles = scorers[-1], round_up(n_queries, length) // length
    candidates, n_head_sets = Bounds(lo, hi, last.span.n_keys // pool), n_lists if summed else last.k.shape[1]
    row_topk, table = RowTopK(candidates.n_keys, count), _table(length if summed else constant(0), last.span.n_keys)
    for task in tasks(batch_size * n_head_sets * n_tiles):
        batch, head_set, first = task // n_tiles // n_head_sets, task // n_tiles % n_head_sets, task % n_tiles * length
        tile = QueryTile(batch, head_set * last.group, last.group, first, minimum(n_queries - first, length))
        if not summed:
            last.score(tile, candidates)
            for row, index in tile.rows():
                row_topk.write(last.logits.at(row), *candidates.of(tile, index[2] - first), picks.at(*index))
            continue
        lists, n_wanted = picks.at(batch, head_set), Variable(0)
        for query in loop(0, tile.length):
            n_wanted.value += lists.at(first + query)[0].equals(_UNDERFLOWED).count() if log else 1
            start, stop = candidates.of(tile, query)
            for n in loop(start * pool, stop * pool, LANES):
                table.at(query).write(n, floats(EMPTY if log else 0))
        tile = tile._replace(length=where(n_wanted.value > 0, tile.length, 0))
        for scorer in scorers:
            per_list = scorer.heads // n_lists
            for head in loop(head_set * per_list, (head_set + 1) * per_list, scorer.group):
                own = tile._replace(head=head, group=scorer.group)
                scorer.score(own, scorer.span)
                for query in loop(0, tile.length):
                    start, stop = candidates.of(tile, query)
                    scorer.add_probabilities(own, query, scale, table.at(query), start * pool, stop * pool, log)
        for query in loop(0, tile.length):
            scores, target, (start, stop) = table.at(query), lists.at(first + query), candidates.of(tile, query)
            with when(target[0].equals(_UNDERFLOWED) if log else constant(1, "i1")):
                with when(pool > 1):
                    _pool(scores, start, stop, pool, log)
                row_topk.write(scores, start, stop, target)
                if not log:
                    with when(row_topk.underflowed(start, stop)):
                        target[0], ARGUMENTS[RESULT] = _UNDERFLOWED, 1


def select_llvm(scorers: list[ScoringHeads], topk: TopK, scale: float) -> Tensor:
    (candidates, count, lists, pool), (q, k, *_) = topk, scorers[-1]
    batch, heads, length, head_size = q.shape
    picks = q.new_empty(batch, lists or heads, length, count, dtype=torch.int32)
    tile_length = min(max(_ROWS * k.shape[1] // heads, 1), length)
    flat = [x for s in scorers for x in (dense(s.q), dense(s.k), s.span.lo, s.span.hi, s.offset)]
    arguments = picks, candidates.lo, candidates.hi, pool, tile_length, float(scale), *flat
    if launch(_select, *arguments, head_size=head_size, rank_by="logit" if lists is None else "probability"):
        launch(_select, *arguments, head_size=head_size, rank_by="log probability")
    return picks
