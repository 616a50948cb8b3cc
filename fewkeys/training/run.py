"""`train`: from text and a model to a finished folder."""

import dataclasses
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, set_seed

from ..configuration.base import STRICT_UP_TO, TrainingFreeConfig, is_count
from ..data.tokens import check_vocabulary
from ..integrations.hub.adapter import BASE_FOLDER
from ..integrations.hub.output import Output
from ..integrations.routing_log import log_routing
from ..modeling.mechanisms import settings_of
from ..utils.disk import DiskFullError, explain_full_cache, explain_full_disk
from ..utils.loading import cast_weights, config_of, max_positions, tokenizer_for
from . import resuming
from .arguments import batch_examples, checkpoint_long_examples, keeps_checkpoints, training_arguments
from .lora import adapted, checked_options, keep_base, save_adapter
from .models import InitialModel, ModelSource, check_teacher, load_teacher, takes_packed_rows
from .rows import Collator, as_dataset, check_apart, decoded, describe_examples, read_data, split_examples, split_rows
from .trainer import LanguageModelTrainer, diverged

_LENGTH = 2048


class Trained(NamedTuple):
    model: PreTrainedModel  # or, with LoRA, the PeftModel around one
    loss_before: float | None  # on the held-out rows, in nats per token
    loss_after: float | None
    commit_url: str | None
    is_main_process: bool


