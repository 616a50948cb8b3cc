"""Each command's arguments. Its docstring is its help, and the module of its name in `fewkeys.cli` runs it."""

import argparse
from collections.abc import Collection

from .options import (
    add_data_arguments,
    add_decoding_arguments,
    add_model_arguments,
    add_output_arguments,
    count,
    count_or_zero,
    file,
    folder,
)
from .parser import Flag

LONGEST_ANSWER = 1024  # tokens, by default


def ask(parser: argparse.ArgumentParser, mechanisms: Collection[str]) -> None:
    """Answer questions about long documents, which are read only once."""
    add_model_arguments(parser, mechanisms=mechanisms)
    parser.add_argument(
        "questions",
        nargs="*",
        default=[],
        metavar="QUESTION",
        help="in quotes, or - for standard input; each is answered on its own; default: a conversation",
    )
    parser.add_argument(
        "--document",
        dest="documents",
        nargs="+",
        default=[],
        metavar="FILE",
        help="UTF-8 text, or - for standard input",
    )
    parser.add_argument("--cache", type=file, metavar="FILE", help="keeps the reading of the documents for next time")
    parser.add_argument(
        "--max-new-tokens",
        type=count,
        metavar="N",
        help=f"in an answer; default: {LONGEST_ANSWER:,}, or what the model has room for",
    )
    add_decoding_arguments(parser, 0)
    parser.add_argument("--compare", action="store_true", help="also time stock attention on the first question")


def generate(parser: argparse.ArgumentParser, mechanisms: Collection[str]) -> None:
    """Continue a text with sparse attention, and time that beside stock attention."""
    add_model_arguments(parser, mechanisms=mechanisms)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT", help="the text to continue, or a message to a chat model")
    prompt.add_argument("--prompt-file", metavar="FILE", help="a text to continue, in UTF-8; - is standard input")
    for flag, is_chat, meaning in (
        ("--chat", True, "apply the chat template; the default for --prompt, if the model has one"),
        ("--no-chat", False, "continue the prompt as plain text; the default for --prompt-file"),
    ):
        parser.add_argument(flag, dest="chat", action=Flag, nargs=0, const=is_chat, help=meaning)
    parser.add_argument("--max-new-tokens", type=count, default=64, metavar="N", help="default: %(default)s")
    parser.add_argument("--max-prompt-tokens", type=count, metavar="N", help="cut a longer prompt to this")
    parser.add_argument(
        "--keep",
        choices=["first", "last"],
        help="cut a prompt that doesn't fit, and keep these tokens; default with --max-prompt-tokens: first",
    )
    add_decoding_arguments(parser, 0.7)  # greedy decoding sends small models into loops, whatever their attention
    parser.add_argument("--no-compare", action="store_true", help="leave out the run with stock attention")


def convert(parser: argparse.ArgumentParser, mechanisms: Collection[str]) -> None:
    """Give a pretrained model sparse attention, fitted to your text if you like, and save it."""
    add_model_arguments(parser, dtype_help="of the saved weights; default: MODEL's", mechanisms=mechanisms)
    add_output_arguments(parser)
    add_data_arguments(parser, required=False)
    parser.add_argument("--length", type=count, metavar="N", help="tokens in each passage of --data")
    parser.add_argument("--steps", type=int, metavar="N", help="of distillation, for growing_memory and mosrah")
    parser.add_argument(
        "--cache-saving", type=float, metavar="SHARE", help="the share of KV-sharing layers, for growing_memory"
    )


def train(parser: argparse.ArgumentParser, mechanisms: Collection[str]) -> None:
    """Train a new model, or go on from a pretrained one, with transformers' Trainer."""
    add_model_arguments(
        parser,
        dtype_help="of the saved weights; default: float32, as in training",
        required=False,
        mechanisms=mechanisms,
    )
    add_output_arguments(parser)
    add_data_arguments(parser)
    parser.add_argument(
        "--prompt-column", action="append", metavar="NAME", help="gets no loss; may be repeated; default: prompt"
    )
    parser.add_argument("--completion-column", metavar="NAME", help="default: completion")
    parser.add_argument("--chat", action="store_true", help="put prompts and completions in the chat template")
    parser.add_argument(
        "--skip-bad-examples", action="store_true", help="leave out those that are too long or incomplete"
    )
    parser.add_argument("--lora", action="store_true", help="train and save a LoRA adapter, and not the whole model")
    parser.add_argument("--lora-rank", type=count, metavar="N", help="implies --lora; default: 16")
    parser.add_argument(
        "--length",
        type=count,
        metavar="N",
        help="tokens in each row of text; default: 2,048, doubled until it exceeds the budget; an example's limit",
    )
    parser.add_argument("--held-out", type=count_or_zero, metavar="ROWS", help="default: 2%% of them, from 1 to 64")
    parser.add_argument("--eval-data", nargs="+", metavar="SOURCE", help="instead of held-out rows")
    parser.add_argument("--eval-split", metavar="NAME", help="the same, from a Hub dataset's split")
    parser.add_argument("--teacher", metavar="MODEL", help="a model to distil, with the same vocabulary")
    parser.add_argument("--teacher-weight", type=float, metavar="W", help="its share of the loss; default: 0.5")
    parser.add_argument(
        "--resume",
        "--resume-from-checkpoint",
        nargs="?",
        const=True,
        default=False,
        type=lambda text: {"true": True, "false": False}.get(text.lower(), text),
        metavar="CHECKPOINT",
        help="go on from the latest whole checkpoint in --output, if there is one, or from the one named",
    )


def evaluate(parser: argparse.ArgumentParser, mechanisms: Collection[str]) -> None:
    """Compare sparse attention with the dense source and with a plain window: right answers, perplexity and speed."""
    add_model_arguments(parser, mechanisms=())
    parser.add_argument("converted", nargs="*", metavar="CONVERTED", help="fewkeys models that were made from MODEL")
    parser.add_argument(
        "--attention",
        choices=list(mechanisms),
        nargs="+",
        default=[],
        help="default: nsa and memory_sparse, unless CONVERTED is given or MODEL has a budget",
    )
    add_data_arguments(parser)
    parser.add_argument(
        "--length", type=count, nargs="+", metavar="N", help="in tokens; default: 4096 8192, or what the model has"
    )
    parser.add_argument("--facts", type=count, default=40, metavar="N", help="codes to recall; default: %(default)s")
    for task, what in {"chains": "chains of references to follow", "lists": "lists to gather"}.items():
        parser.add_argument(f"--{task}", type=int, metavar="N", help=f"{what}; default: a quarter of --facts")
    parser.add_argument(
        "--passages", type=count, default=1, metavar="N", help="that share the questions; default: 1, if they fit"
    )
    parser.add_argument("--no-perplexity", action="store_true", help="save the second reading that perplexity needs")
    parser.add_argument("--no-window", action="store_true", help="leave out the plain window")
    parser.add_argument("--seed", type=int, default=0, help="for the questions; default: %(default)s")
    parser.add_argument("--output", type=folder, metavar="FOLDER", help="new or empty; default: evaluation-DATE-TIME")


COMMANDS = {command.__name__: command for command in (ask, generate, convert, train, evaluate)}
