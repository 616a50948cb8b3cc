"""A 4-bit copy of the keys, by which a decode step ranks them while it reads a quarter of their bytes.

Keys are coded in blocks, counted from their document's start. Each channel of a block has its own range, as in KIVI
(arXiv 2402.02750). The kernel codes a block when it first needs it, so the copy is only a memo: zeros are an empty one.
An entry is a row of int32 words: a header, each channel's centre and step as bfloat16, and the codes.
"""

import torch
from torch import Tensor

BLOCK = 128  # keys
HEADER = 16  # words; the first is the slot after the block's last key, or 0 if the entry is empty


def padded_size(head_size: int) -> int:
    return -(-head_size // 32) * 32


def no_codes(k: Tensor) -> Tensor:
    """(B, Hkv, 0, words), for keys (B, Hkv, N, D)."""
    size = padded_size(k.shape[3])
    return k.new_empty(*k.shape[:2], 0, HEADER + size + BLOCK * size // 8, dtype=torch.int32)


def forget_after(codes: Tensor, stop: Tensor) -> None:
    """Empties the entries that hold a key from each row's `stop` (B, 1) on."""
    codes[..., 0] *= codes[..., 0] <= stop[..., None]
