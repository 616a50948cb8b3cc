"""Peak memory, each figure from a new process."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from .cpu_models import build, time_training, tokens
from .whole_model import time_generate

CAP = 8 * 10**9


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def _measure(
    name: str, layers: int, length: int, training: bool, fields: dict[str, Any], options: dict[str, Any]
) -> tuple[float, int]:
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    model = build(name, layers, **fields)
    time_generate(model, tokens(1, 256), 2, **options)  # loads the compiler and PyTorch's own kernels
    text, before = tokens(1, length), _status("VmRSS")
    taken = time_training(model, text) if training else time_generate(model, text, 2, **options)[0]
    return taken, _status("VmHWM") - before


def time_and_peak(
    name: str, layers: int, length: int, training: bool, fields: dict[str, Any] | None = None, **options: Any
) -> tuple[float, int]:
    """Seconds, and the most bytes resident beyond the model and the libraries, in a capped address space.

    `fields` are for the model, and `options` for `generate`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # so that torch is imported once
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_measure, name, layers, length, training, fields or {}, options).result()
