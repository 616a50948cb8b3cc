"""Reads the documents, questions and prompts that the arguments name, and refuses those that hold no text."""

import argparse
import io
import os
import sys
from contextlib import nullcontext
from typing import NamedTuple, TextIO

_FIRST_LOOK = 2**16  # characters: a binary file shows itself before the rest of it is read


class Document(NamedTuple):
    path: str
    text: str


def read_inputs(arguments: argparse.Namespace) -> None:
    """Puts the texts in the place of their names."""
    if arguments.command == "generate":
        given = arguments.prompt_file
        arguments.prompt = _checked(arguments.prompt, "The prompt") if given is None else read_text(given)
    if arguments.command == "ask":
        _check_ask(arguments)
        arguments.documents = [Document(path, read_text(path)) for path in arguments.documents]
        questions = (read_text(x) if x == "-" else x for x in arguments.questions)
        arguments.questions = [_checked(x.strip(), "A question") for x in questions]


def _check_ask(arguments: argparse.Namespace) -> None:
    questions, documents = arguments.questions, arguments.documents
    if [*questions, *documents].count("-") > 1:
        raise ValueError("Standard input can be read only once. Give - once.")
    if "-" in documents and not questions:
        raise ValueError("A conversation needs standard input, and --document - takes it. Add a QUESTION.")
    if arguments.cache and not documents:
        raise ValueError("--cache keeps the reading of documents, and checks it against them. Add --document.")
    for path in documents[1:]:
        if not questions and (" " in path or path.endswith("?")) and not os.path.exists(path):
            raise ValueError(f"There is no file {path!r}. If that is a question, put it before --document.")
    if arguments.compare and not questions:
        raise ValueError("--compare times the first question. Add a QUESTION.")
    arguments.ignores_pipe = bool(questions) and not documents and "-" not in questions and _is_piped()


def _is_piped() -> bool:
    return sys.stdin is not None and not (sys.stdin.isatty() or sys.stdin.seekable())


def standard_input() -> TextIO:
    """A pipe is read as a file is. A terminal keeps its own encoding."""
    if sys.stdin is None:
        raise ValueError("Standard input is closed.")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    return sys.stdin


def read_text(path: str) -> str:
    name = "Standard input" if path == "-" else path
    not_text = f"{name} is binary, or in another encoding than UTF-8. Save it as UTF-8 plain text."
    try:
        with nullcontext(standard_input()) if path == "-" else open(path, encoding="utf-8-sig") as file:
            text = file.read(_FIRST_LOOK)
            if len(text) == _FIRST_LOOK and "\0" not in text:
                text += file.read()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(not_text) from error
    if "\0" in text or text.startswith("%PDF-"):  # a PDF may be all ASCII
        raise ValueError(not_text)
    if not text.strip():
        raise ValueError(f"{name} is empty.")
    return text


def _checked(text: str, name: str) -> str:
    if not text:
        raise ValueError(f"{name} is empty.")
    if text.encode(errors="replace").decode() != text:  # Python keeps an argument's stray bytes as surrogates
        raise ValueError(f"{name} is not text in this terminal's encoding. Use a UTF-8 locale.")
    return text
