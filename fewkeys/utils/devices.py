"""Which devices this machine has, and which one new tensors go to."""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch


def checked_device(device: torch.device | str) -> torch.device:
    """torch itself would object only once the data and the weights have been read."""
    names = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        names += [accelerator.type, *(f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count()))]
    with suppress(RuntimeError):  # not even a device's name
        if (named := torch.device(device)).type == "cpu" or str(named) in names:
            return named
    raise ValueError(f"There is no device {str(device)!r}: this machine has {', '.join(names)}.")


def cpu_by_default() -> AbstractContextManager[object]:
    """Tokens, places and random draws belong on the CPU, whatever `torch.set_default_device` was told."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")  # which slows each call


def is_slow(dtype: torch.dtype | None, device: torch.device) -> bool:
    """Half precision is several times slower than float32 on a CPU without instructions for it."""
    native = dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16")
    return device.type == "cpu" and dtype in (torch.bfloat16, torch.float16) and not native


def input_device(model: Any) -> torch.device:
    """Where a language model's embeddings run."""
    return _device_of(_decoder(model).get_input_embeddings())


def layer_devices(model: Any, n_layers: int) -> list[torch.device]:
    """Where a model's embeddings run, and then each of its layers."""
    first, modules = input_device(model), _decoder(model).modules()
    indexed = {getattr(x, "layer_idx", None): x for x in modules if next(x.parameters(), None) is not None}
    return [first, *(_device_of(indexed[n]) if n in indexed else first for n in range(n_layers))]


def _decoder(model: Any) -> Any:
    return getattr(model, "decoder", None) or model.get_decoder()  # BART's is in a wrapper


def _device_of(module: torch.nn.Module) -> torch.device:
    """Where a module runs. An offloaded one's weights lie elsewhere."""
    hooks = (getattr(inner, "_hf_hook", None) for inner in module.modules())
    device = next((x for hook in hooks if (x := getattr(hook, "execution_device", None)) is not None), None)
    return next(module.parameters()).device if device is None else torch.device(device)
