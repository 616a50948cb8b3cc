"""Tensors and scratch space, as a kernel sees them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .language import Value, call, constant, emit, shuffle, statement, type_name, when, where, writing

BFLOAT = "i16"  # kept as bits, since LLVM converts bfloat16 through library calls on most processors
KINDS = {torch.float32: "float", torch.float16: "half", torch.bfloat16: BFLOAT}
KINDS |= {torch.int8: "i8", torch.int32: "i32", torch.int64: "i64"}
_BYTES = {kind: dtype.itemsize for dtype, kind in KINDS.items()}
_LINE = 64  # bytes


class Array:
    """Strided memory. Reads widen to float, or to i64 for a single integer, and writes narrow again."""

    def __init__(self, pointer: Value, kind: str, shape: Sequence[Any], strides: Sequence[Any]) -> None:
        self.pointer, self.kind, self.shape, self.strides = pointer, kind, shape, strides

    def at(self, *index: Any) -> Array:
        """What remains after the leading indices."""
        offset = sum(constant(n) * stride for n, stride in zip(index, self.strides, strict=False))
        pointer = emit("ptr", 0, f"getelementptr {self.kind}, {self.pointer}, {offset}")
        return Array(pointer, self.kind, self.shape[len(index) :], self.strides[len(index) :])

    def words(self) -> Array:
        """A dense row as 32-bit words."""
        return Array(self.pointer, "float", [None], [1])

    def read_bits(self, index: Any, lanes: int, used: int | None = None) -> Value:
        """Unconverted neighbours in a dense row. Lanes past the `used` ones are zero, and their memory is not read."""
        used, zeros = lanes if used is None else min(used, lanes), "zeroinitializer"
        if lanes and used <= 0:
            return Value(self.kind, lanes, zeros)
        x = emit(self.kind, used, f"load {type_name(self.kind, used)}, {self.at(index).pointer}, align 1")
        return x if used == lanes else shuffle(x, Value(x.kind, used, zeros), (min(n, used) for n in range(lanes)))

    def read(self, index: Any, lanes: int, used: int | None = None) -> Value:
        x = self.read_bits(index, lanes, used)
        if self.kind == BFLOAT:
            return (x.cast("zext", "i32") << 16).bits_as("float")
        if self.kind == "half":
            return x.cast("fpext", "float")
        return x.cast("sext", "i64") if self.kind == "i32" and not lanes else x

    def write(self, index: Any, x: Any, used: int | None = None) -> None:
        x = constant(x, self.kind)
        if (x.kind, self.kind) == ("float", BFLOAT):
            bits = x.bits_as("i32")
            nearest_even = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
            x = where(x.differs(x), 0x7FC0, nearest_even).cast("trunc", BFLOAT)
        elif (x.kind, self.kind) in (("float", "half"), ("i64", "i32")):
            x = x.cast("fptrunc" if x.kind == "float" else "trunc", self.kind)
        if used is not None and used < x.lanes:
            x = shuffle(x, x, range(used))
        statement(f"store {x}, {self.at(index).pointer}, align 1")

    def prefetch(self, count: int) -> None:
        """Starts to load this many neighbouring entries. They need not exist."""
        row = Array(self.pointer, self.kind, [None], [1])
        for index in range(0, count, _LINE // _BYTES[self.kind]):
            call("void", 0, "llvm.prefetch.p0", row.at(index).pointer, *(constant(x, "i32") for x in (0, 3, 1)))

    def __getitem__(self, index: Any) -> Value:
        return self.read(index, 0)

    def __setitem__(self, index: Any, x: Any) -> None:
        self.write(index, x)


# A launch's arguments follow three words of its own: the next free task, whether memory ran out, and a result.
ARGUMENTS = Array(Value("ptr", 0, "%arguments"), "i64", [None], [1])
NEXT_TASK, OUT_OF_MEMORY, RESULT = 0, 1, 2


def scratch(kind: str, *shape: Any) -> Array:
    """Zeros of this thread's own, until the kernel ends. Not for use inside a loop or branch."""
    block = call("ptr", 0, "calloc", constant(math.prod(shape) * _BYTES[kind] + _LINE), constant(1))
    address = block.cast("ptrtoint", "i64")
    with when(address.equals(0)):
        ARGUMENTS[OUT_OF_MEMORY] = 1
        statement("ret void")
    writing.get().heap.append(block)
    aligned = ((address + _LINE - 1) & -_LINE).cast("inttoptr", "ptr")
    return Array(aligned, kind, shape, [math.prod(shape[n + 1 :]) for n in range(len(shape))])
