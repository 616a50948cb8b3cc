"""Trainer, with a chunked loss, a teacher, and an evaluation loss that is the language model's alone."""

import math
import statistics
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PrinterCallback, Trainer, TrainerCallback, TrainerState

from ..configuration.memory_sparse import HIGHEST_ADDED_BIAS
from ..configuration.stock import is_stock
from ..modeling.inputs import IGNORED
from ..modeling.mechanisms import mechanism_of
from ..utils.loading import load_whole
from . import resuming
from .loss import summed_losses

# Memory tokens that were added to a pretrained model start with almost no attention. The model's own learning rate
# would not move them, and Adam's usual epsilon would drown their gradients.
_MEMORY_TOKEN_RATE, _MEMORY_TOKEN_EPSILON = 0.1, 1e-20


class _LogLines(TrainerCallback):
    """Progress where there is no terminal for a bar. Trainer's own lines don't say how far the run has come."""

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if state.is_world_process_zero:
            shown = (name for name in logs if not name.endswith(("_per_second", "eval_runtime", "total_flos")))
            values = ", ".join(f"{name} {logs[name]:.4g}" for name in shown)
            print(f"Step {state.global_step:,} of {state.max_steps:,}: {values}", file=sys.stderr, flush=True)


class LanguageModelTrainer(Trainer):
    """Minimises (1 - w) * cross-entropy + w * KL(teacher || model) + the model's auxiliary loss."""

    def __init__(
        self, *args: Any, teacher: PreTrainedModel | None = None, teacher_weight: float = 0.5, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.teacher, self.teacher_weight = teacher, teacher_weight
        self.is_adapted = hasattr(self.model, "get_base_model")
        # Trainer then counts the targets of a whole step, and leaves label smoothing to our loss.
        self.model_accepts_loss_kwargs, self.label_smoother = True, None
        if self.pop_callback(PrinterCallback):
            self.add_callback(_LogLines)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        is_new, optimizer = self.optimizer is None, super().create_optimizer(*args, **kwargs)
        memory = {x: None for name, x in self.model.named_parameters() if ".memory_" in name and x.requires_grad}
        if is_new and memory and getattr(self.model.config, "memory_bias_init", 0) <= HIGHEST_ADDED_BIAS:
            for group in optimizer.param_groups:
                group["params"] = [weight for weight in group["params"] if weight not in memory]
            own = {"params": list(memory), "lr": _MEMORY_TOKEN_RATE, "weight_decay": 0.0}
            if isinstance(optimizer.defaults.get("eps"), float):  # Adafactor's is a pair, and small enough
                own["eps"] = _MEMORY_TOKEN_EPSILON
            optimizer.add_param_group(own)
        return optimizer

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **kwargs: Any) -> Any:
        wrapping = {"wrapper": model, "is_sharded": self._is_sharded, "autocast": self.accelerator.autocast}
        causal_lm = self.model.get_base_model() if self.is_adapted else self.model
        if not model.training:
            # Trainer weights batches by their rows. With this divisor, that gives the mean over tokens.
            n_targets = self.data_collator.n_rows(inputs) * self._targets_per_held_out_row
            loss = summed_losses(causal_lm, inputs, **wrapping)[0] / n_targets
            return (loss, {}) if return_outputs else loss

        # Called in the model's place, so that Trainer scales the loss for accumulation and processes.
        def mean_loss(num_items_in_batch: torch.Tensor, **batch: Any) -> dict[str, torch.Tensor]:
            loss, aux_loss = summed_losses(
                causal_lm,
                batch,
                label_smoothing=self.args.label_smoothing_factor,
                teacher=self.teacher,
                teacher_weight=self.teacher_weight,
                **wrapping,
            )
            return {"loss": (loss + aux_loss) / num_items_in_batch.to(loss.device).clamp(min=1)}

        return super().compute_loss(mean_loss, inputs, return_outputs, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "eval_loss" in logs:
            logs["eval_perplexity"] = torch.tensor(logs["eval_loss"], dtype=torch.float64).exp().item()
        super().log(logs, *args, **kwargs)
        if not math.isfinite(logs.get("loss", 0)):
            raise diverged(self.state.global_step)

    @property
    def _is_sharded(self) -> bool:
        return self.is_fsdp_enabled or self.is_deepspeed_enabled

    @cached_property
    def _targets_per_held_out_row(self) -> float:
        return statistics.fmean(int((row["labels"] != IGNORED).sum()) for row in self.eval_dataset)

    def train_to_end(self, checkpoint: Path | None, rows: str) -> None:
        """Says what the run will do, and takes the steps that `checkpoint` has left. `rows` describes the data."""
        arguments, model = self.args, self.model
        steps_per_epoch = math.ceil(len(self.get_train_dataloader()) / arguments.gradient_accumulation_steps)
        if not steps_per_epoch:
            raise ValueError(
                "The data has fewer rows than one batch. Give more text, or leave out dataloader_drop_last."
            )
        n_steps = (
            arguments.max_steps if arguments.max_steps > 0 else math.ceil(arguments.num_train_epochs * steps_per_epoch)
        )
        if 0 < arguments.warmup_steps * n_steps < 1:  # Trainer rounds up, and a warm-up's first step has a rate of 0
            arguments.warmup_steps = 0
        if arguments.should_save:
            print(
                f"Training {'an adapter for ' * self.is_adapted}{mechanism_of(model.config)} with "
                f"{model.num_parameters(only_trainable=self.is_adapted):,} parameters on {arguments.device}: "
                f"{n_steps:,} steps over {rows}, "
                f"at a learning rate of {arguments.learning_rate:.2g}."
                + (f" Resuming from {checkpoint}." if checkpoint else ""),
                file=sys.stderr,
            )
        state = TrainerState.load_from_json(str(checkpoint / resuming.STATE)) if checkpoint else TrainerState()
        if state.global_step < n_steps:
            self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        else:  # stopped after its last checkpoint, from which Trainer would take one step too many
            self.state = state
        # Trainer's own loading passes over weights that a family stores under other names, as it does experts.
        is_left_to_us = self.state is state or (is_stock(model.config) and not self._is_sharded)
        if arguments.load_best_model_at_end and self.state.best_model_checkpoint and is_left_to_us:
            if self.is_adapted:
                model.load_adapter(self.state.best_model_checkpoint, model.active_adapter)
            else:
                model.load_state_dict(load_whole(self.state.best_model_checkpoint).state_dict())

    def logged_eval_loss(self, step: int) -> float | None:
        return next((x["eval_loss"] for x in self.state.log_history if "eval_loss" in x and x["step"] == step), None)

    def final_eval_loss(self) -> float:
        known = None if self.args.load_best_model_at_end else self.logged_eval_loss(self.state.global_step)
        return self.evaluate()["eval_loss"] if known is None else known


def diverged(step: int) -> ValueError:
    return ValueError(f"Training had diverged by step {step}, so no model was saved. Lower the learning rate.")
