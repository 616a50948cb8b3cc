"""Puts MoSRAH's router loss and head load into a Trainer's logs."""

from typing import Any

import torch
from accelerate.utils import reduce
from torch import Tensor, nn
lazy from transformers import Trainer


def log_routing(trainer: Trainer) -> None:
    """Adds `router_loss`, `head_load_max` and `head_load_min` to the logs. A model without a router adds nothing."""
    callbacks = trainer.callback_handler.callbacks
    if not any(isinstance(callback, RoutingCallback) for callback in callbacks):
        callbacks.insert(0, RoutingCallback(trainer.model))  # `callbacks=` would come after TensorBoard and its like


class LatestRouting:
    """A forward hook. It sits on the backbone, since PEFT and TRL bypass the hooks of the model around it."""

    def __init__(self) -> None:
        # The loss over all tokens, and (layers, L) token counts. Each of DataParallel's replicas has its own.
        self.sums: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if getattr(output, "head_load", None) is not None:
            self.sums[output.head_load.device] = output.token_aux_loss.detach().float().sum(), output.head_load


class RoutingCallback:
    """Averages over the tokens of all processes since the last log, with training and evaluation kept apart."""

    def __init__(self, model: nn.Module) -> None:
        self.latest = LatestRouting()
        self.totals: dict[str, tuple[Tensor, Tensor]] = {}
        self.hook: torch.utils.hooks.RemovableHandle | None = None
        self._watch(model)

    def __getattr__(self, name: str) -> Any:
        """Ignores the other events. Inheriting that from TrainerCallback would import much of Trainer, and PEFT."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_, **__: None

    def on_train_begin(self, *_: Any, model: nn.Module, **__: Any) -> None:
        self.totals.clear()
        self._watch(model)  # `model_init` makes a new one for each run

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._count("train")

    on_substep_end = on_step_end

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._count("eval")

    def on_predict(self, *_: Any, **__: Any) -> None:
        self.totals.pop("eval", None)  # `predict` logs nothing

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        evaluation = next((key.removesuffix("runtime") for key in logs if key.endswith("_runtime")), None)
        phase, prefix = ("train", "") if "loss" in logs else ("eval", evaluation)
        if prefix is None or phase not in self.totals:
            return
        loss, load = reduce(self.totals.pop(phase), "sum")
        n_routes = load[0].sum().clamp(min=1)
        shares = load * load.shape[1] / n_routes  # 1 is an even share
        values = {
            "router_loss": loss * self.n_selected / n_routes,
            "head_load_max": shares.max(),
            "head_load_min": shares.min(),
        }
        added = {prefix + name: value.item() for name, value in values.items()}
        logs.update(added)
        state.log_history[-1].update(added)  # Trainer has already taken its copy

    def _watch(self, model: nn.Module) -> None:
        if self.hook is not None:
            self.hook.remove()
        for module in model.modules():
            if hasattr(module, "layers") and hasattr(getattr(module, "config", None), "num_selected_heads"):
                backbone: Any = module
                self.hook, self.n_selected = (
                    module.register_forward_hook(self.latest),
                    backbone.config.num_selected_heads,
                )

    def _count(self, phase: str) -> None:
        while self.latest.sums:
            _, (loss, load) = self.latest.sums.popitem()
            if earlier := self.totals.get(phase):
                loss, load = earlier[0] + loss.to(earlier[0].device), earlier[1] + load.to(earlier[1].device)
            self.totals[phase] = loss, load
