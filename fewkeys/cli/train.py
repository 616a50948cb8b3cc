"""Runs `fewkeys train`."""

import argparse
import dataclasses
import json
import math
from typing import Any

lazy from transformers import HfArgumentParser, TrainingArguments
lazy from transformers.hf_argparser import string_to_bool

from fewkeys_cli.parser import Flag

from .messages import note, say_saved
from .options import hub_options
lazy from ..training.run import train

_PASSED_ON = ("data", "tokenizer", "column", "split", "eval_data", "eval_split", "held_out", "length", "dtype")
_IF_GIVEN = ("prompt_column", "completion_column", "chat", "skip_bad_examples")


def add_trainer_arguments(parser: argparse.ArgumentParser) -> None:
    """With their types. fewkeys_cli/trainer.py has their help."""
    taken = {flag for action in parser._actions for flag in action.option_strings}
    for action in HfArgumentParser(TrainingArguments, add_help=False)._actions:
        if not taken.isdisjoint(action.option_strings):
            continue
        kind: dict[str, Any] = {"type": action.type, "nargs": action.nargs, "choices": action.choices}
        if action.type is string_to_bool:
            kind |= {"nargs": "?", "const": True}
        elif getattr(action.type, "__name__", None) == "dict":  # which cannot read a string
            kind["type"] = json.loads
        elif action.nargs == 0:
            kind = {"action": Flag, "nargs": 0, "const": action.const}
        parser.add_argument(
            action.option_strings[-1],  # with hyphens. The parser reads underscores as those.
            *["--lr"] * (action.dest == "learning_rate"),
            dest=action.dest,
            default=argparse.SUPPRESS,  # so that ours apply
            **kind,
        )


def run(arguments: argparse.Namespace) -> None:
    given = vars(arguments)
    options: dict[str, Any] = {x.name: given[x.name] for x in dataclasses.fields(TrainingArguments) if x.name in given}
    options |= {name: given[name] for name in (*_PASSED_ON, "teacher", "teacher_weight")} | hub_options(arguments)
    options |= {name: given[name] for name in _IF_GIVEN if given[name]}
    if arguments.lora or arguments.lora_rank:
        options["lora"] = {"r": arguments.lora_rank} if arguments.lora_rank else True
    is_cpu = arguments.device.type == "cpu"
    if "device" in arguments.given and options.get("use_cpu", is_cpu) != is_cpu:
        raise ValueError("--device and --use-cpu contradict each other. Give one.")
    if is_cpu:
        options["use_cpu"] = True
    elif arguments.device.index:
        raise ValueError("Trainer takes the first device that it sees. Choose one with CUDA_VISIBLE_DEVICES.")
    try:
        trained = train(
            arguments.model,
            arguments.output,
            mechanism=arguments.attention,
            fields=arguments.fields,
            resume_from_checkpoint=arguments.resume,
            **options,
        )
    except KeyboardInterrupt:
        note("\nStopped. To go on from the latest checkpoint, run the same command with --resume.")
        raise
    if trained.is_main_process:
        losses = {"before": trained.loss_before, "after": trained.loss_after}
        if parts := [f"{math.exp(min(x, 700)):,.2f} {when}" for when, x in losses.items() if x is not None]:
            print(f"Held-out perplexity: {', '.join(parts)}.", flush=True)
        if "lora" in options:
            note(f"Saved an adapter in {arguments.output}. Every command takes that folder as its MODEL.")
        else:
            say_saved(trained.model, arguments.output, trained.commit_url)
