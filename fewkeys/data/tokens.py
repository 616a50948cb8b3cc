"""Tokenising texts of any length."""

from collections.abc import Iterator

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_PIECE = 100_000  # characters. A tokenizer takes about a hundred times its input in memory.


def check_vocabulary(highest_token: int, config: PreTrainedConfig) -> None:
    """On a GPU, a token without an embedding is an assertion that takes the process down."""
    if highest_token >= (size := config.get_text_config().vocab_size):
        raise ValueError(
            f"The tokenizer has tokens that the model lacks: it gives {highest_token:,}, and the model's end at "
            f"{size - 1:,}. Name the model's own with --tokenizer (tokenizer= in Python)."
        )


def opening(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The beginning-of-text token, if this tokenizer puts one before a text."""
    start = [tokenizer.bos_token_id]
    return start if tokenizer("a").input_ids[:1] == start != plain_tokens(tokenizer, "a")[:1] else []


def plain_tokens(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """With no special tokens added."""
    return [token for piece in pieces(text) for token in encode(tokenizer, [piece])[0]]


def encode(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False).input_ids


def pieces(text: str) -> Iterator[str]:
    """Cut before a space that follows a word, where tokenizers cut too."""
    start = 0
    while len(text) - start > _PIECE:
        space = text.rfind(" ", start + _PIECE // 2, start + _PIECE)
        stop = start + (len(text[start:space].rstrip()) if space > 0 else 0)
        stop = stop if stop > start else start + _PIECE
        yield text[start:stop]
        start = stop
    yield text[start:]
