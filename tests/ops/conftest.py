import importlib.util

import pytest
import torch

from fewkeys.ops.cpu.support import llvm_obstacle

HAS_TRITON = importlib.util.find_spec("triton") is not None
needs_triton = [pytest.mark.triton, pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")]
needs_llvm = pytest.mark.skipif(llvm_obstacle() is not None, reason=str(llvm_obstacle()))
KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["tiled", pytest.param("llvm", marks=needs_llvm), pytest.param("triton", marks=needs_triton)])
def backend(request):
    return request.param


@pytest.fixture
def where(backend, device):
    return {"triton": KERNEL_DEVICE, "llvm": "cpu"}.get(backend, device)
