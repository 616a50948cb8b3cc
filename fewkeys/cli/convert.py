"""Runs `fewkeys convert`."""

import argparse
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.utils import logging

from ..conversion import convert
from ..data.kinds import read_kinds
from ..integrations.hub.output import Output
from ..modeling.mechanisms import is_training_free
from ..utils.adapters import is_adapter
from ..utils.disk import explain_full_cache, explain_full_disk
from .loading import Checkpoint
from .messages import note, say_saved
from .options import hub_options

_FITTING = ("length", "steps", "cache_saving")


def run(arguments: argparse.Namespace) -> None:
    output = Output(arguments.output, **hub_options(arguments))
    output.check_folder([arguments.model])
    checkpoint = Checkpoint(arguments)
    _check(arguments, checkpoint)
    tokenizer = _tokenizer(arguments, checkpoint)
    options: dict[str, Any] = {name: value for name in _FITTING if (value := getattr(arguments, name)) is not None}
    if arguments.data:
        with explain_full_cache():
            kinds = read_kinds(arguments.data, arguments.column, arguments.split)
        options |= {"data": kinds, "tokenizer": tokenizer, "device": checkpoint.device}
    output.check_repository()

    logging.get_logger("transformers").addFilter(_is_no_report)
    try:
        model = convert(checkpoint.name, checkpoint.mechanism, dtype=arguments.dtype, **options, **checkpoint.fields)
    finally:
        logging.get_logger("transformers").removeFilter(_is_no_report)
    if report := getattr(model, "conversion_report", None):
        print(report, flush=True)
    with explain_full_disk(output.folder, "or choose another --output"):
        commit_url = output.save(model, tokenizer)
    say_saved(model, output.folder, commit_url)


def _is_no_report(record: Any) -> bool:
    """`convert` logs its report as an object. It is this command's result, and should show only once."""
    return isinstance(record.msg, str | Exception)


def _check(arguments: argparse.Namespace, checkpoint: Checkpoint) -> None:
    if not checkpoint.is_dense and not is_adapter(checkpoint.name):
        raise ValueError(f"{checkpoint.name} is a fewkeys model already. Convert its source, or use `fewkeys train`.")
    checkpoint.sparse_config()  # refuses before any download or repository
    if arguments.data:
        return
    if checkpoint.is_dense and not is_training_free(checkpoint.mechanism):
        raise ValueError(f"{checkpoint.mechanism} has new weights, which must be fitted to text. Add --data.")
    if idle := [name for name in ("column", "split", *_FITTING) if getattr(arguments, name) is not None]:
        raise ValueError(f"--{idle[0].replace('_', '-')} takes effect only with --data.")


def _tokenizer(arguments: argparse.Namespace, checkpoint: Checkpoint) -> PreTrainedTokenizerBase | None:
    try:
        return checkpoint.tokenizer()
    except ValueError:
        if arguments.data or arguments.tokenizer:
            raise
    note(f"{checkpoint.name} has no usable tokenizer, so none will be saved. --tokenizer names one.")
    return None
