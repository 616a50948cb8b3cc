"""Compiles a kernel for this processor, and runs it on PyTorch's own OpenMP threads."""

import array
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
import torch
from torch import Tensor

from .language import Function, Value, Variable, call, emit, repeat, where, writing
from .memory import ARGUMENTS, KINDS, NEXT_TASK, OUT_OF_MEMORY, RESULT, Array

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

# PyTorch's choice of instructions is ours too, so ATEN_CPU_CAPABILITY governs both.
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
HAS_BFLOAT_DOT = AVX512 and llvm.get_host_cpu_features().get("avx512bf16", False)
HAS_BYTE_DOT = AVX512 and llvm.get_host_cpu_features().get("avx512vnni", False)
LANES = 16 if AVX512 else 8

# A pool of our own would compete with these threads, which spin for a while after each of PyTorch's operators.
_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes, _parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
# They own the code. A cache would drop one that is running, when a second thread finishes compiling the same kernel.
_engines: list[object] = []


def tasks(count: Value) -> Iterator[Value]:
    """Hands each of the numbers below `count` to the first thread that is free, highest first."""

    def take() -> Value:
        return count - 1 - emit("i64", 0, f"atomicrmw add {ARGUMENTS.at(NEXT_TASK).pointer}, i64 1 monotonic")

    task = Variable(take())
    with repeat(lambda: task.value >= 0):
        yield task.value
        task.value = take()


def dense(x: Tensor) -> Tensor:
    """For a tensor whose last dimension a kernel reads as vectors."""
    return x if x.stride(-1) == 1 else x.contiguous()


def launch(kernel: Callable[..., None], *arguments: Tensor | int | float | None, **constants: Any) -> int:
    """Every thread runs `kernel(*arguments, **constants)`. Each new set of types and constants compiles it anew.

    Returns what a thread stored in ARGUMENTS[RESULT], or 0.
    """
    words, signature = [0, 0, 0], list[Any]()
    for x in arguments:
        if type(x) is int:
            words.append(x)
            signature.append(int)
        elif isinstance(x, Tensor):
            words += (x.data_ptr(), *x.shape, *x.stride())
            signature.append((x.dtype, x.ndim))
        else:
            words.append(struct.unpack("q", struct.pack("d", x))[0] if isinstance(x, float) else x or 0)
            signature.append(type(x))
    return _run(_compile(kernel, tuple(signature), **constants), words)


@functools.cache
def launcher(kernel: Callable[..., None], n_integers: int, *constants: Any) -> Callable[..., int]:
    """A quicker `launch`, for a kernel that a step calls hundreds of times. It takes integers, after its constants."""
    address = _compile(functools.partial(kernel, *constants), (int,) * n_integers)
    return lambda *integers: _run(address, (0, 0, 0, *integers))


def _run(address: int, words: Sequence[int]) -> int:
    block = array.array("q", words)
    _parallel(address, block.buffer_info()[0], torch.get_num_threads(), 0)
    if block[OUT_OF_MEMORY]:
        raise MemoryError("An attention kernel could not allocate its scratch space.")
    return block[RESULT]


def _unpack(signature: tuple[Any, ...]) -> Iterator[Array | Value | None]:
    words = (ARGUMENTS[n] for n in range(3, 2**16))
    for form in signature:
        word = next(words)
        if isinstance(form, tuple):
            shape = [next(words) for _ in range(form[1])]
            strides = [where(size.equals(1), 0, next(words)) for size in shape]  # a size of 1 broadcasts
            yield Array(word.cast("inttoptr", "ptr"), KINDS[form[0]], shape, strides)
        elif form is float:
            yield word.bits_as("double").cast("fptrunc", "float")
        else:
            yield word if form is int else None


def _write(kernel: Callable[..., None], signature: tuple[Any, ...], constants: dict[str, Any]) -> str:
    function = Function()
    token = writing.set(function)
    kernel(*_unpack(signature), **constants)
    for block in function.heap:
        call("void", 0, "free", block)
    writing.reset(token)
    head = f'define void @kernel({ARGUMENTS.pointer}) nounwind "min-legal-vector-width"="512" {{'
    return "\n".join([*function.declarations, head, *function.entry, *function.body, "ret void", "}"])


@functools.cache
def _compile(kernel: Callable[..., None], signature: tuple[Any, ...], **constants: Any) -> int:
    """The address of the kernel's code."""
    processor = llvm.get_host_cpu_name() if AVX512 else "x86-64-v3"
    features = llvm.get_host_cpu_features().flatten() if AVX512 else ""
    machine = llvm.Target.from_default_triple().create_target_machine(processor, features, opt=2, jit=True)
    module = llvm.parse_assembly(_write(kernel, signature, constants), llvm.create_context())
    module.verify()
    # The kernels come unrolled and vectorised, so a few quick passes do.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address("kernel")
