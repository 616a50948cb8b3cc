"""FlashAttention's forward and backward on a CPU, over spans and listed blocks.

These functions emit LLVM IR: `loop` and `when` run in the kernel, and plain Python loops are unrolled.
Logits are in base 2 inside the kernels. A head set is the query heads that share a KV head and a list.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..types import EMPTY, AttentionParams, Partial, Picks, Span
from .language import Value, call, loop, maximum, minimum, reduce_lanes, when, where
from .launch import LANES, dense, launch, tasks
from .memory import Array, scratch
from .tile_iterator import Bounds, ByKeyTile, ByPick, ByQuery, BySample, QueryTile, TileIterator
from .tile_math import KEY_TILE, LOG2_E, PANEL, Operands, add_to, exp2, floats, lane_sums, multiply, round_up, write_to

_ROW_BATCH = 24  # rows whose scores are held at once
_TILE_ELEMENTS = 3 * 2**15  # a query tile's sums stay in the second-level cache
_RESCALE_THRESHOLD = 8  # a row's sums are rescaled only when a logit exceeds its running maximum by this much
_KEYS_PER_SPLIT = 1024  # fewer take less time than merging the splits
_GATHER_BELOW = 16  # block size
_KEY_COLUMNS = range(0, KEY_TILE, LANES)
_KEY, _VALUE = range(2)
_NO_LISTS = torch.empty(1, 1, 1, 0, dtype=torch.int32, device="cpu")


class _KernelState:
    """The arguments and scratch space that the forward and the backward share."""

    may_pair = True

    def __init__(self, arguments: tuple[Any, ...], head_size: int, iterator: type[TileIterator]) -> None:
        self.q, self.k, self.v, lo, hi, ids, size, skips, self.group, self.length, self.scale = arguments
        self.iterator = iterator(Bounds(lo, hi, self.k.shape[2]), ids, size, skips, self.length, self.group)
        self.operands = Operands(head_size, self.q, self.k, self.v, may_pair=self.may_pair)
        self.n_rows = self.iterator.spare_row + 1
        self.heads, self.n_head_sets = self.q.shape[1], self.q.shape[1] // self.group
        self.n_tiles = round_up(self.q.shape[2], self.length) // self.length
        self.queries, self.keys = self.operands.rows(self.n_rows), self.operands.by_channel()
        self.sums = scratch("float", self.n_rows, self.operands.padded)  # of the output, or of the queries' gradient
        self.logits = scratch("float", _ROW_BATCH, KEY_TILE)
        self.weights = scratch(self.operands.kind, _ROW_BATCH, KEY_TILE)

    def start(self, batch: Value, head_set: Value, n: Value) -> QueryTile:
        first = n * self.length
        tile = QueryTile(batch, head_set * self.group, self.group, first, minimum(self.q.shape[2] - first, self.length))
        for row, index in tile.rows():
            self.operands.copy(self.q.at(*index), self.queries.at(row))
            for column in self.operands.columns:
                self.sums.at(row).write(column, floats(0))
        return tile

    def key_tile_of(self, x: Array, tile: QueryTile) -> Callable[[Value], Array]:
        head = tile.shared(x, self.heads)

        def key(n: Value) -> Array:
            head.at(self.iterator.upcoming(n)).prefetch(self.operands.size + 2 * (x.kind == "i8"))
            return head.at(self.iterator.keys[n])

        return key

    def score(self, rows: Array, packed: Array, first: Value, count: Value, scores: Array) -> None:
        """scores (count, KEY_TILE) = a batch of rows times a tile that is packed by channel."""
        for n in loop(0, count, self.iterator.height):
            here = [n + step for step in range(self.iterator.height)]
            left = [rows.at(self.iterator.rows[first + x]) for x in here]
            self.operands.product(left, packed, write_to([scores.at(x) for x in here]))

    def masked_logits(self, first: Value, n: Value) -> list[Value]:
        row, scale = self.logits.at(n), self.scale * LOG2_E
        return [
            self.iterator.mask_or_bias(first + n, column, row.read(column, LANES) * scale) for column in _KEY_COLUMNS
        ]

    def add_weighted(self, packed: Array, first: Value, count: Value) -> None:
        """Adds to `sums` a batch's weights (count, KEY_TILE) times a tile that is packed by key."""
        for n in loop(0, count, self.iterator.height):
            here = [n + step for step in range(self.iterator.height)]
            sums = [self.sums.at(self.iterator.rows[first + x]) for x in here]
            self.operands.product([self.weights.at(x) for x in here], packed, add_to(sums))

    def write_sums(self, row: Value, factor: Value, target: Array) -> None:
        for column in self.operands.columns:
            target.write(column, self.sums.at(row).read(column, LANES) * factor, self.operands.size - column)


