"""The `fewkeys` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

import torch
from safetensors import SafetensorError

from . import generate

_COMMANDS = {"generate": generate}
# What a wrong path, name, setting or size raises. Anything else is a bug, and keeps its traceback.
_MISTAKES = (ValueError, OSError, NotImplementedError, SafetensorError, torch.OutOfMemoryError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())}\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _Parser(prog="fewkeys", description="Sparse attention for Hugging Face causal language models.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can write what the locale cannot
    try:
        _COMMANDS[arguments.command].run(arguments)
    except _MISTAKES as mistake:
        subparsers.choices[arguments.command].error(str(mistake))
    except KeyboardInterrupt:
        parser.exit(130, "\n")
