"""Turns messages, and questions about documents, into tokens by the model's chat template."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fewkeys_cli.inputs import Document

from ..data.tokens import encode
from .prompt import Prompt, tokenize_prompt


def has_template(tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.chat_template)


def _templated(tokenizer: PreTrainedTokenizerBase, turns: Sequence[str], **options: Any) -> Any:
    """The user and the model take turns. The user has the first and the last."""
    messages = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(turns)]
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
    except (TemplateError, TypeError) as error:
        raise ValueError(
            f"The chat template of {tokenizer.name_or_path} refuses a plain message ({error}). Name another "
            "--tokenizer, or write the prompt yourself for `fewkeys generate --no-chat`."
        ) from error


def chat_tokens(tokenizer: PreTrainedTokenizerBase, turns: Sequence[str]) -> list[int]:
    tokenizer.model_max_length = sys.maxsize  # or it warns. The commands check lengths themselves.
    # Sanitised, a document that quotes "<|im_end|>" does not end the user's turn.
    return _templated(tokenizer, turns, return_dict=False, sanitize_control_tokens=True)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Of the prefix that both have."""
    differences = (n for n, (x, y) in enumerate(zip(first, second, strict=False)) if x != y)
    return next(differences, min(len(first), len(second)))


def _frame(tokenizer: PreTrainedTokenizerBase) -> tuple[str, str]:
    """What the template puts before and after a single message."""
    before, _, after = _templated(tokenizer, ["\0"], tokenize=False).partition("\0")
    return before, after


def tokenize_message(tokenizer: PreTrainedTokenizerBase, text: str, limit: int | None, keep: str) -> Prompt:
    """Like `tokenize_prompt`, for one message of the user's. A cut leaves the template whole."""
    message = tokenize_prompt(tokenizer, text, limit, keep, add_special_tokens=False)
    if not message.is_estimate and len(whole := chat_tokens(tokenizer, [text])) <= (limit or len(whole)):
        return Prompt(whole, len(whole), is_estimate=False)
    before, after = encode(tokenizer, list(_frame(tokenizer)))
    if (room := (limit or 0) - len(before) - len(after)) < 1:
        raise ValueError(f"With a limit of {limit}, the chat template leaves no room for the prompt.")
    kept = message.tokens[:room] if keep == "first" else message.tokens[-room:]
    n_tokens = len(before) + message.n_tokens + len(after) if message.is_estimate else len(whole)
    return Prompt(before + kept + after, n_tokens, message.is_estimate)


def is_formatted(tokenizer: PreTrainedTokenizerBase, text: str) -> bool:
    """Whether a prompt has the template's markers already."""
    before, after = _frame(tokenizer)
    markers = [after.strip(), *(token for token in tokenizer.get_added_vocab() if token in before + after)]
    return any(marker in text for marker in markers if marker.strip())


def preamble(documents: Sequence[Document]) -> str:
    """What comes before the first question. Several documents get names, which don't depend on the working folder."""
    if len(documents) < 2:
        return "".join(f"{document.text.rstrip()}\n\nQuestion: " for document in documents)
    paths = [Path(os.path.abspath(document.path)) for document in documents]
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    names = (os.fsencode("/".join(path.parts[-depth:])).decode(errors="replace") for path in paths)
    parts = (f"Document {name}:\n{x.text.rstrip()}\n\n" for name, x in zip(names, documents, strict=True))
    return "".join(parts) + "Question: "


def preamble_tokens(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Those that a prompt with this preamble begins with, whatever the question."""
    alone, with_question = (chat_tokens(tokenizer, [text + question]) for question in ("", "a"))
    return alone[: shared_length(alone, with_question)]


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int] | None:
    """A model that was tuned to chat may name the end of its turn only in its tokenizer."""
    own = model.generation_config.eos_token_id
    tokens = [*(own if isinstance(own, list | tuple) else [own]), tokenizer.eos_token_id]
    return list(dict.fromkeys(x for x in tokens if x is not None)) or None
