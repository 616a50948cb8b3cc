"""Trainer's arguments, with defaults that suit a language model."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from ..compat import CHECKPOINTING
from ..configuration.stock import is_stock

_BATCH_TOKENS, _BATCH_EXAMPLES = 4096, 8  # on each device
_LORA_RATE = 2e-4


def training_arguments(
    folder: Path, config: PreTrainedConfig, length: int, trains: str, evaluates: bool, options: dict[str, Any]
) -> TrainingArguments:
    """`trains` is "new", "pretrained" or "adapter"."""
    use_cpu = options.get("use_cpu", not torch.accelerator.is_available())
    has_bf16 = not use_cpu and torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    rate = min(3e-3, 0.6 / config.get_text_config().hidden_size)  # Adam's stable rate falls with the width
    batch_size = options.get("per_device_train_batch_size", max(1, _BATCH_TOKENS // length))
    defaults = {
        "use_cpu": use_cpu,
        "bf16": has_bf16 and not options.get("fp16") and os.getenv("ACCELERATE_MIXED_PRECISION", "no") == "no",
        "learning_rate": {"new": rate, "pretrained": rate / 20, "adapter": _LORA_RATE}[trains],
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.05,
        "adam_beta2": 0.95,
        "num_train_epochs": 1,
        "per_device_train_batch_size": batch_size,
        "per_device_eval_batch_size": batch_size,
        "disable_tqdm": not sys.stderr.isatty(),
        "logging_steps": 10,
        "logging_first_step": True,
        "logging_nan_inf_filter": False,
        "eval_strategy": "steps" if evaluates else "no",
        "eval_on_start": evaluates,
        "eval_steps": options.get("save_steps") or 0.1,
        "prediction_loss_only": True,
        "save_steps": 0.1,
        "save_total_limit": None if keeps_checkpoints(options) else 2,
        "ddp_find_unused_parameters": is_stock(config),  # a vision encoder, or an idle expert
        "use_cache": True,  # Trainer writes this into the model's config, and so into the saved model
    }
    arguments = TrainingArguments(str(folder), **defaults | options)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # not DataParallel: several GPUs take one process each
    _check(arguments, evaluates, options)
    _refuse_unused(arguments, options)
    return arguments


def batch_examples(arguments: TrainingArguments, mean_length: int, options: dict[str, Any]) -> None:
    """Sets the default batch sizes for rows that are examples, of which a small dataset would fill few whole rows."""
    size = options.get("per_device_train_batch_size", min(max(1, _BATCH_TOKENS // mean_length), _BATCH_EXAMPLES))
    arguments.per_device_train_batch_size = size
    arguments.per_device_eval_batch_size = options.get("per_device_eval_batch_size", size)


def checkpoint_long_examples(arguments: TrainingArguments, longest: int, options: dict[str, Any]) -> None:
    """Rows of text have the length that the user chose. One long example would run out of memory in mid-run."""
    is_chosen = any(name.endswith("_checkpointing") for name in options)
    has_own = arguments.fsdp or os.getenv("FSDP_ACTIVATION_CHECKPOINTING") == "true"
    if longest > _BATCH_TOKENS and not (is_chosen or has_own):
        setattr(arguments, CHECKPOINTING, True)


def keeps_checkpoints(options: dict[str, Any]) -> bool:
    """Checkpoints that the user asked for stay. Those made only for resuming go when the model is saved."""
    return any(name.startswith("save_") for name in options)


def _check(arguments: TrainingArguments, evaluates: bool, options: dict[str, Any]) -> None:
    positive = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
    for name in (*positive, "num_train_epochs", "learning_rate"):
        if not 0 < getattr(arguments, name) < float("inf"):
            raise ValueError(f"{name} must be above 0, but is {getattr(arguments, name)}.")
    if arguments.max_steps == 0:
        raise ValueError("max_steps must be above 0. Leave it out to train for num_train_epochs.")
    if not evaluates and (arguments.eval_strategy != "no" or arguments.eval_on_start):
        raise ValueError("There is nothing to evaluate on. Give --eval-data, or leave out --held-out 0.")
    if lacking := set(arguments.report_to) - set(get_available_reporting_integrations()):
        raise ValueError(f"Cannot report to {min(lacking)}. Check the name, and install its package.")
    if options.get("hub_strategy", "end") != "end":
        raise ValueError("Only the finished model is pushed, so hub_strategy can only be end.")


def _refuse_unused(arguments: TrainingArguments, options: dict[str, Any]) -> None:
    """Trainer accepts these options, and then does nothing with them."""
    is_adam = not any(name in arguments.optim.value for name in ("sgd", "adafactor", "adagrad", "rmsprop"))
    has_warmup = arguments.lr_scheduler_type not in ("constant", "reduce_lr_on_plateau")
    checkpointing_options = [name for name in options if name.endswith("_checkpointing_kwargs")]
    # Names, whether they take effect, and when they don't.
    conditions = [
        (["num_train_epochs"], arguments.max_steps < 0, "beside --max-steps"),
        (["warmup_steps"], has_warmup, "under this --lr-scheduler-type, unlike constant_with_warmup"),
        (["adam_beta1", "adam_beta2", "adam_epsilon"], is_adam, f"under --optim {arguments.optim.value}"),
        (["eval_steps"], arguments.eval_strategy == "steps", "unless there is evaluation by --eval-strategy steps"),
        (["save_steps"], arguments.save_strategy == "steps", "unless --save-strategy is steps"),
        (["logging_steps"], arguments.logging_strategy == "steps", "unless --logging-strategy is steps"),
        (["save_total_limit", "save_only_model"], arguments.save_strategy != "no", "with --save-strategy no"),
        (checkpointing_options, arguments.gradient_checkpointing, "without --gradient-checkpointing"),
        (["do_eval"], arguments.eval_strategy != "no", "with --held-out 0 or --eval-strategy no"),
        (["do_predict", "include_for_metrics", "batch_eval_metrics"], False, "here, where only the loss is evaluated"),
        (["hub_always_push"], False, "here, where only the finished model is pushed"),
    ]
    for names, take_effect, when in conditions:
        if not take_effect and (given := [name for name in names if options.get(name)]):
            raise ValueError(f"--{given[0].replace('_', '-')} has no effect {when}. Leave it out.")
    for suffix in ("_checkpointing", "_checkpointing_kwargs"):  # each has two names, of which Trainer reads one
        if (
            len({str(value) for name, value in options.items() if name in (f"gradient{suffix}", f"activation{suffix}")})
            > 1
        ):
            raise ValueError(
                f"gradient{suffix} and activation{suffix} are one option, with different values. Give one."
            )
    if options.get("do_train") is False:
        raise ValueError("This command always trains. Leave out --do-train, or use `fewkeys evaluate`.")
    if options.get("do_eval") is False and arguments.eval_strategy != "no":
        raise ValueError("--do-eval does not turn evaluation off. Use --held-out 0.")
