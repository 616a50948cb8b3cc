"""Arguments that several commands take, and their types."""

import argparse
import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .parser import Merge

MECHANISMS = ("nsa", "memory_sparse", "growing_memory", "mosrah", "dense", "window")  # what `import fewkeys` registers
FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def add_model_arguments(
    parser: argparse.ArgumentParser,
    dtype_help: str = "default: the checkpoint's, or float32 where that is much faster",
    required: bool = True,
    mechanisms: Collection[str] = MECHANISMS,
) -> None:
    """Without `mechanisms`, the command has an --attention of its own."""
    if required:
        parser.add_argument("model", metavar="MODEL", help="a Hub id, or a model's or an adapter's folder")
    else:
        parser.add_argument(
            "model",
            metavar="MODEL",
            nargs="?",
            help="a Hub id, or a model's or an adapter's folder; default: a new model",
        )
    if mechanisms:
        parser.add_argument(
            "--attention", choices=list(mechanisms), help="default: that of a saved model or budget, otherwise nsa"
        )
    parser.add_argument(
        "--set",
        dest="fields",
        type=field,
        action=Merge,
        default={},
        metavar="NAME=VALUE",
        help="a config field, such as nsa_select_topk=192; may be repeated",
    )
    parser.add_argument("--tokenizer", help="a Hub id or a folder; default: MODEL")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help=dtype_help)
    parser.add_argument("--device", help="default: cuda if there is one, otherwise cpu")


def add_decoding_arguments(parser: argparse.ArgumentParser, usual_temperature: float) -> None:
    parser.add_argument(
        "--temperature", type=temperature, default=usual_temperature, help="0 is greedy; default: %(default)s"
    )
    parser.add_argument("--seed", type=int, default=0, help="for sampling; default: %(default)s")
    parser.add_argument("--dense-prompt", action="store_true", help="read the prompt without the budget")


def add_data_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--data",
        nargs="+",
        required=required,
        metavar="SOURCE",
        help="text files, folders, JSON Lines, CSV, TSV, Parquet, or a Hub dataset as owner/name[:subset]",
    )
    parser.add_argument(
        "--column", action="append", metavar="NAME", help="where a table has its text; may be repeated; default: text"
    )
    parser.add_argument("--split", metavar="NAME", help="of a Hub dataset; default: train")


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", "--output-dir", type=folder, required=True, metavar="FOLDER", help="new or empty")
    hub = parser.add_argument_group("the Hub")
    hub.add_argument(
        "--push-to-hub", nargs="?", const="true", metavar="REPO", help="upload the result; default REPO: FOLDER's name"
    )
    hub.add_argument("--hub-model-id", metavar="REPO", help="Trainer's way to name REPO")
    hub.add_argument(
        "--hub-private-repo",
        nargs="?",
        const="true",
        type=str.lower,
        choices=list(FLAGS),
        metavar="BOOL",
        help="for a new REPO",
    )
    hub.add_argument("--hub-revision", metavar="BRANCH")
    hub.add_argument("--hub-token", metavar="TOKEN", help="default: HF_TOKEN, or that of `hf auth login`")


def folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must name a folder, but is empty")
    return Path(text).expanduser()


def file(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must name a file, but is empty")
    return Path(text).expanduser()


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, but is {text!r}")
    return int(text)


def count_or_zero(text: str) -> int:
    return 0 if text == "0" else count(text)


def field(text: str) -> dict[str, Any]:
    """NAME=VALUE, where the value is JSON, Python's spelling of a constant, or else plain text."""
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"must look like NAME=VALUE, but is {text!r}")
    try:
        return {name: json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))}
    except json.JSONDecodeError:
        return {name: value}


def temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be 0 or more, but is {text}")
    return float(text)
