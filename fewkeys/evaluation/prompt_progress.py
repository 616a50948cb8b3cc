"""A progress bar for a long prompt, which a model may read in a single forward."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..compat import CACHE_NAME
from ..modeling.generation import is_our_cache
from ..utils.progress import progress

_SHORTEST = 1024  # tokens
_TITLE = "Reading {:,} tokens"
_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


@contextmanager
def prompt_progress(model: PreTrainedModel, n_tokens: int) -> Iterator[None]:
    """Meanwhile, a bar advances by the tokens that each decoder layer has finished. Cached tokens don't count."""
    if n_tokens < _SHORTEST:
        yield
        return
    layers = [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]

    def leave_out_cached(module: nn.Module, args: Any, inputs: dict[str, Any]) -> None:
        """By its first forward, `generate` has cropped the cache to what it shares with the prompt."""
        cache: Any = inputs.get(CACHE_NAME)
        if not bar.n and is_our_cache(cache):
            n_left = max(n_tokens - cache.get_seq_length(), 1)
            bar.total, bar.desc = n_left * len(layers), _TITLE.format(n_left)

    def advance(layer: nn.Module, inputs: Any, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        bar.update(min(hidden.shape[-2], bar.total - bar.n))  # a looped layer runs several times

    with ExitStack() as stack:
        bar = stack.enter_context(
            progress(None, _TITLE.format(n_tokens), total=n_tokens * len(layers), leave=False, bar_format=_FORMAT)
        )
        stack.enter_context(model.register_forward_pre_hook(leave_out_cached, with_kwargs=True))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(advance))
        yield
