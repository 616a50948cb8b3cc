"""Puts MoSRAH's router loss and head load into a Trainer's logs."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import Trainer


def log_routing(trainer: "Trainer") -> None:
    """Adds `router_loss`, `head_load_max` and `head_load_min` to the logs. A model without a router adds nothing."""
    from .routing_callback import RoutingCallback  # its base class imports much of Trainer, and PEFT

    callbacks = trainer.callback_handler.callbacks
    if not any(isinstance(callback, RoutingCallback) for callback in callbacks):
        callbacks.insert(0, RoutingCallback(trainer.model))  # `callbacks=` would come after TensorBoard and its like
