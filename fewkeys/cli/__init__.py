"""Runs the commands. Each is a module with `run(arguments)`, and has its arguments in the package `fewkeys_cli`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

import torch
from safetensors import SafetensorError
from transformers.utils import logging

import fewkeys_cli

from ..modeling.mechanisms import MECHANISMS
from ..utils.devices import checked_device
from ..utils.disk import explain_full_disk
from . import ask, convert, evaluate, generate, train

_COMMANDS = {"ask": ask, "generate": generate, "convert": convert, "train": train, "evaluate": evaluate}
# What a wrong path, name, setting, size or install raises. Anything else is a bug, and keeps its traceback.
_MISTAKES = (ValueError, OSError, ImportError, NotImplementedError, SafetensorError, torch.OutOfMemoryError)


def main(argv: Sequence[str] | None = None) -> None:
    """The `fewkeys` command, with every mechanism that has been registered."""
    fewkeys_cli.main(argv, MECHANISMS)


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can write what the locale cannot
    try:
        usual_device = "cuda" if torch.cuda.is_available() else "cpu"
        arguments.device = checked_device(usual_device if arguments.device is None else arguments.device)
        with explain_full_disk("the Hub's cache or a temporary folder", "or move them with HF_HOME and TMPDIR"):
            _COMMANDS[arguments.command].run(arguments)
    except BrokenPipeError:  # as under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except _MISTAKES as mistake:
        parser.error(str(mistake))
