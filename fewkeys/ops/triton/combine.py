"""Merging results that several programs computed for the same query, as in Flash-Decoding."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv, head_sizes
from .tile_math import EMPTY_LSE, LOG2E, softmax_start, softmax_store, store_vectors


@triton.jit(do_not_specialize=["n_parts", "n_vectors", "set_size"])
def _combine_kernel(
    parts_at: tl.tensor, part_lse_at: tl.tensor, out_at: tl.tensor, lse_at: tl.tensor,
    n_parts: tl.tensor, n_vectors: tl.tensor, set_size: tl.tensor,
    D: tl.constexpr, PADDED_D: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Merges parts (sets, n_parts, set_size, D) into out (n_vectors, D) by their log-sum-exps, or sums them."""
    vector_ids = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    valid, columns = vector_ids < n_vectors, tl.arange(0, PADDED_D)[None, None, :]
    row_max, row_sum, out = softmax_start(ROWS, PADDED_D)
    first_part = vector_ids // set_size * set_size * n_parts + vector_ids % set_size
    for first in range(0, n_parts, PARTS):
        parts = first + tl.arange(0, PARTS)[None, :]
        at = first_part[:, None] + parts.to(tl.int64) * set_size
        lse = tl.load(part_lse_at + at, valid[:, None] & (parts < n_parts), other=EMPTY_LSE)
        written = lse > EMPTY_LSE / 2
        weights = written.to(tl.float32)
        if lse_at is not None:
            new_max = tl.maximum(row_max, tl.max(lse, 1) * LOG2E)
            weights = tl.where(written, tl.exp2(lse * LOG2E - new_max[:, None]), 0.0)
            rescale = tl.exp2(row_max - new_max)
            row_max, row_sum, out = new_max, row_sum * rescale + tl.sum(weights, 1), out * rescale[:, None]
        if out_at is not None:
            values = tl.load(parts_at + at[:, :, None] * D + columns, written[:, :, None] & (columns < D), other=0.0)
            out += tl.sum(values.to(tl.float32) * weights[:, :, None], 1)
    if lse_at is None:
        store_vectors(out_at + vector_ids * D, out, valid, D)
    else:
        softmax_store(out_at, lse_at, vector_ids, valid, row_max, row_sum, out, D)


def combine(parts: Tensor | None, part_lse: Tensor, out: Tensor | None, lse: Tensor | None) -> None:
    """Merges parts by their log-sum-exp, or adds them up if `lse` is None. EMPTY parts are not read.

    `part_lse` is (sets, parts, vectors of a set), and `parts` has D more.
    """
    sets, n_parts, set_size = part_lse.shape
    n_vectors = sets * set_size
    sizes = {"D": 16, "PADDED_D": 16} if out is None else head_sizes(out)
    # Few queries have their parts read side by side; many are better taken one part at a time.
    rows, at_once = (1, 32) if n_vectors < 8192 else (1024 // sizes["PADDED_D"], 1)
    _combine_kernel[(cdiv(n_vectors, rows),)](
        parts, part_lse, out, lse, n_parts, n_vectors, set_size, ROWS=rows, PARTS=at_once, **sizes
    )


class SplitBuffers:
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
