"""Whether this machine can run the kernels. Imports nothing that may be missing."""

import ctypes
import importlib.metadata
import importlib.util
import sys

import torch

_OLDEST_LLVMLITE = "0.45"


def _obstacle() -> str | None:
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "the kernels need Linux and an x86 processor with AVX2"
    if not hasattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel"):
        return "this build of torch has no OpenMP threads"
    found = importlib.util.find_spec("llvmlite") and next(iter(importlib.metadata.distributions(name="llvmlite")), None)
    if not found or torch.torch_version.TorchVersion(found.version) < _OLDEST_LLVMLITE:
        return f"llvmlite {_OLDEST_LLVMLITE} or later is not installed"
    return None


LLVM_OBSTACLE = _obstacle()
