"""Merging results that several programs computed for the same query."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, head_sizes
from .tile_math import LOG2E, NOTHING, softmax_start, softmax_store, store_vectors


@triton.jit(do_not_specialize=["n_parts", "n_places", "together"])
def _combine_kernel(
    parts_at: tl.tensor, part_lse_at: tl.tensor, out_at: tl.tensor, lse_at: tl.tensor,
    n_parts: tl.tensor, n_places: tl.tensor, together: tl.tensor,
    D: tl.constexpr, WIDE_D: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid, columns = places < n_places, tl.arange(0, WIDE_D)[None, None, :]
    top, total, out = softmax_start(ROWS, WIDE_D)
    first_part = places // together * together * n_parts + places % together
    for first in range(0, n_parts, PARTS):
        parts = first + tl.arange(0, PARTS)[None, :]
        at = first_part[:, None] + parts.to(tl.int64) * together
        lse = tl.load(part_lse_at + at, valid[:, None] & (parts < n_parts), other=NOTHING)
        written = lse > NOTHING / 2
        weights = written.to(tl.float32)
        if lse_at is not None:
            new_top = tl.maximum(top, tl.max(lse, 1) * LOG2E)
            weights = tl.where(written, tl.exp2(lse * LOG2E - new_top[:, None]), 0.0)
            decay = tl.exp2(top - new_top)
            top, total, out = new_top, total * decay + tl.sum(weights, 1), out * decay[:, None]
        if out_at is not None:
            values = tl.load(parts_at + at[:, :, None] * D + columns, written[:, :, None] & (columns < D), other=0.0)
            out += tl.sum(values.to(tl.float32) * weights[:, :, None], 1)
    if lse_at is None:
        store_vectors(out_at + places * D, out, valid, D)
    else:
        softmax_store(out_at, lse_at, places, valid, top, total, out, D)


def combine(parts: Tensor | None, part_lse: Tensor, out: Tensor | None, lse: Tensor | None) -> None:
    """Merges parts by their log-sum-exp, or adds them up if `lse` is None. EMPTY parts are not read.

    `part_lse` is (sets, parts, places of a set), and `parts` has D more.
    """
    sets, n_parts, together = part_lse.shape
    n_places = sets * together
    sizes = {"D": 16, "WIDE_D": 16} if out is None else head_sizes(out)
    # Few queries have their parts read side by side; many are better taken one part at a time.
    rows, at_once = (1, 32) if n_places < 8192 else (1024 // sizes["WIDE_D"], 1)
    _combine_kernel[(cdiv(n_places, rows),)](
        parts, part_lse, out, lse, n_parts, n_places, together, ROWS=rows, PARTS=at_once, **sizes
    )


class Parts:
    """Gives a kernel with split keys the buffers to write to, and merges them afterwards."""

    def __init__(self, splits: int, out: Tensor | None, lse: Tensor) -> None:
        self.whole = self.parts = out, lse
        if splits > 1:
            part_out = None if out is None else out.new_empty(splits, *out.shape, dtype=torch.float32)
            self.parts = part_out, lse.new_empty(1, splits, lse.numel())

    def __enter__(self) -> tuple[Tensor | None, Tensor]:
        return self.parts

    def __exit__(self, error: object, *_: object) -> None:
        if error is None and self.parts is not self.whole:
            combine(*self.parts, *self.whole)
