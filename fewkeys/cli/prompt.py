"""The first or last tokens of a prompt of any size. A tokenizer takes about a hundred times its input in memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

_FIRST_WINDOW = 2**16  # characters
_LONGEST_WORD = 2**18  # characters
_CHARACTERS_PER_TOKEN = 4  # in ordinary text
_WIDEST_WINDOW, _WIDEST_PER_TOKEN = 2**22, 64  # characters, and more for each token that is wanted


class Prompt(NamedTuple):
    tokens: list[int]
    n_tokens: int  # of the whole text
    is_estimate: bool  # whether `n_tokens` is scaled up from a part of it

    @property
    def size(self) -> str:
        return f"{'about ' * self.is_estimate}{self.n_tokens:,} tokens"


def tokenize_prompt(
    tokenizer: PreTrainedTokenizerBase, text: str, limit: int | None, keep: str, add_special_tokens: bool = True
) -> Prompt:
    """The `keep` ("first" or "last") `limit` tokens of the text, as the tokenizer's own truncation gives them.

    Only a window at that end is tokenised. It doubles until its far edge no longer changes the result.
    """
    encode = functools.partial(tokenizer, add_special_tokens=add_special_tokens)
    width, earlier = max(_FIRST_WINDOW, _CHARACTERS_PER_TOKEN * (limit or 0)), None
    while limit and len(text) > 2 * width:
        if width > _WIDEST_WINDOW + _WIDEST_PER_TOKEN * limit:
            raise ValueError(
                f"The {keep} {limit:,} tokens of this prompt depend on more than {width // 2:,} characters. Shorten it."
            )
        window = text[:width] if keep == "first" else text[_word_start(text, len(text) - width) :]
        tokens, n_tokens = _truncated(encode, window, limit, keep)
        if n_tokens > limit and tokens == earlier:
            return Prompt(tokens, n_tokens * len(text) // len(window), is_estimate=True)
        # Tokenizers group a long run of one character from its start, often in twos or threes. A step of 1 mod 6
        # makes two windows that begin inside the same run disagree.
        width, earlier = width + width // 6 * 6 + 1, tokens if n_tokens > limit else None
    return Prompt(*_truncated(encode, text, limit, keep), is_estimate=False)


def _word_start(text: str, start: int) -> int:
    """Moves `start` back to the white space before a word, where tokenizers start afresh, if that is near enough."""
    first = max(start - _LONGEST_WORD, 0)
    space = max(text.rfind(character, first, start) for character in " \n")
    word_end = first + len(text[first : max(space, first)].rstrip())
    return word_end if word_end > first or not first else start


def _truncated(encode: Callable[..., Any], text: str, limit: int | None, keep: str) -> tuple[list[int], int]:
    """The kept tokens, and the number of all. Those that the tokenizer adds at either end, such as BOS, stay."""
    encoded = encode(text, return_special_tokens_mask=True, return_attention_mask=False, verbose=False)
    tokens, is_added = encoded.input_ids, encoded.special_tokens_mask
    if not limit or len(tokens) <= limit:
        return tokens, len(tokens)
    if limit <= sum(is_added):
        raise ValueError(f"With a limit of {limit}, the tokenizer's special tokens leave no room for the prompt.")
    start, stop, excess = is_added.index(0), len(tokens) - is_added[::-1].index(0), len(tokens) - limit
    first_dropped = stop - excess if keep == "first" else start
    return tokens[:first_dropped] + tokens[first_dropped + excess :], len(tokens)
