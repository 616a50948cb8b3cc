"""Lists of blocks as bitmasks, which a band kernel tests in a few instructions however long the lists are.

A bit stands for BIT_KEYS keys: the largest power of two that divides the block size, so that an aligned tile of keys
never straddles a word. A query's bitmask begins at the word where its span begins.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..types import Blocks, Span
from .launch import bounds, cdiv

_ENTRIES_PER_STEP = 1024


@triton.jit(do_not_specialize=["n_listed", "n_words", "span_step", "n_lists", "at_once", "length", "lists"])
def _bitmask_kernel(
    ids_at: tl.tensor, n_listed: tl.tensor, bitmask_at: tl.tensor, n_words: tl.tensor,
    lo_at: tl.tensor, hi_at: tl.tensor, span_step: tl.tensor,
    n_lists: tl.tensor, at_once: tl.tensor, length: tl.tensor, lists: tl.tensor,
    BIT_KEYS: tl.constexpr, BITS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Clears `at_once` rows of the bitmask (n_lists, n_words), and sets BITS bits for each id (n_lists, n_listed)."""
    first_list = tl.program_id(0) * at_once
    n_own, within = tl.minimum(at_once, n_lists - first_list), tl.arange(0, STEP)
    ids_at += first_list.to(tl.int64) * n_listed
    bitmask_at += first_list.to(tl.int64) * n_words
    for first in range(0, n_own * n_words, STEP):
        tl.store(bitmask_at + first + within, 0, first + within < n_own * n_words)
    tl.debug_barrier()
    for first in range(0, n_own * n_listed, STEP):
        valid, own = first + within < n_own * n_listed, (first + within) // n_listed
        block = tl.load(ids_at + first + within, valid, other=-1)
        bound = (first_list + own) // length // lists * span_step + (first_list + own) % length
        first_word = tl.load(lo_at + bound, valid, other=0) // (32 * BIT_KEYS)
        for n in range(BITS):
            bit = block * BITS + n
            word = bit // 32 - first_word
            held = (block >= 0) & (word >= 0) & (word < n_words)
            tl.atomic_or(bitmask_at + own * n_words + word, 1 << (bit & 31), held, sem="relaxed")


@triton.jit
def bitmask_row(
    bitmask_at: tl.tensor, n_words: tl.tensor, row: tl.tensor, head: tl.tensor, query: tl.tensor, length: tl.tensor,
    H: tl.constexpr, LISTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to the first word of each head's and query's bitmask."""
    return bitmask_at + ((row.to(tl.int64) * LISTS + head // (H // LISTS)) * length + query) * n_words


@triton.jit
def mask_by_bitmask(
    dots: tl.tensor, bitmask: tl.tensor, n_words: tl.tensor, valid: tl.tensor, lo: tl.tensor, first: tl.tensor,
    BIT_KEYS: tl.constexpr, KEEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Sets dots (ROWS, KEYS) to -inf where a key's bit is not KEEP. KEYS is at most 64, and divides `first`."""
    word, own_bit = first // (32 * BIT_KEYS) - lo // (32 * BIT_KEYS), tl.arange(0, dots.shape[1])[None, :] // BIT_KEYS
    bits = (tl.load(bitmask + word, valid & (word >= 0) & (word < n_words), other=0) >> (first // BIT_KEYS % 32))[
        :, None
    ]
    if dots.shape[1] > 32 * BIT_KEYS:
        following = tl.load(bitmask + word + 1, valid & (word >= -1) & (word + 1 < n_words), other=0)
        bits = tl.where(own_bit < 32, bits, following[:, None])
    return tl.where(((bits & (1 << own_bit % 32)) != 0) == KEEP, dots, -float("inf"))


def keys_per_bit(blocks: Blocks) -> int:
    return blocks.size & -blocks.size


def words_per_list(blocks: Blocks, span: Span, n_keys: int) -> int:
    return min(span.width, n_keys) // (32 * keys_per_bit(blocks)) + 2


def build_bitmask(blocks: Blocks, span: Span, n_keys: int) -> Tensor:
    """The listed blocks as bits, (B, lists, T, words)."""
    ids, bit_keys, n_words = blocks.ids.contiguous(), keys_per_bit(blocks), words_per_list(blocks, span, n_keys)
    (_, lists, length, n_listed), n_lists = ids.shape, ids.shape[:3].numel()
    bitmask = ids.new_empty(*ids.shape[:3], n_words, dtype=torch.int32)
    at_once = max(4 * _ENTRIES_PER_STEP // max(n_listed, n_words), 1) if length > 1 else 1
    _bitmask_kernel[(cdiv(n_lists, at_once),)](
        *(ids, n_listed, bitmask, n_words, *bounds(span), n_lists, at_once, length, lists),
        **{"BIT_KEYS": bit_keys, "BITS": blocks.size // bit_keys, "STEP": _ENTRIES_PER_STEP},
    )
    return bitmask
