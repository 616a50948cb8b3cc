import pytest
import torch

from fewkeys.ops.backends import HAS_TRITON, LLVM_OBSTACLE

needs_triton = [pytest.mark.triton, pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")]
needs_llvm = pytest.mark.skipif(LLVM_OBSTACLE is not None, reason=str(LLVM_OBSTACLE))
KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["tiled", pytest.param("llvm", marks=needs_llvm), pytest.param("triton", marks=needs_triton)])
def backend(request):
    return request.param


@pytest.fixture
def where(backend, device):
    return {"triton": KERNEL_DEVICE, "llvm": "cpu"}.get(backend, device)
