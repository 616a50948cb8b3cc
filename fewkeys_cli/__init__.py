"""The `fewkeys` command, up to the point where it needs a model.

Importing `fewkeys` registers the attention names, and so takes the seconds that torch and transformers need. This
package stands beside it, on the standard library alone, so that help and mistakes are answered at once.
"""

import argparse
import difflib
import re
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .commands import COMMANDS
from .inputs import read_inputs
from .options import MECHANISMS
from .parser import Parser
from .trainer import add_trainer_names


def main(argv: Sequence[str] | None = None, mechanisms: Collection[str] = MECHANISMS) -> None:
    words = sys.argv[1:] if argv is None else argv
    try:
        parser, arguments = parse(words, mechanisms)
        try:
            read_inputs(arguments)
        except ValueError as mistake:
            parser.error(str(mistake))

        from fewkeys.cli import run, train

        if arguments.command == "train":
            parser, arguments = parse(words, mechanisms, train.add_trainer_arguments)
        run(parser, arguments)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(130)


def parse(
    words: Sequence[str],
    mechanisms: Collection[str],
    add_trainer_arguments: Callable[[Parser], None] = add_trainer_names,
) -> tuple[Parser, argparse.Namespace]:
    """The command's own parser, and its arguments."""
    top = Parser(prog="fewkeys", description="Sparse attention for Hugging Face causal language models.")
    top.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = top.add_subparsers(dest="command")
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
    if not words or words[0] not in COMMANDS:
        _refuse_unknown(top, top.parse_known_args(words[:1])[1])
        top.error(f"name a command: {', '.join(COMMANDS)}. `fewkeys --help` says what each does.")
    name, *words = words
    parser = subparsers.choices[name]
    COMMANDS[name](parser, mechanisms)
    if name == "train":
        add_trainer_arguments(parser)
    if name not in ("ask", "generate"):  # whose text may look like a flag
        words = list(map(_hyphenated, words))
    # A question may follow an option. argparse can't intermix them where "--" ends the options.
    read = parser.parse_known_intermixed_args if name == "ask" and "--" not in words else parser.parse_known_args
    arguments, unknown = read(words, argparse.Namespace(command=name))
    _refuse_unknown(parser, unknown)
    return parser, arguments


def _hyphenated(word: str) -> str:
    """--max_steps, as Trainer's scripts spell it, is --max-steps."""
    return re.sub(r"^--[\w-]+(?==|\Z)", lambda flag: flag[0].replace("_", "-"), word)


def _refuse_unknown(parser: Parser, unknown: list[str]) -> None:
    if unknown:
        near = difflib.get_close_matches(unknown[0], parser._option_string_actions, n=1)
        parser.error(f"unrecognized arguments: {' '.join(unknown)}" + "".join(f". Did you mean {x}?" for x in near))


class _Version(argparse.Action):
    def __call__(self, parser: Any, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # which takes longer than all the rest

        print(f"fewkeys {version('fewkeys')}")
        parser.exit()
