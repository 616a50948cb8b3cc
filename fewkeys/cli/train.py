"""Train a new model, or go on from a pretrained one, with transformers' Trainer."""

import argparse
import dataclasses
import json
import math
from typing import Any

from .messages import note, say_saved
from .options import add_data_arguments, add_model_arguments, add_output_arguments, count, hub_options
from .parser import Flag

_PASSED_ON = ("data", "tokenizer", "column", "split", "eval_data", "eval_split", "held_out", "length", "dtype")
_IF_GIVEN = ("prompt_column", "completion_column", "skip_bad_examples")
_USUAL = {
    "max_steps": "default: one epoch",
    "num_train_epochs": "default: 1",
    "learning_rate": "default: 0.6 / hidden_size, at most 0.003; a twentieth of that from a MODEL; LoRA: 0.0002",
    "per_device_train_batch_size": "rows; default: as many as make 4,096 tokens, and at most 8 examples",
    "gradient_accumulation_steps": "default: 1",
    "save_steps": "with any --save option, checkpoints outlast the run; default: each tenth of it",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, dtype_help="of the saved weights; default: float32, as in training", required=False)
    add_output_arguments(parser)
    add_data_arguments(parser)
    parser.add_argument("--prompt-column", metavar="NAME", help="with the loss on the completions; default: prompt")
    parser.add_argument("--completion-column", metavar="NAME", help="default: completion")
    parser.add_argument(
        "--skip-bad-examples", action="store_true", help="leave out those that are too long or have no answer"
    )
    parser.add_argument("--lora", action="store_true", help="train and save a LoRA adapter, and not the whole model")
    parser.add_argument("--lora-rank", type=count, metavar="N", help="implies --lora; default: 16")
    parser.add_argument(
        "--length",
        type=count,
        metavar="N",
        help="tokens in each row of text; default: 2,048, doubled until it exceeds the budget; an example's limit",
    )
    parser.add_argument("--held-out", type=_count_or_zero, metavar="ROWS", help="default: 2%% of them, from 1 to 64")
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
    _add_trainer_arguments(parser)


def _add_trainer_arguments(parser: argparse.ArgumentParser) -> None:
    from transformers import HfArgumentParser, TrainingArguments
    from transformers.hf_argparser import string_to_bool

    group = parser.add_argument_group("Trainer", "Every argument of transformers' TrainingArguments, such as:")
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
        group.add_argument(
            action.option_strings[-1],  # with hyphens. The parser reads underscores as those.
            *["--lr"] * (action.dest == "learning_rate"),
            dest=action.dest,
            default=argparse.SUPPRESS,  # so that ours apply
            help=_USUAL.get(action.dest, argparse.SUPPRESS),
            metavar="N",
            **kind,
        )


def _count_or_zero(text: str) -> int:
    return 0 if text == "0" else count(text)


def run(arguments: argparse.Namespace) -> None:
    from transformers import TrainingArguments

    from ..training.run import train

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
