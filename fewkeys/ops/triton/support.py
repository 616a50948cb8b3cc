"""Whether a device can run the Triton kernels. Safe to import without Triton."""

import functools
import os
import shutil
from typing import Any

import torch
from torch.torch_version import TorchVersion

_OLDEST_TRITON = "3.6"
_OLDEST_CAPABILITY = (8, 0)  # Triton's own limit, and the first with bfloat16
MIN_SHARED_MEMORY = 99 * 1024  # bytes per program, which the smallest tiles fit


@functools.cache
def triton_obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on `device`, or None if they can."""
    try:
        import triton

        if TorchVersion(triton.__version__.partition("+")[0]) < _OLDEST_TRITON:
            return f"the kernels need Triton {_OLDEST_TRITON} or later, not {triton.__version__}"
        from .launch import INTERPRETED, compile_empty_kernel

        if device.type != "cuda":
            return None if INTERPRETED else f"the kernels need CUDA tensors, and these are on {device}"
        if obstacle := _gpu_obstacle(device):
            return obstacle
        if not (triton.knobs.build.impl or any(map(shutil.which, _c_compilers()))):
            return "Triton needs a C compiler, and found none"
        compile_empty_kernel(device)  # fails without Python.h or libcuda, or on a GPU newer than Triton's assembler
    except ModuleNotFoundError:
        return "Triton is not installed"
    except Exception as error:
        return f"Triton cannot compile for this GPU ({error})"
    return None


def _c_compilers() -> list[str]:
    return [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]


def _gpu_obstacle(device: torch.device) -> str | None:
    if torch.version.hip:
        return "the kernels are written for NVIDIA GPUs, not for ROCm"
    gpu: Any = torch.cuda.get_device_properties(device)
    if (gpu.major, gpu.minor) < _OLDEST_CAPABILITY:
        return f"the kernels need compute capability 8.0 or later, not {gpu.major}.{gpu.minor}"
    if (shared := gpu.shared_memory_per_block_optin) < MIN_SHARED_MEMORY:
        return f"the kernels need {MIN_SHARED_MEMORY // 1024} KiB of shared memory, not {shared // 1024}"
    return None
