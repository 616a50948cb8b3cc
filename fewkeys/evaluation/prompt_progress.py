"""A progress bar for a long prompt, which a model may read in a single forward."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..utils.progress import progress

_SHORTEST = 1024  # tokens
_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


@contextmanager
def prompt_progress(model: PreTrainedModel, n_tokens: int) -> Iterator[None]:
    """Meanwhile, a bar advances by the tokens that each decoder layer has finished."""
    if n_tokens < _SHORTEST:
        yield
        return
    layers = [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]
    total = n_tokens * len(layers)

    def advance(layer: nn.Module, inputs: Any, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        bar.update(min(hidden.shape[-2], total - bar.n))  # a looped layer runs several times

    with ExitStack() as stack:
        bar = stack.enter_context(
            progress(None, f"Reading {n_tokens:,} tokens", total=total, leave=False, bar_format=_FORMAT)
        )
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(advance))
        yield
