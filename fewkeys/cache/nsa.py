from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..configuration.nsa import NSAConfig
from ..ops.layout import Layout
from ..ops.quantization import dequantize, quantize
from ..ops.rows import take
from .base import FewKeysCache
from .layer import CacheLayer
from .storage import Buffer


class NSALayer(CacheLayer):
    def configure(self, config: NSAConfig, layer_idx: int) -> None:
        self.summary_keys = self.add_buffer("summary_keys", config.compress_block_size)
        self.summary_values = self.add_buffer("summary_values", config.compress_block_size)
        self.block_keys = self.add_buffer("block_keys", config.select_block_size)  # for select_by="key"

    def skip_selection(self) -> None:
        """`block_means` computes them all again when they are next needed."""
        self.summary_keys.clear()
        self.summary_values.clear()


def block_means(
    cache: CacheLayer,
    buffer: Buffer,
    source: Tensor,
    layout: Layout,
    dtype: torch.dtype,
    then: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """`then` of the mean of every block of `source` (B, Hkv, N, D). Only blocks with new tokens are computed.

    A block has `buffer.unit` slots. An unfinished block's entry is meaningless, and no span reaches it.
    """
    size, n_slots = buffer.unit, layout.n_slots
    n_blocks = -(-n_slots // size)

    def summaries(blocks: Tensor, n_unfinished: int = 0) -> Tensor:
        means = dequantize(blocks, dtype).unflatten(2, (blocks.shape[2] // size, size)).mean(3)
        means = F.pad(means, (0, 0, 0, n_unfinished)) if n_unfinished else means
        means = then(means) if then else means
        return quantize(means) if cache.quantizes else means

    if layout.fresh or buffer.value is None:
        every = summaries(source[:, :, : n_slots // size * size], n_blocks - n_slots // size)
        # Storage that a replayed graph allocates would be overwritten.
        return every if torch.compiler.is_compiling() else buffer.write_from(0, every)
    if layout.plain:
        first, n_whole = (n_slots - layout.n_new) // size, n_slots // size
        if n_whole > first:
            buffer.write_from(first, summaries(source[:, :, first * size : n_whole * size]))
        return buffer.reserve(buffer.tensor, n_blocks)[:, :, :n_blocks]

    def touched() -> tuple[Tensor, Tensor, Tensor]:
        n_touched = 1 if layout.live.shape[1] == 1 else layout.n_new // size + 2
        blocks = layout.first_slot // size + torch.arange(n_touched, device=source.device)
        slots = (blocks[..., None] * size + torch.arange(size, device=source.device)).clamp(max=n_slots - 1)
        return blocks, blocks < n_blocks, slots.flatten(1)[:, None]

    blocks, exists, slots = layout.once(("touched blocks", size), touched)
    return buffer.write(summaries(take(source, slots)), blocks, exists, n_blocks)


class NSACache(FewKeysCache):
    """Keys, values and their summaries."""

    config_class, layer_class = NSAConfig, NSALayer
