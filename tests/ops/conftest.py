import pytest
import torch

from fewkeys.ops.backends import HAS_TRITON

needs_triton = [pytest.mark.triton, pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")]
KERNEL_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["tiled", pytest.param("triton", marks=needs_triton)])
def backend(request):
    return request.param


@pytest.fixture
def where(backend, device):
    return KERNEL_DEVICE if backend == "triton" else device
