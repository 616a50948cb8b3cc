"""Which devices this machine has, and which one new tensors go to."""

from contextlib import AbstractContextManager, nullcontext, suppress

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
