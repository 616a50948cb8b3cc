"""`train`: from text and a model to a finished folder."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, default_data_collator, set_seed

from ..configuration.base import FewKeysConfig, SparseConfig
from ..integrations.hub.output import Output
from ..integrations.routing_log import log_routing
from ..utils.loading import config_of, load_whole, tokenizer_for
from . import resuming
from .arguments import keeps_checkpoints, training_arguments
from .rows import as_dataset, check_apart, split_rows
from .stages import final_loss, finish, take_steps
from .start import ModelSource, Start
from .teacher import check_teacher, load_teacher
from .trainer import LanguageModelTrainer

_LENGTH = 2048


class Trained(NamedTuple):
    model: PreTrainedModel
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
    column: str | None = None,
    split: str | None = None,
    eval_data: Any = None,
    eval_split: str | None = None,
    held_out: int | None = None,
    length: int | None = None,
    teacher: ModelSource | None = None,
    teacher_weight: float | None = None,
    dtype: str | None = None,
    resume_from_checkpoint: bool | str | Path = False,
    **options: Any,
) -> Trained:
    """Trains `source`, or a new model if that is None, and saves it in `output` with its tokenizer.

    `fields` are the config's. Further keywords are `TrainingArguments`'. docs/cli.md describes the rest.
    """
    hub = {field.name: options.pop(field.name) for field in dataclasses.fields(Output) if field.name in options}
    place = Output(Path(output).expanduser(), **hub)
    _check_folder(place, [source, teacher, *_listed(data), *_listed(eval_data)], bool(resume_from_checkpoint))
    if eval_split is None:
        check_apart(_listed(data), _listed(eval_data))
    checkpoint = resuming.checkpoint_to_resume(place.folder, resume_from_checkpoint)
    if source is None and tokenizer is None:
        raise ValueError("Give a MODEL to start from (before --data), or --attention and --tokenizer for a new one.")
    tokenizer = tokenizer_for(tokenizer, "" if source is None else config_of(source).name_or_path)
    start = Start(source, mechanism, fields or {}, tokenizer)
    fitting_length, length = length, _length(length, start.config)
    weight = _teacher_weight(teacher, teacher_weight)
    if teacher is not None:
        check_teacher(teacher, start.config, tokenizer)
    if options.get("label_smoothing_factor") and (teacher is not None or start.mechanism == "mosrah"):
        raise ValueError("Label smoothing would drop the teacher's or the router's loss. Leave it out.")
    if dtype not in (None, "float32", "bfloat16", "float16"):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, but is {dtype!r}.")
    arguments = training_arguments(
        place.folder, start.config.hidden_size, length, source is None, held_out != 0, options
    )
    if start.is_fitted and arguments.world_size > 1:  # each process would fit a model of its own
        raise ValueError(f"Converting to {start.mechanism} takes one process. Run `fewkeys convert`, then train that.")

    with arguments.main_process_first():  # the others find the tokens in the cache
        texts, eval_source = as_dataset(data, column, split), data if eval_data is None and eval_split else eval_data
        eval_texts = None if eval_source is None else as_dataset(eval_source, column, eval_split)
        rows, eval_rows, about_rows = split_rows(texts, eval_texts, tokenizer, length, held_out)
    about_model = {"attention": start.mechanism, "--set": start.fields, "the teacher's weight": weight}
    record = resuming.run_record(arguments, about_model | about_rows)
    if keeps_checkpoints(options):  # or resuming without the option would delete them
        record["A --save option"] = "given"
    if checkpoint:
        resuming.check_same_run(checkpoint, record)
    if arguments.should_save:
        place.check_repository()

    set_seed(arguments.seed)
    model = (
        load_whole(checkpoint, dtype="float32") if checkpoint else start.model(texts, fitting_length, arguments.device)
    )
    trainer = LanguageModelTrainer(
        model,
        arguments,
        _Collator(tokenizer),
        rows,
        eval_rows,
        teacher=None if teacher is None else load_teacher(teacher, arguments.device),
        teacher_weight=weight,
    )
    log_routing(trainer)
    if arguments.should_save:
        resuming.write_record(place.folder, record)
    take_steps(trainer, checkpoint, length)
    before = next((x["eval_loss"] for x in trainer.state.log_history if "eval_loss" in x and not x["step"]), None)
    after = None if eval_rows is None else final_loss(trainer)
    url = finish(trainer, tokenizer, place, dtype, keeps_checkpoints(options))
    return Trained(model.eval(), before, after, url, arguments.should_save)


@dataclasses.dataclass
class _Collator:
    """Trainer saves a collator's tokenizer in its checkpoints. A `processing_class` would also edit the config."""

    tokenizer: PreTrainedTokenizerBase

    def __call__(self, rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        return default_data_collator(rows)


def _listed(data: Any) -> list[Any]:
    return list(data) if isinstance(data, list | tuple) else [data]


def _check_folder(place: Output, inputs: list[Any], resumes: bool) -> None:
    contents = place.contents()
    is_run = resuming.RECORD in contents
    place.check_folder(inputs, may_hold_files=is_run)
    if is_run and not resumes and resuming.checkpoints(place.folder):
        raise ValueError(f"{place.folder} holds an unfinished run. Add --resume, or choose a new folder.")


def _length(length: int | None, config: FewKeysConfig) -> int:
    positions = config.max_position_embeddings
    if length is not None and not 2 <= length <= positions:
        raise ValueError(
            f"length must be from 2 to the model's max_position_embeddings, {positions:,}, but is {length:,}."
        )
    default = _LENGTH
    # Rows that the budget covers would train dense attention.
    if isinstance(config, SparseConfig) and config.sparse_layers:
        while default < positions and all(config.keys_read(n, default) >= default for n in config.sparse_layers):
            default *= 2
    return length or min(default, positions)


def _teacher_weight(teacher: object, weight: float | None) -> float:
    if weight is not None and (teacher is None or not 0 < weight <= 1):
        raise ValueError("--teacher-weight needs a --teacher, and must be above 0 and at most 1.")
    return 0.0 if teacher is None else weight or 0.5