def train(
    source: ModelSource | None,
    output: str | os.PathLike[str],
    *,
    data: Any,
    mechanism: str | None = None,
    fields: Mapping[str, Any] | None = None,
    tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None,
    column: str | Sequence[str] | None = None,
    prompt_column: str | Sequence[str] | None = None,
    completion_column: str | None = None,
    chat: bool = False,
    skip_bad_examples: bool = False,
    split: str | None = None,
    eval_data: Any = None,
    eval_split: str | None = None,
    held_out: int | None = None,
    length: int | None = None,
    teacher: ModelSource | None = None,
    teacher_weight: float | None = None,
    lora: bool | Mapping[str, Any] = False,
    dtype: str | None = None,
    resume_from_checkpoint: bool | str | Path = False,
    **options: Any,
) -> Trained:
    """Trains `source`, or a new model if that is None, and saves it in `output` with its tokenizer.

    On conversations, and on prompts with completions, the loss is on the answers. With `lora`, which is True or holds
    options of PEFT's `LoraConfig`, only an adapter is trained and saved.

    `fields` are the config's. Further keywords are `TrainingArguments`'. docs/cli.md and docs/training.md
    describe the rest.
    """
    hub = {field.name: options.pop(field.name) for field in dataclasses.fields(Output) if field.name in options}
    destination = Output(Path(output).expanduser(), **hub)
    _check_folder(destination, [source, teacher, *_listed(data), *_listed(eval_data)], bool(resume_from_checkpoint))
    eval_data = data if eval_data is None and eval_split else eval_data
    if eval_data is not None and held_out == 0:
        raise ValueError("--held-out 0 turns evaluation off, so --eval-data or --eval-split would go unused. Give one.")
    if held_out is not None and not is_count(held_out, 0):
        raise ValueError(f"held_out must be a number of rows, 0 or more, but is {held_out!r}.")
    check_apart(_listed(data), _listed(eval_data), split, eval_split)
    checkpoint = resuming.checkpoint_to_resume(destination.folder, resume_from_checkpoint)
    if source is None and tokenizer is None:
        raise ValueError("Give a MODEL to start from (before --data), or --attention and --tokenizer for a new one.")
    lora_options = checked_options(lora, source, destination)
    tokenizer = tokenizer_for(tokenizer, "" if source is None else config_of(source).name_or_path)
    initial = InitialModel(source, mechanism, fields or {}, tokenizer, is_frozen=lora_options is not None)
    given_length, length = length, _length(length, initial.config)
    weight = _teacher_weight(teacher, teacher_weight)
    if teacher is not None:
        check_teacher(teacher, initial.config, tokenizer)
    if options.get("label_smoothing_factor") and weight == 1:
        raise ValueError("Label smoothing has no effect at --teacher-weight 1, where the labels don't count. Give one.")
    if dtype not in (None, "float32", "bfloat16", "float16"):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, but is {dtype!r}.")
    if (
        "use_cache" in initial.fields
        and options.setdefault("use_cache", initial.config.use_cache) != initial.config.use_cache
    ):
        raise ValueError("--set use_cache and --use-cache differ. Give one.")
    trains = "adapter" if initial.is_frozen else "new" if source is None else "pretrained"
    arguments = training_arguments(destination.folder, initial.config, length, trains, held_out != 0, options)
    if initial.is_fitted and arguments.world_size > 1:  # each process would fit a model of its own
        raise ValueError(
            f"Converting to {initial.mechanism} takes one process. Run `fewkeys convert`, then train that."
        )

    packs = takes_packed_rows(initial.config)
    with arguments.main_process_first(), explain_full_cache():  # the others find the tokens in the cache
        texts, columns = read_data(data, split, column, prompt_column, completion_column, chat)
        eval_texts = None if eval_data is None else as_dataset(eval_data, columns, eval_split)
        columns.check_used()
        if columns.holds_text:
            if chat or skip_bad_examples:
                idle = "--chat" if chat else "--skip-bad-examples"
                raise ValueError(f"{idle} has no effect on plain text, which this data is. Leave it out.")
            rows, eval_rows, about_rows = split_rows(texts, eval_texts, tokenizer, length, held_out, packs)
            extent = f"{len(rows):,} rows of {length:,} tokens"
        else:
            limit = given_length or max_positions(initial.config)
            rows, eval_rows, about_rows = split_examples(
                texts, eval_texts, tokenizer, limit, held_out, skip_bad_examples
            )
            batch_examples(arguments, rows.dataset.mean_length, options)
            extent = describe_examples(rows)
    for part in filter(None, (rows, eval_rows)):
        check_vocabulary(part.dataset.highest_token, initial.config)
    about_model = {"attention": initial.mechanism, "--set": initial.fields, "the teacher's weight": weight}
    about_model |= {"MODEL": _name(source), "--teacher": _name(teacher), "--lora": lora_options}
    record = resuming.run_record(arguments, about_model | about_rows)
    if keeps_checkpoints(options):  # or resuming without the option would delete them
        record["A --save option"] = "given"
    if checkpoint:
        resuming.check_same_run(checkpoint, record)
    if arguments.should_save:
        destination.check_repository()

    set_seed(arguments.seed)
    working = initial.dtype(arguments.bf16)
    if checkpoint and not getattr(source, "is_quantized", False):  # an adapter's stored base need not be quantised
        model = initial.resumed(checkpoint, working)
    else:  # a fit must not see the held-out rows either
        is_all_text = columns.holds_text and not about_rows["held-out rows"]
        model = initial.build(
            texts if is_all_text else decoded(rows, tokenizer), given_length, arguments.device, working
        )
    if hasattr(settings := settings_of(model.config), "strict_budget"):
        # Training fits the weights to the per-query rule. Short examples, which every rule reads alike, do not.
        is_strict = settings.strict_budget or columns.holds_text or rows.dataset.longest > STRICT_UP_TO
        strict = {"strict_budget": initial.fields.get("strict_budget", is_strict)}
        model.config.fewkeys = (model.config.fewkeys or {}) | strict
    if not columns.holds_text:
        _stop_at(rows.dataset.labeller.end_tokens, model)
        if model.supports_gradient_checkpointing:
            checkpoint_long_examples(arguments, rows.dataset.longest, options)
    collator, trainer = Collator(tokenizer, flattens=packs and not columns.holds_text), None
    loaded_teacher = None if teacher is None else load_teacher(teacher, arguments.device)
    try:
        with explain_full_disk(destination.folder, "and go on with --resume (resume_from_checkpoint=True in Python)"):
            if arguments.should_save:
                resuming.write_record(destination.folder, record)
                if initial.is_frozen:
                    keep_base(model, tokenizer, destination.folder)
                else:  # that of an adapter's run which was given up
                    shutil.rmtree(destination.folder / BASE_FOLDER, ignore_errors=True)
            if lora_options is not None:
                model = adapted(model, lora_options, destination.folder)
            trainer = LanguageModelTrainer(
                model, arguments, collator, rows, eval_rows, teacher=loaded_teacher, teacher_weight=weight
            )
            log_routing(trainer)
            trainer.train_to_end(checkpoint, extent)
            after = None if eval_rows is None else trainer.final_eval_loss()
            url = _save(trainer, tokenizer, destination, dtype)
    except DiskFullError:
        resuming.remove_partial_files(destination.folder, trainer.state.global_step if trainer else 0)
        raise
    if arguments.should_save and not keeps_checkpoints(options):
        for folder in resuming.checkpoints(destination.folder):
            shutil.rmtree(folder)
    return Trained(model.eval(), trainer.logged_eval_loss(0), after, url, arguments.should_save)


