"""Whether a hybrid's recurrent layers go on from their cached state when they get several tokens at once.

Some families start again from zero there, with no error. Nothing declares it, so a few tokens find out.
"""

from typing import Any

import torch

from ..compat import CACHE_NAME
from ..utils.devices import input_device

_KNOWN: dict[tuple[type, str], bool] = {}


@torch.no_grad()
def resumes_recurrence(model: Any) -> bool:
    """Fills each kind of state with NaN in turn, which must then reach the output."""

    def reaches_output(kind: str) -> bool:
        cache, tokens = model.cache_class(model.config), torch.arange(3, 7, device=device)[None]
        cache.is_temporary = True
        model.forward(input_ids=tokens, **{CACHE_NAME: cache})
        tensors = [x for layer in cache.recurrent_layers.values() for x in layer.tensors.items()]
        if not (states := [state.fill_(torch.nan) for name, state in tensors if name.startswith(kind)]):
            return not states
        output = model.forward(input_ids=tokens, return_dict=True, **{CACHE_NAME: cache})
        return bool(output["logits" if "logits" in output else "last_hidden_state"].isnan().any())

    device = input_device(model.base_model)
    if (key := (model.stock_class, device.type)) not in _KNOWN:
        _KNOWN[key] = True  # for the trials themselves
        try:
            resumes = reaches_output("conv") and reaches_output("recurrent")
        finally:
            del _KNOWN[key]
        _KNOWN[key] = resumes
    return _KNOWN[key]