class _Packed(_KernelState):
    """The forward's products, on copies of a tile's keys and values that many rows share."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.values = self.operands.by_key()

    def load(self, tile: QueryTile) -> None:
        self.operands.pack_by_channel(self.key_tile_of(self.k, tile), self.keys)
        self.operands.pack_by_key(self.key_tile_of(self.v, tile), self.values)

    def score_keys(self, first: Value, count: Value) -> None:
        self.score(self.queries, self.keys, first, count, self.logits)

    def add_values(self, first: Value, count: Value) -> None:
        self.add_weighted(self.values, first, count)


class _InPlace(_KernelState):
    """The same for the few heads of one query, `height` at a time. Copying a key would cost more than its products."""

    may_pair = False

    def __init__(self, height: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.height, self.addresses, self.scales = height, scratch("i64", 4, KEY_TILE), scratch("float", 2, KEY_TILE)

    def load(self, tile: QueryTile) -> None:
        """Notes where the keys and values of this tile and the next lie, so that no inner loop works that out."""
        heads = [tile.shared(x, self.heads) for x in (self.k, self.v)]
        for n in loop(0, KEY_TILE):
            for side, head in enumerate(heads):
                row = head.at(self.iterator.keys[n])
                self.addresses.at(side)[n] = row.pointer.cast("ptrtoint", "i64")
                self.addresses.at(2 + side)[n] = head.at(self.iterator.upcoming(n)).pointer.cast("ptrtoint", "i64")
                if head.kind == "i8":
                    self.scales.at(side)[n] = self.operands.scale_of(row)

    def score_keys(self, first: Value, count: Value) -> None:
        def products(queries: list[Array], n: Value) -> list[Value]:
            self._vector(_KEY, n, ahead=True).prefetch(self.operands.size + 2 * (self.k.kind == "i8"))
            key, sums = self._vector(_KEY, n), [floats(0)] * len(queries)
            for column in self.operands.columns:
                x = self._unscaled(key, column)
                sums = [total + x * query.read(column, LANES) for total, query in zip(sums, queries, strict=True)]
            return sums

        for here, rows in self._rows(first, count):
            queries = [self.queries.at(row) for row in rows]
            for key in loop(0, KEY_TILE, LANES):
                for n, logits in zip(here, lane_sums(products(queries, key + n) for n in range(LANES)), strict=True):
                    scaled = logits * self.scales.at(_KEY).read(key, LANES) if self.k.kind == "i8" else logits
                    self.logits.at(n).write(key, scaled)

    def add_values(self, first: Value, count: Value) -> None:
        size = self.operands.size
        n_passes, is_int8 = -(-size // PANEL), self.v.kind == "i8"
        for n in loop(0, count) if is_int8 else ():
            for column in _KEY_COLUMNS:
                row = self.weights.at(n)
                row.write(column, row.read(column, LANES) * self.scales.at(_VALUE).read(column, LANES))

        def value(key: Value, column: int) -> Value:
            if column % PANEL == 0:  # the next tile's values, spread evenly over the passes
                row, piece = (key + column // PANEL * KEY_TILE) // n_passes, key % n_passes * PANEL
                self._vector(_VALUE, row, ahead=True).at(piece).prefetch(min(PANEL, size) + 2 * is_int8)
            return self._unscaled(self._vector(_VALUE, key), column)

        def weights(here: list[Value], key: Value) -> list[Value]:
            return [self.weights.at(n)[key] for n in here]

        for here, rows in self._rows(first, count):
            sums = add_to([self.sums.at(row) for row in rows])
            multiply(functools.partial(weights, here), value, KEY_TILE, size, self.height, sums)

    def _vector(self, side: int, n: Value, ahead: bool = False) -> Array:
        address = self.addresses.at(side + 2 * ahead)[n]
        return Array(address.cast("inttoptr", "ptr"), (self.k, self.v)[side].kind, [None], [1])

    def _unscaled(self, vector: Array, column: int) -> Value:
        x = vector.read(column, LANES, self.operands.size - column)
        return x.cast("sitofp", "float") if vector.kind == "i8" else x

    def _rows(self, first: Value, count: Value) -> Iterator[tuple[list[Value], list[Value]]]:
        """Their places in the batch, and their numbers."""
        for n in loop(0, count, self.height):
            here = [n + step for step in range(self.height)]
            yield here, [self.iterator.rows[first + x] for x in here]


def _forward(
    out: Array, lse: Array, *arguments: Any, head_size: int, iterator: type[TileIterator], in_place: int = 0
) -> None:
    """Fills `out` (B, H, T, D) and `lse` (B, H, T) by online softmax. A task is one tile of queries of one head set.

    `in_place` is the height of `_InPlace`, or 0.
    """
    shared = arguments, head_size, iterator
    state: _Packed | _InPlace = _InPlace(in_place, *shared) if in_place else _Packed(*shared)
    operands = state.operands
    row_maxes, row_sums = scratch("float", state.n_rows), scratch("float", state.n_rows, LANES)
    for task in tasks(state.q.shape[0] * state.n_head_sets * state.n_tiles):
        head_set = task // state.n_tiles
        tile = state.start(head_set // state.n_head_sets, head_set % state.n_head_sets, task % state.n_tiles)
        for row, _ in tile.rows():
            row_maxes[row] = EMPTY
            row_sums.at(row).write(0, floats(0))
        for _ in state.iterator.key_tiles(tile, state.heads):
            state.load(tile)
            for first, count in state.iterator.row_batches(_ROW_BATCH):
                state.score_keys(first, count)
                for n in loop(0, count):
                    row, logits = state.iterator.rows[first + n], state.masked_logits(first, n)
                    maxima, row_sum = functools.reduce(maximum, logits), row_sums.at(row)
                    with when((maxima > row_maxes[row] + _RESCALE_THRESHOLD).count() > 0):
                        highest = reduce_lanes(maximum, maxima)
                        rescale = exp2((row_maxes[row] - highest).broadcast(LANES))
                        row_maxes[row] = highest
                        row_sum.write(0, row_sum.read(0, LANES) * rescale)
                        state.write_sums(row, rescale, state.sums.at(row))
                    row_max = row_maxes[row]
                    weights = [exp2(x - row_max, operands.degree) for x in logits]
                    row_sum.write(0, functools.reduce(operator.add, weights) + row_sum.read(0, LANES))
                    for column, x in zip(_KEY_COLUMNS, weights, strict=True):
                        operands.write_weights(state.weights.at(n), column, x)
                state.add_values(first, count)
        for row, index in tile.rows():
            total = reduce_lanes(operator.add, row_sums.at(row).read(0, LANES))
            state.write_sums(row, floats(1) / where(total.equals(0), 1, total), out.at(*index))
            logarithm = row_maxes[row] * math.log(2) + call("float", 0, "llvm.log.f32", total)
            lse.at(*index[:2])[index[2]] = where(total.equals(0), EMPTY, logarithm)


def _add_to_keys(state: _KernelState, weights: Array, rows: Array, first: Value, count: Value, grad: Array) -> None:
    """Adds to `grad` (N, D), at the tile's keys, a batch's transposed weights times its rows."""
    height = 4
    for key in loop(0, KEY_TILE, height):
        multiply(
            lambda n, key=key: [weights.at(n)[key + step] for step in range(height)],  # type: ignore[misc]
            lambda n, column: rows.at(state.iterator.rows[first + n]).read(column, LANES),
            count,
            state.operands.size,
            height,
            add_to([grad.at(state.iterator.keys[key + step]) for step in range(height)]),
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
    iterator: type[TileIterator],
) -> None:
    """Fills d_q (B, H, T, D), and adds to d_k and d_v (splits, B, Hkv, N, padded D), recomputing the weights from
    `lse`.

    Each task adds to a part of its own, in a fixed order, so results repeat exactly.
    """
    state = _KernelState(arguments, head_size, iterator)
    operands, (n_splits, batch_size, kv_heads) = state.operands, d_k.shape[:3]
    d_rows, values, keys = operands.rows(state.n_rows), operands.by_channel(), operands.by_key()
    row_maxes, deltas = (scratch("float", state.n_rows) for _ in range(2))
    d_logits, sets_per_kv_head = scratch("float", _ROW_BATCH, KEY_TILE), state.n_head_sets // kv_heads
    for task in tasks(n_splits * batch_size * kv_heads):
        part = split, batch, kv_head = task % n_splits, task // n_splits // kv_heads, task // n_splits % kv_heads
        for item in loop(split, sets_per_kv_head * state.n_tiles, n_splits):
            tile = state.start(batch, kv_head * sets_per_kv_head + item // state.n_tiles, item % state.n_tiles)
            for row, index in tile.rows():
                operands.copy(d_out.at(*index), d_rows.at(row))
                products = (
                    out.at(*index).read(column, LANES, head_size - column) * d_rows.at(row).read(column, LANES)
                    for column in operands.columns
                )
                delta = reduce_lanes(operator.add, functools.reduce(operator.add, products))
                deltas[row] = delta - d_lse.at(*index[:2])[index[2]]
                row_maxes[row] = lse.at(*index[:2])[index[2]] * LOG2_E
            for _ in state.iterator.key_tiles(tile, state.heads):
                operands.pack_by_channel(state.key_tile_of(state.k, tile), state.keys)
                operands.pack_by_channel(state.key_tile_of(state.v, tile), values)
                operands.pack_by_key(state.key_tile_of(state.k, tile), keys)
                for first, count in state.iterator.row_batches(_ROW_BATCH):
                    state.score(state.queries, state.keys, first, count, state.logits)
                    state.score(d_rows, values, first, count, d_logits)
                    for n in loop(0, count):
                        row = state.iterator.rows[first + n]
                        row_max, delta = row_maxes[row], deltas[row]
                        for column, logits in zip(_KEY_COLUMNS, state.masked_logits(first, n), strict=True):
                            weights = exp2(minimum(logits - row_max, 1))
                            d_dots = weights * (d_logits.at(n).read(column, LANES) - delta) * state.scale
                            state.logits.at(n).write(column, weights)
                            d_logits.at(n).write(column, d_dots)
                            operands.write_weights(state.weights.at(n), column, d_dots)
                    state.add_weighted(keys, first, count)
                    _add_to_keys(state, d_logits, state.queries, first, count, d_k.at(*part))
                    _add_to_keys(state, state.logits, d_rows, first, count, d_v.at(*part))
            for row, index in tile.rows():
                state.write_sums(row, floats(1), d_q.at(*index))


def _launch(
    kernel: Callable[..., None],
    own: list[Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: AttentionParams,
    longest_tile: int = 512,
) -> None:
    batch, heads, length, head_size = q.shape
    ids, size = params.only or params.skip or (_NO_LISTS, 1)
    head_sets = max(k.shape[1], ids.shape[1])  # sets of heads with one key head and one list
    group, skips = heads // head_sets, int(params.only is None)
    enough_tasks = -(-length * batch * head_sets // (4 * torch.get_num_threads()))
    tile = max(min(_TILE_ELEMENTS // (group * head_size), longest_tile, enough_tasks, length), 1)
    iterator = ByKeyTile if skips or size >= _GATHER_BELOW else ByQuery
    shared = params.span.lo, params.span.hi, ids, size, skips, group, tile, float(params.scale)
    constants: dict[str, Any] = {"head_size": head_size, "iterator": iterator}
    if kernel is _forward and (length == 1 or longest_tile == 1 or iterator is ByQuery):
        constants["in_place"] = _in_place_height(group)
    launch(kernel, *own, dense(q), dense(k), dense(v), *shared, **constants)


def _in_place_height(group: int) -> int:
    """Equal passes of at most four heads, or 0 where packing the keys pays."""
    return -(-group // -(-group // 4)) if group <= 8 else 0


def _like_queries(q: Tensor) -> Tensor:
    """Token-major, as the projections on either side have it."""
    _, heads, length, size = q.shape
    return q.new_empty_strided(q.shape, (length * heads * size, size, heads * size, 1))


def _even_splits(n_tasks: int) -> int:
    """Into how many parts to split each task, where they are too few to keep the threads evenly busy."""
    threads = torch.get_num_threads()
    return 1 if n_tasks >= 4 * threads else threads // math.gcd(threads, n_tasks)


def _attend_in_splits(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, n_splits: int) -> Partial:
    """One query as several, which each see a part of its span (Flash-Decoding, Dao et al., 2023)."""

    def split() -> Span:
        lo, hi = params.span.lo.long(), params.span.hi
        edges = lo + (hi - lo).clamp(min=0) * torch.arange(n_splits + 1, device=lo.device) // n_splits
        return Span(edges[:, :-1], edges[:, 1:])

    parts = q.expand(-1, -1, n_splits, -1)
    out, lse = (q.new_empty(shape, dtype=torch.float32) for shape in (parts.shape, parts.shape[:3]))
    _launch(_forward, [out, lse], parts, k, v, params._replace(span=params.span.once(n_splits, split)), 1)
    return Partial((lse.softmax(2)[:, :, None] @ out).to(q.dtype), lse.logsumexp(2, keepdim=True))


def attend_llvm(q: Tensor, k: Tensor, v: Tensor, params: AttentionParams) -> Partial:
    if q.shape[2] == 1:
        ids, size = params.only or (_NO_LISTS, 0)
        n_keys = min(ids.shape[3] * size or k.shape[2], params.span.width)
        n_splits = min(_even_splits(len(q) * max(k.shape[1], ids.shape[1])), n_keys // _KEYS_PER_SPLIT)
        if n_splits > 1:
            return _attend_in_splits(q, k, v, params, n_splits)
    result = Partial(_like_queries(q), q.new_empty(q.shape[:3], dtype=torch.float32))
    _launch(_forward, [*result], q, k, v, params)
    return result


def attend_picked_llvm(q: Tensor, k: Tensor, v: Tensor, near: Span, picks: Picks, scale: float) -> Partial:
    out, lse = _like_queries(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    group = q.shape[1] // max(k.shape[1], picks.ids.shape[1])
    arguments = out, lse, dense(q), dense(k), dense(v), near.lo, near.hi, *picks, group, 1, float(scale)
    launch(_forward, *arguments, head_size=q.shape[3], iterator=ByPick, in_place=_in_place_height(group))
    return Partial(out, lse)


def attend_sampled_llvm(q: Tensor, k: Tensor, v: Tensor, probabilities: Tensor, scale: float) -> Partial:
    q, k, v = (dense(x)[None] for x in (q, k, v))
    out, lse = _like_queries(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    group, tile = q.shape[1] // k.shape[1], q.shape[2] // probabilities.shape[1]
    shared = None, None, probabilities[None], 1, 0, group, tile, float(scale)
    launch(_forward, out, lse, q, k, v, *shared, head_size=q.shape[3], iterator=BySample)
    return Partial(out[0], lse[0])


def attend_llvm_backward(
    q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, result: Partial, grad: Partial
) -> tuple[Tensor, Tensor, Tensor]:
    n_splits, size = min(_even_splits(len(q) * k.shape[1]), 8), q.shape[3]
    shape = n_splits, len(q), *k.shape[1:3], round_up(size, LANES)
    d_q, partials = _like_queries(q), [q.new_zeros(shape, dtype=torch.float32) for _ in range(2)]
    _launch(_backward, [*result, dense(grad.out), grad.lse, d_q, *partials], q, k, v, params)
    d_k, d_v = (functools.reduce(Tensor.add_, x.unbind())[..., :size] for x in partials)
    return d_q, d_k.to(k.dtype), d_v.to(v.dtype)
