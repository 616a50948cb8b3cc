"""Trainer, with a teacher and with an evaluation loss that is the language model's alone."""

import math
import statistics
import sys
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PrinterCallback, Trainer, TrainerCallback, TrainerState

from ..modeling.inputs import IGNORED
from ..utils.distillation import distillation_loss

_QUIET_SLOTS_RATE = 0.1  # slots that were added to a pretrained model start so far from use that its own rate is lost
_QUIET_SLOTS_EPSILON = 1e-20  # their gradients are as small as their share, and Adam's usual 1e-8 would drown them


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
        if self.pop_callback(PrinterCallback):
            self.add_callback(_LogLines)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        is_new, optimizer = self.optimizer is None, super().create_optimizer(*args, **kwargs)
        slots = {weight: None for name, weight in self.model.named_parameters() if ".memory_" in name}
        if is_new and slots and getattr(self.model.config, "memory_bias_init", 0) < 0:
            for group in optimizer.param_groups:
                group["params"] = [weight for weight in group["params"] if weight not in slots]
            own = {"params": list(slots), "lr": _QUIET_SLOTS_RATE, "weight_decay": 0.0}
            if isinstance(optimizer.defaults.get("eps"), float):  # Adafactor's is a pair, and small enough
                own["eps"] = _QUIET_SLOTS_EPSILON
            optimizer.add_param_group(own)
        return optimizer

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **kwargs: Any) -> Any:
        inputs = {**inputs, "use_cache": False}
        if not model.training:
            # Trainer weights batches by their rows. With this divisor, that gives the mean over tokens.
            output = model(**inputs, num_items_in_batch=len(inputs["labels"]) * self._targets_per_held_out_row)
            loss = output["loss"] - self._auxiliary_loss(output)
            return (loss, output) if return_outputs else loss
        if (teacher := self.teacher) is None:
            return super().compute_loss(model, inputs, return_outputs, **kwargs)

        # The terms are mixed inside Trainer's call, so that it scales all of them for accumulation and processes.
        def taught_model(**batch: Any) -> Any:
            output = model(**batch)
            taught = self._divergence(teacher, output["logits"], batch) + self._auxiliary_loss(output)
            output["loss"] = (1 - self.teacher_weight) * output["loss"] + self.teacher_weight * taught
            return output

        return super().compute_loss(taught_model, inputs, return_outputs, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "eval_loss" in logs:
            logs["eval_perplexity"] = torch.tensor(logs["eval_loss"], dtype=torch.float64).exp().item()
        super().log(logs, *args, **kwargs)
        if not math.isfinite(logs.get("loss", 0)):
            raise diverged(self.state.global_step)

    @cached_property
    def _targets_per_held_out_row(self) -> float:
        return statistics.fmean(int((row["labels"] != IGNORED).sum()) for row in self.eval_dataset)

    def _auxiliary_loss(self, output: Any) -> Tensor | float:
        """The part of the model's own loss that is not cross-entropy."""
        loss = output.get("aux_loss")
        return 0.0 if loss is None else self.model.config.router_aux_loss_coef * loss

    def _divergence(self, teacher: PreTrainedModel, logits: Tensor, batch: dict[str, Any]) -> Tensor:
        with torch.no_grad(), self.accelerator.autocast():
            # A stock model keeps packed documents apart only when it has neither a mask nor a cache.
            taught = teacher(input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits
        predicts = torch.nn.functional.pad(batch["labels"][:, 1:] != IGNORED, (0, 1))
        return distillation_loss(logits, taught, predicts, batch.get("num_items_in_batch"))


def diverged(step: int) -> ValueError:
    return ValueError(f"Training had diverged by step {step}, so no model was saved. Lower the learning rate.")
