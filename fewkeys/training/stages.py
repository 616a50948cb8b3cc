"""What a prepared trainer does: take its steps, evaluate, and save."""

import math
import shutil
import sys
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase, TrainerState

from ..integrations.hub.output import Output
from ..utils.loading import load_whole
from . import resuming
from .trainer import LanguageModelTrainer, diverged


def take_steps(trainer: LanguageModelTrainer, checkpoint: Path | None, length: int) -> None:
    arguments, model = trainer.args, trainer.model
    steps_per_epoch = math.ceil(len(trainer.get_train_dataloader()) / arguments.gradient_accumulation_steps)
    if not steps_per_epoch:
        raise ValueError("The data has fewer rows than one batch. Give more text, or leave out dataloader_drop_last.")
    n_steps = (
        arguments.max_steps if arguments.max_steps > 0 else math.ceil(arguments.num_train_epochs * steps_per_epoch)
    )
    if 0 < arguments.warmup_steps * n_steps < 1:  # Trainer rounds up, and a warm-up's first step has a rate of 0
        arguments.warmup_steps = 0
    if arguments.should_save:
        print(
            f"Training {model.config.mechanism} with {model.num_parameters():,} parameters on {arguments.device}: "
            f"{n_steps:,} steps over {len(trainer.train_dataset):,} rows of {length:,} tokens, at a learning rate of "
            f"{arguments.learning_rate:.2g}." + (f" Resuming from {checkpoint}." if checkpoint else ""),
            file=sys.stderr,
        )
    state = TrainerState.load_from_json(str(checkpoint / resuming.STATE)) if checkpoint else trainer.state
    if state.global_step < n_steps:
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        return
    trainer.state = state  # stopped after its last checkpoint, from which Trainer would take one step too many
    if arguments.load_best_model_at_end and state.best_model_checkpoint:
        model.load_state_dict(load_whole(state.best_model_checkpoint).state_dict())


def final_loss(trainer: LanguageModelTrainer) -> float:
    state = trainer.state
    known = [x["eval_loss"] for x in state.log_history if "eval_loss" in x and x["step"] == state.global_step]
    return known[-1] if known and not trainer.args.load_best_model_at_end else trainer.evaluate()["eval_loss"]


def finish(
    trainer: LanguageModelTrainer, tokenizer: PreTrainedTokenizerBase, place: Output, dtype: str | None, keeps: bool
) -> str | None:
    model = trainer.model.to(getattr(torch, dtype or "float32"))
    weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)  # every process takes part
    if not trainer.args.should_save:
        return None
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise diverged(trainer.state.global_step)
    trainer.state.save_to_json(str(place.folder / resuming.STATE))
    commit_url = place.save(model, tokenizer, state_dict=weights)
    if not keeps:
        for checkpoint in resuming.checkpoints(place.folder):
            shutil.rmtree(checkpoint)
    return commit_url