def _save(
    trainer: LanguageModelTrainer, tokenizer: PreTrainedTokenizerBase, destination: Output, dtype: str | None
) -> str | None:
    """Returns the address of the Hub's commit, if any."""
    saved_dtype = getattr(torch, dtype or "float32")
    model = trainer.model if trainer.is_adapted else cast_weights(trainer.model, saved_dtype)
    weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)  # every process takes part
    if not trainer.args.should_save:
        return None
    weights = trained = {name.replace("_orig_mod.", ""): x for name, x in weights.items()}  # torch.compile's prefix
    if trainer.is_adapted:
        trained = {name: weights[name].to(saved_dtype) for name, x in model.named_parameters() if x.requires_grad}
    if not all(weight.isfinite().all() for weight in trained.values()):
        raise diverged(trainer.state.global_step)
    trainer.state.save_to_json(str(destination.folder / resuming.STATE))
    if trainer.is_adapted:
        save_adapter(model, tokenizer, destination, weights | trained)
        return None
    return destination.save(model, tokenizer, state_dict=weights)


def _stop_at(end_tokens: set[int | None], model: PreTrainedModel) -> None:
    """A model that has learnt another's chat template ends its answers with a token that it did not stop at."""
    known = model.generation_config.eos_token_id
    known = [] if known is None else _listed(known)
    if new := sorted(token for token in end_tokens if token is not None and token not in known):
        model.generation_config.eos_token_id = known + new


def _listed(data: Any) -> list[Any]:
    return list(data) if isinstance(data, list | tuple) else [data]


def _name(model: Any) -> str | None:
    return None if model is None else os.path.normpath(getattr(model, "name_or_path", model))


def _check_folder(destination: Output, inputs: list[Any], resumes: bool) -> None:
    contents = destination.contents()
    is_run = resuming.RECORD in contents
    destination.check_folder(inputs, may_hold_files=is_run)
    if is_run and not resumes and resuming.checkpoints(destination.folder):
        raise ValueError(f"{destination.folder} holds an unfinished run. Add --resume, or choose a new folder.")


def _length(length: int | None, model_config: PreTrainedConfig) -> int:
    config, positions = settings_of(model_config), max_positions(model_config)
    if length is not None and not 2 <= length <= positions:
        raise ValueError(
            f"length must be from 2 to the model's max_position_embeddings, {positions:,}, but is {length:,}."
        )
    default = _LENGTH
    # Rows that the budget covers would train dense attention.
    if isinstance(config, TrainingFreeConfig) and config.sparse_layers and config.mechanism != "dense":
        while default < positions and all(config.keys_read(n, default) >= default for n in config.sparse_layers):
            default *= 2
    return length or min(default, positions)


def _teacher_weight(teacher: object, weight: float | None) -> float:
    if weight is not None and (teacher is None or not 0 < weight <= 1):
        raise ValueError("--teacher-weight needs a --teacher, and must be above 0 and at most 1.")
    return 0.0 if teacher is None else weight or 0.5
