"""The back end "auto" takes what can run, and one that is asked for by name says why it cannot."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from fewkeys.ops.cpu.support import llvm_obstacle
from fewkeys.ops.primitives import Primitives
from fewkeys.ops.triton.support import triton_obstacle

from .conftest import needs_llvm, needs_triton

GPU_QUERIES = SimpleNamespace(dtype=torch.float16, shape=(1, 8, 9, 128), is_cuda=True, device=torch.device("cuda", 0))
GPUS = {"H100": (9, 0, 227), "A100": (8, 0, 163), "RTX 4090": (8, 9, 99), "T4": (7, 5, 64), "small": (8, 6, 64)}


def fail(*_):
    raise OSError("denied")


def plug_in(patch, name):
    major, minor, kib = GPUS[name]
    gpu = SimpleNamespace(major=major, minor=minor, shared_memory_per_block_optin=kib * 1024)
    patch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    patch.setattr(torch.cuda, "device", nullcontext)
    patch.setenv("CC", sys.executable)  # any program that exists


TRITON_FAULTS = {
    "compute capability 8.0": lambda patch: plug_in(patch, "T4"),
    "shared memory": lambda patch: plug_in(patch, "small"),
    "ROCm": lambda patch: patch.setattr(torch.version, "hip", "7.0"),
    "C compiler": lambda patch: (patch.delenv("CC"), patch.setenv("PATH", "")),
    "Triton is not installed": lambda patch: patch.setitem(sys.modules, "triton", None),
    "3.6 or later": lambda patch: patch.setattr("triton.__version__", "3.2.0"),
    "cannot compile.*denied": lambda patch: patch.setattr("fewkeys.ops.triton.launch.compile_empty_kernel", fail),
}
LLVM_FAULTS = {
    "llvmlite is not installed": lambda patch: patch.setitem(sys.modules, "llvmlite", None),
    "0.45 or later": lambda patch: patch.setattr("llvmlite.__version__", "0.43.0"),
    "AVX2": lambda patch: patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT"),
    "lacks fma": lambda patch: patch.setattr("llvmlite.binding.get_host_cpu_features", lambda: {"avx2": True}),
    "run code here": lambda patch: patch.setattr("llvmlite.binding.check_jit_execution", fail),
    "cannot compile": lambda patch: patch.setattr("llvmlite.binding.create_mcjit_compiler", fail),
}


@pytest.fixture(autouse=True)
def a_new_machine():
    triton_obstacle.cache_clear(), llvm_obstacle.cache_clear()
    yield
    triton_obstacle.cache_clear(), llvm_obstacle.cache_clear()


def assert_falls_back(backend, q, reason):
    assert Primitives("auto", q).backend == "tiled"
    with pytest.raises(ValueError, match=f'"{backend}" cannot run.*{reason}'):
        Primitives(backend, q)


@pytest.mark.parametrize("gpu", [pytest.param(name, marks=needs_triton) for name in ("H100", "A100", "RTX 4090")])
def test_a_supported_gpu_gets_triton(gpu, monkeypatch):
    plug_in(monkeypatch, gpu)
    assert Primitives("auto", GPU_QUERIES).backend == "triton"


@pytest.mark.parametrize("reason", [pytest.param(name, marks=needs_triton) for name in TRITON_FAULTS])
def test_without_working_triton(reason, monkeypatch):
    plug_in(monkeypatch, "H100")
    TRITON_FAULTS[reason](monkeypatch)
    assert_falls_back("triton", GPU_QUERIES, reason)


def test_the_cpu_kernels_pass_their_own_check():
    """If they failed it, their tests would be skipped and "auto" would quietly be slower."""
    assert "cannot compile" not in str(llvm_obstacle())


@needs_llvm
@pytest.mark.parametrize("reason", LLVM_FAULTS)
def test_without_working_llvm(reason, monkeypatch):
    LLVM_FAULTS[reason](monkeypatch)
    assert_falls_back("llvm", torch.zeros(1, 1, 1, 8), reason)
