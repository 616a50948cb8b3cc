"""Times one call of `generate`, the same way for every model."""

from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.generation.streamers import BaseStreamer

from ..cache.base import FewKeysCache
from ..compat import CACHE_NAME
from .prompt_progress import prompt_progress

_WARM_UP = 64  # tokens: of the prompt on a CPU, and new ones on an accelerator
LONG_WARM_UP = 2560  # past the default budgets, where a prompt needs further kernels


class Timing(NamedTuple):
    new_tokens: int
    prefill_seconds: float  # up to the first new token
    tokens_per_second: float | None  # of the later ones, if there are any
    cache_bytes: int


class Stopwatch:
    """Runs from its making. Each lap ends with a new token."""

    def __init__(self) -> None:
        self.laps: list[float] = []
        self.resumed = perf_counter()

    def lap(self, untimed: Callable[[], object] = lambda: None) -> None:
        self.laps.append(perf_counter() - self.resumed)
        untimed()
        self.resumed = perf_counter()

    def timing(self, cache_bytes: int = 0) -> Timing:
        prefill, *steps = self.laps
        return Timing(len(self.laps), prefill, len(steps) / sum(steps) if steps else None, cache_bytes)


class _TokenLaps(BaseStreamer):
    """Ends a lap when a token arrives on the host, so the device is done. The time to show it does not count."""

    def __init__(self, display: BaseStreamer | None, end_progress: Callable[[], object]) -> None:
        self.display, self.end_progress = display, end_progress
        self.has_prompt, self.stopwatch = False, Stopwatch()

    def put(self, tokens: Tensor) -> None:
        if self.has_prompt:  # the first call brings it
            self.stopwatch.lap(lambda: self._show(tokens))
        self.has_prompt = True

    def end(self) -> None:
        if self.display is not None:
            self.display.end()

    def __call__(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        """As a stopping criterion that never stops: beam search takes no streamer."""
        tokens = input_ids[:, -1].cpu()
        self.stopwatch.lap(lambda: self._show(tokens))
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def _show(self, tokens: Tensor) -> None:
        self.end_progress()
        if self.display is not None:
            self.display.put(tokens)


@torch.inference_mode()
def time_generation(
    model: PreTrainedModel, prompt: Tensor, display: BaseStreamer | None = None, **options: Any
) -> Timing:
    """Warms up, then continues `prompt` (1, T). `options` go to `generate`."""
    options |= {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "return_dict_in_generate": True}
    warm_up(model, prompt, **options)
    return timed_generate(model, prompt, display, **options)[0]


def warm_up(model: PreTrainedModel, prompt: Tensor, **options: Any) -> None:
    """Has the kernels compiled that `generate` will need for this prompt and these options."""
    # An accelerator compiles kernels by shape, and a context that outgrows the budget while decoding needs new ones.
    n_steps = min(3 if model.device.type == "cpu" else _WARM_UP, options["max_new_tokens"])
    if model.device.type == "cpu":
        prompt = prompt[:, : LONG_WARM_UP if prompt.shape[1] > LONG_WARM_UP else _WARM_UP]
    prompt, options = prompt.to(model.device), options | {"min_new_tokens": n_steps, "max_new_tokens": n_steps}
    model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)


def timed_generate(
    model: PreTrainedModel, prompt: Tensor, display: BaseStreamer | None = None, **options: Any
) -> tuple[Timing, Cache | None]:
    """One call on `prompt` (B, T), without a warm-up. The cache comes back under `return_dict_in_generate`."""
    prompt = prompt.to(model.device)
    options.setdefault("attention_mask", torch.ones_like(prompt))
    prompt[0, 0].item()  # waits for the device
    with ExitStack() as progress:
        progress.enter_context(prompt_progress(model, prompt.shape[1]))
        laps = _TokenLaps(display, progress.close)
        watch = {"stopping_criteria": [laps]} if options.get("num_beams", 1) > 1 else {"streamer": laps}
        output = model.generate(prompt, **watch, **options)
    cache = None if isinstance(output, Tensor) else output.get(CACHE_NAME)
    return laps.stopwatch.timing(_cache_bytes(cache)), cache


def _cache_bytes(cache: Cache | None) -> int:
    if isinstance(cache, FewKeysCache):
        return cache.nbytes
    tensors = (getattr(layer, name, None) for layer in getattr(cache, "layers", ()) for name in ("keys", "values"))
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))
