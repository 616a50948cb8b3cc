"""A decode step of Memory Sparse Attention with a list per head: the picks, and one softmax over all that is read."""

from typing import Any, NamedTuple

from torch import Tensor

from ..layout import Layout
from .language import Value, Variable, constant, loop, maximum, minimum, where
from .launch import LANES, dense, launch, tasks
from .memory import Array, scratch
from .one_query import add_values, clear, dots, softmax
from .row_topk import RowTopK


class Heads(NamedTuple):
    """Consecutive query heads that have one window."""

    first: int
    keys: Tensor  # (B, their KV heads, N, D)
    values: Tensor
    picks: Tensor  # (B, heads, 1, count) int32: slots, and -1 where unused
    window: int
    is_ring: bool  # then token i of a document lies at i % window, and otherwise at its slot


def _step(out: Array, q: Array, k: Array, v: Array, picks: Array, *rest: Any, size: int, selects: bool) -> None:
    starts, stops, first_head, window, ring, recent, unrotated, memory_k, memory_v, bias = rest
    (n_rows, n_heads, _, count), n_memory = picks.shape, constant(0) if bias is None else memory_k.shape[1]
    room = k.shape[2] + count + n_memory + LANES
    logits, places, sums = scratch("float", room), scratch("i64", room), scratch("float", size + LANES)
    row_topk, group = RowTopK(k.shape[2], count), n_heads // k.shape[1]

    def attend(batch: Value, own: Value) -> None:
        head, start, stop = first_head + own, starts.at(batch)[0], stops.at(batch)[0]
        query, slots = q.at(batch, head, 0), picks.at(batch, own, 0)
        keys, values = k.at(batch, own // group), v.at(batch, own // group)
        lo = maximum(start, stop - window)
        hi = maximum(lo, stop - recent)

        def place(slot: Value) -> Value:
            return where(ring > 0, (slot - start) % window, slot)

        if selects:
            dots(logits, 0, query, lambda n: keys.at(place(lo + n)), hi - lo, size)
            row_topk.write(logits, constant(0), hi - lo, slots)
            for n in loop(0, minimum(count, hi - lo)):
                slots[n] += lo
        found = Variable(0)
        for n in loop(0, count):
            places[found.value] = place(slots[n])
            found.value += ((slots[n] >= lo) & (slots[n] < hi)).count()
        for slot in loop(hi, stop):
            places[found.value] = place(slot)
            found.value += 1
        n_keys = found.value
        dots(logits, 0, query, lambda n: keys.at(places[n]), n_keys, size)
        if bias is not None:
            dots(logits, n_keys, unrotated.at(batch, head, 0), memory_k.at(head // group).at, n_memory, size)
            for n in loop(n_keys, n_keys + n_memory):
                logits[n] += bias[head] * size**0.5
        softmax(logits, n_keys + n_memory, size**-0.5)
        clear(sums, size)
        add_values(sums, logits, 0, lambda n: values.at(places[n]), n_keys, size)
        if bias is not None:
            add_values(sums, logits, n_keys, memory_v.at(head // group).at, n_memory, size)
        for column in range(0, size, LANES):
            out.at(batch, head, 0).write(column, sums.read(column, LANES), size - column)

    for task in tasks(n_rows * n_heads):
        attend(task // n_heads, task % n_heads)


def topk_step_llvm(
    out: Tensor, q: Tensor, heads: Heads, layout: Layout, recent: int, selects: bool, memory: list[Tensor] | None
) -> None:
    """Fills these heads of `out` (B, H, 1, D). If it `selects`, it first fills their picks, by the highest logits.

    `memory` holds the queries before RoPE, the memory tokens' keys and values (Hkv, M, D), and their bias (H,).
    """
    size, n_slots = q.shape[3], layout.n_slots
    settings = heads.first, min(heads.window, n_slots), int(heads.is_ring), min(recent, n_slots)
    tensors = out, dense(q), heads.keys, heads.values, heads.picks, layout.start, layout.stop
    learned = [None] * 4 if memory is None else map(dense, memory)
    launch(_step, *tensors, *settings, *learned, size=size, selects=selects)
