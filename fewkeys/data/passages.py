"""A few passages of tokens, spread over any amount of text."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .running_text import RunningText
from .tokens import opening, plain_tokens

_STREAM_CHARACTERS = 64  # read from a stream for each token wanted


def passages(data: Any, tokenizer: PreTrainedTokenizerBase, length: int, count: int, at_least: int = 1) -> Tensor:
    """(n, length) tokens, with at_least <= n <= count: disjoint, spread evenly over the data, and in its order.

    `data` is a source for `read_texts`, texts, or a dataset. Documents run on, with a blank line between them. Each
    passage opens with the beginning-of-text token, if the tokenizer gives texts one.
    """
    start = opening(tokenizer)
    if length <= len(start) or not 1 <= at_least <= count:
        raise ValueError(f"Cannot take from {at_least} to {count} passages of {length} tokens.")
    text, size = RunningText(data, _STREAM_CHARACTERS * length * count), length - len(start)
    rows = _one_from_each_share(text, tokenizer, size, count)
    if len(rows) < count:  # so there is little more text than is wanted, and all of it can be tokenised
        tokens = plain_tokens(tokenizer, text.read(0, text.size))
        n = min(count, len(tokens) // size)
        if n < at_least:
            raise ValueError(
                f"The data has {len(tokens):,} tokens, but {at_least * size:,} are needed "
                f"({at_least:,} x {length:,}). Give more text, or choose a shorter length."
            )
        rows = [tokens[(first := row * len(tokens) // n) : first + size] for row in range(n)]
    return torch.tensor([start + row for row in rows])


def spread(count: int, total: int) -> list[int]:
    """Which of `total` passages or rows to hold out: the middle one of each of `count` equal shares."""
    return [(2 * n + 1) * total // (2 * count) for n in range(count)]


def _one_from_each_share(text: RunningText, tokenizer: PreTrainedTokenizerBase, size: int, n: int) -> list[list[int]]:
    """The first `size` tokens of each of n equal shares of the characters, up to a share that has too few."""
    rows: list[list[int]] = []
    for share in range(n):
        start, end = share * text.size // n, (share + 1) * text.size // n
        if share:
            start += max(0, text.read(start, start + 40).find(" "))  # not in the middle of a word
        width = 6 * size + 64
        # A few tokens to spare, since the last word may be cut.
        while len(tokens := plain_tokens(tokenizer, text.read(start, min(start + width, end)))) < size + 8:
            if start + width >= end:
                return rows
            width *= 2
        rows.append(tokens[:size])
    return rows
