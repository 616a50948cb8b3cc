"""Adjusts the one Trainer that is running a model of ours, where it would lose the code, the card or a loss."""

import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from torch import Tensor
from transformers import PreTrainedModel

from .hub.card import CARD_NAME, is_users_card, render_card
from .hub.code import write_texts
from .hub.upload import has_users_card


def callers(*methods: str) -> Iterator[Any]:
    """`self` in each running method of these names. Trainer and PEFT give a model no other way to reach them."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name in methods:
            yield frame.f_locals.get("self")


def complete_pushes(model: PreTrainedModel, folder: Path, code: dict[str, str]) -> None:
    """Call this after a save. Trainer would upload no code during training, and at the end a card of its own."""
    for trainer in callers("_save_checkpoint"):
        if getattr(getattr(trainer, "args", None), "push_to_hub", False):
            write_texts(Path(trainer.args.output_dir), code)
    for trainer in callers("push_to_hub"):
        if hasattr(trainer, "create_model_card"):
            trainer.create_model_card = functools.partial(_write_card, trainer, model, folder)


def _write_card(
    trainer: Any, model: PreTrainedModel, folder: Path, model_name: str, tags: Any = None, **fields: Any
) -> None:
    del trainer.create_model_card  # the user's own calls get Trainer's card
    if is_users_card(card := folder / CARD_NAME):
        return
    if has_users_card(HfApi(token=trainer.args.hub_token), trainer.hub_model_id, trainer.args.hub_revision):
        card.unlink(missing_ok=True)
    elif fields:  # only Trainer's card has them
        trainer.create_model_card(model_name=model_name, tags=tags, **fields)
    else:
        tags = [tags] if isinstance(tags, str) else tags or ()
        has_tokenizer = (folder / "tokenizer_config.json").exists()
        write_texts(folder, {CARD_NAME: render_card(model, trainer.hub_model_id, tags, has_tokenizer)})


def keep_router_loss(config: Any) -> None:
    """Call this when the model's mode is set. Under label smoothing, Trainer takes its loss from the logits alone."""
    for trainer in callers("training_step", "evaluation_loop"):
        smoother = getattr(trainer, "label_smoother", None)
        if smoother is not None and not isinstance(smoother, functools.partial):
            trainer.label_smoother = functools.partial(_with_router_loss, smoother, config)


def _with_router_loss(smoother: Any, config: Any, outputs: Any, labels: Tensor, **options: Any) -> Tensor:
    loss = smoother(outputs, labels, **options)
    if (aux_loss := outputs.get("aux_loss")) is None:
        return loss
    n_targets = options.get("num_items_in_batch")  # of the whole step
    share = 1 if n_targets is None else (labels[..., 1:] != smoother.ignore_index).sum() / n_targets
    return loss + config.router_aux_loss_coef * share * aux_loss.mean().to(loss.device)
