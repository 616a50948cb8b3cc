"""Whether this machine can run the CPU kernels. Safe to import without llvmlite."""

import ctypes
import functools
import sys

import torch
from torch.torch_version import TorchVersion

_OLDEST_LLVMLITE = "0.45"
_INSTRUCTIONS = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")  # x86-64-v3; a virtual machine may hide some


@functools.cache
def llvm_obstacle() -> str | None:
    """Why the kernels cannot run, or None if they can."""
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "the kernels need Linux and an x86 processor with AVX2"
    try:
        import llvmlite

        if TorchVersion(llvmlite.__version__) < _OLDEST_LLVMLITE:
            return f"the kernels need llvmlite {_OLDEST_LLVMLITE} or later, not {llvmlite.__version__}"
        if not hasattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel"):
            return "this build of torch has no OpenMP threads"
        import llvmlite.binding as llvm

        features = llvm.get_host_cpu_features()
        if missing := [name for name in _INSTRUCTIONS if not features.get(name)]:
            return f"this processor lacks {', '.join(missing)}"
        llvm.check_jit_execution()  # without executable memory, LLVM would end the process
        from .launch import launch

        launch(lambda: None)
    except ModuleNotFoundError:
        return "llvmlite is not installed"
    except Exception as error:
        return f"llvmlite cannot compile and run code here ({error})"
    return None
