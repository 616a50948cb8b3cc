"""Arguments that several commands take, and their types."""

import argparse
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..modeling.mechanisms import MECHANISMS
from ..utils.devices import checked_device
from .parser import Merge

_FLAGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def add_model_arguments(
    parser: argparse.ArgumentParser,
    dtype_help: str = "default: the checkpoint's, or float32 on a CPU without instructions for that",
    required: bool = True,
    one_mechanism: bool = True,
) -> None:
    if required:
        parser.add_argument("model", metavar="MODEL", help="a Hub id or a folder")
    else:
        parser.add_argument("model", metavar="MODEL", nargs="?", help="a Hub id or a folder; default: a new model")
    if one_mechanism:
        parser.add_argument(
            "--attention", choices=list(MECHANISMS), help="default: that of a saved model or budget, otherwise nsa"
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
    parser.add_argument(
        "--device",
        type=device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="default: cuda if there is one, otherwise cpu",
    )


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
        choices=list(_FLAGS),
        metavar="BOOL",
        help="for a new REPO",
    )
    hub.add_argument("--hub-revision", metavar="BRANCH")
    hub.add_argument("--hub-token", metavar="TOKEN", help="default: HF_TOKEN, or that of `hf auth login`")


def config_fields(arguments: argparse.Namespace, function: Callable[..., Any]) -> dict[str, Any]:
    """What --set gives, to pass to `function` as further keywords."""
    fields = dict(arguments.fields)
    if taken := fields.keys() & inspect.signature(function).parameters.keys():
        raise ValueError(f"--set cannot change {min(taken)}, which is no config field. Use an option, like --dtype.")
    return fields


def hub_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """`Output`'s fields. As for Trainer, a flag may be followed by true or false."""
    value = arguments.push_to_hub or "false"
    repo = None if value.lower() in _FLAGS else value
    if repo and arguments.hub_model_id not in (None, repo):
        raise ValueError(f"--push-to-hub names {repo}, and --hub-model-id {arguments.hub_model_id}. Give one.")
    return {
        "push_to_hub": _FLAGS.get(value.lower(), True),
        "hub_model_id": repo or arguments.hub_model_id,
        "hub_private_repo": _FLAGS.get(arguments.hub_private_repo),
        "hub_revision": arguments.hub_revision,
        "hub_token": arguments.hub_token,
    }


def folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must name a folder, but is empty")
    return Path(text).expanduser()


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, but is {text!r}")
    return int(text)


def field(text: str) -> dict[str, Any]:
    """NAME=VALUE, where the value is JSON, Python's spelling of a constant, or else plain text."""
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"must look like NAME=VALUE, but is {text!r}")
    try:
        return {name: json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))}
    except json.JSONDecodeError:
        return {name: value}


def device(text: str) -> torch.device:
    try:
        return checked_device(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from error


def file_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
