"""Times one call of `generate`, the same way for every model."""

from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.generation.streamers import BaseStreamer

from ..cache.base import FewKeysCache
from ..compat import CACHE_NAME

_WARM_UP = 64  # tokens: of the prompt on a CPU, and new ones on an accelerator


class Timing(NamedTuple):
    new_tokens: int
    prefill_seconds: float  # up to the first new token
    tokens_per_second: float | None  # of the later ones, if there are any
    cache_bytes: int


class _Stopwatch(BaseStreamer):
    """Times each new token, and stands still while it is shown. Tokens arrive on the host, so the device is done."""

    def __init__(self, display: BaseStreamer | None) -> None:
        self.display = display
        self.laps: list[float] = []
        self.resumed: float | None = None

    def put(self, tokens: Tensor) -> None:
        if self.resumed is not None:  # the first call brings the prompt
            self.laps.append(perf_counter() - self.resumed)
            if self.display is not None:
                self.display.put(tokens)
        self.resumed = perf_counter()

    def end(self) -> None:
        if self.display is not None:
            self.display.end()


@torch.inference_mode()
def time_generation(
    model: PreTrainedModel, prompt: Tensor, display: BaseStreamer | None = None, **options: Any
) -> Timing:
    """Warms up, then continues `prompt` (1, T). `options` go to `generate`."""

    def generate(tokens: Tensor, **more: Any) -> Any:
        tokens = tokens.to(model.device)
        fixed = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "return_dict_in_generate": True}
        return model.generate(tokens, attention_mask=torch.ones_like(tokens), **{**options, **fixed, **more})

    # An accelerator compiles kernels by shape, and a context that outgrows the budget while decoding needs new ones.
    warm_up, n_steps = (prompt[:, :_WARM_UP], 3) if model.device.type == "cpu" else (prompt, _WARM_UP)
    n_steps = min(n_steps, options["max_new_tokens"])
    generate(warm_up, min_new_tokens=n_steps, max_new_tokens=n_steps)
    stopwatch = _Stopwatch(display)
    output = generate(prompt, streamer=stopwatch)
    prefill, *steps = stopwatch.laps
    rate = len(steps) / sum(steps) if steps else None
    return Timing(len(stopwatch.laps), prefill, rate, _cache_bytes(output.get(CACHE_NAME)))


def _cache_bytes(cache: Cache | None) -> int:
    if isinstance(cache, FewKeysCache):
        return cache.nbytes
    tensors = (getattr(layer, name, None) for layer in getattr(cache, "layers", ()) for name in ("keys", "values"))
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)
