"""The `fewkeys` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

import difflib
import io
import re
import sys
from collections.abc import Sequence

import torch
from safetensors import SafetensorError
from transformers.utils import logging

from ..utils.disk import explain_full_disk
from . import convert, evaluate, generate, train
from .parser import Parser

_COMMANDS = {"generate": generate, "convert": convert, "train": train, "evaluate": evaluate}
# What a wrong path, name, setting, size or install raises. Anything else is a bug, and keeps its traceback.
_MISTAKES = (ValueError, OSError, ImportError, NotImplementedError, SafetensorError, torch.OutOfMemoryError)


def _hyphenated(word: str) -> str:
    """--max_steps, as Trainer's scripts spell it, is --max-steps."""
    return re.sub(r"^--[\w-]+(?==|\Z)", lambda flag: flag[0].replace("_", "-"), word)


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] != ["generate"]:  # whose prompt may look like a flag
        words = list(map(_hyphenated, words))
    parser = Parser(prog="fewkeys", description="Sparse attention for Hugging Face causal language models.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        if words[:1] == [name]:  # Trainer's arguments take seconds to import
            command.add_arguments(subparser)
    arguments, unknown = parser.parse_known_args(words)
    subparser = subparsers.choices[arguments.command]
    if unknown:
        near = difflib.get_close_matches(unknown[0], subparser._option_string_actions, n=1)
        subparser.error(f"unrecognized arguments: {' '.join(unknown)}" + "".join(f". Did you mean {x}?" for x in near))
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can write what the locale cannot
    try:
        with explain_full_disk("the Hub's cache or a temporary folder", "or move them with HF_HOME and TMPDIR"):
            _COMMANDS[arguments.command].run(arguments)
    except _MISTAKES as mistake:
        subparser.error(str(mistake))
    except KeyboardInterrupt:
        parser.exit(130, "\n")
