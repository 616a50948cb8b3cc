"""What the kernels are written in. Running a kernel's Python once writes its LLVM text.

Operators on a `Value` emit instructions, and `loop`, `repeat` and `when` emit control flow. Python's own loops and
conditions run while the text is written, so they unroll and specialise. Integers are i64, or i32 in vectors.
"""

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class Function:
    """The text written so far."""

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.entry: list[str] = []
        self.body: list[str] = []
        self.heap: list[Value] = []  # freed at the end
        self.names = (f"v{n}" for n in itertools.count())


writing: ContextVar[Function] = ContextVar("function")


def _operator(on_integers: str, on_floats: str = "", compares: bool = False) -> Callable[[Value, Any], Value]:
    def apply(a: Value, b: Any) -> Value:
        a, b = broadcast_pair(a, b)
        instruction = on_floats if a.kind == "float" else on_integers
        return emit("i1" if compares else a.kind, a.lanes, f"{instruction} {a}, {b.name}")

    return apply


class Value:
    """A scalar, or a vector of `lanes` scalars. Scalars and Python numbers are broadcast to fit the other operand."""

    def __init__(self, kind: str, lanes: int, name: str) -> None:
        self.kind, self.lanes, self.name = kind, lanes, name
        self.type = type_name(kind, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A kernel's values are not known while it is written. Use `when` or `where`.")

    __add__ = __radd__ = _operator("add", "fadd contract")
    __mul__ = __rmul__ = _operator("mul", "fmul contract")
    __sub__, __truediv__ = _operator("sub", "fsub contract"), _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt", True), _operator("icmp sle", "fcmp ole", True)
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt", True), _operator("icmp sge", "fcmp oge", True)
    equals, differs = _operator("icmp eq", "fcmp oeq", True), _operator("icmp ne", "fcmp une", True)

    def cast(self, instruction: str, kind: str, lanes: int | None = None) -> Value:
        lanes = self.lanes if lanes is None else lanes
        return emit(kind, lanes, f"{instruction} {self} to {type_name(kind, lanes)}")

    def bits_as(self, kind: str, lanes: int | None = None) -> Value:
        return self.cast("bitcast", kind, lanes)

    def count(self) -> Value:
        """How many of these truth values hold."""
        bits = self.bits_as(f"i{self.lanes}", 0) if self.lanes else self
        return call("i64", 0, "llvm.ctpop.i64", bits.cast("zext", "i64"))

    def broadcast(self, lanes: int) -> Value:
        one = emit(self.kind, 1, f"insertelement <1 x {self.kind}> poison, {self}, i32 0")
        return shuffle(one, one, [0] * lanes)


def type_name(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


def statement(text: str) -> None:
    writing.get().body.append(text)


def emit(kind: str, lanes: int, text: str) -> Value:
    value = Value(kind, lanes, f"%{next(writing.get().names)}")
    statement(text if kind == "void" else f"{value.name} = {text}")
    return value


def call(kind: str, lanes: int, name: str, *arguments: Value) -> Value:
    head = f"{type_name(kind, lanes)} @{name}"
    writing.get().declarations[f"declare {head}({', '.join(x.type for x in arguments)})"] = None
    return emit(kind, lanes, f"call {head}({', '.join(map(str, arguments))})")


def constant(x: Any, kind: str = "i64", lanes: int = 0) -> Value:
    if isinstance(x, Value):
        return x
    if kind == "float":  # LLVM wants the float's bits as a double
        x = "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", x))).hex()
    return Value(kind, lanes, f"splat ({kind} {x})" if lanes else str(x))


def constant_bytes(name: str, data: bytes) -> Value:
    """A pointer to them."""
    text = "".join(f"\\{byte:02X}" for byte in data)
    writing.get().declarations[f'@{name} = private constant [{len(data)} x i8] c"{text}"'] = None
    return Value("ptr", 0, f"@{name}")


def integers(values: Iterable[int]) -> Value:
    entries = [f"i32 {x}" for x in values]
    return Value("i32", len(entries), f"<{', '.join(entries)}>")


def broadcast_pair(a: Any, b: Any) -> tuple[Value, Value]:
    model = a if isinstance(a, Value) else constant(b)
    a, b = (constant(x, model.kind, model.lanes) for x in (a, b))
    if a.lanes == b.lanes:
        return a, b
    return (a, b.broadcast(a.lanes)) if a.lanes else (a.broadcast(b.lanes), b)


def shuffle(a: Value, b: Value, order: Iterable[int]) -> Value:
    """Picks lanes, numbered through a and then b."""
    picks = integers(order)
    return emit(a.kind, picks.lanes, f"shufflevector {a}, {b}, {picks}")


def where(condition: Value, a: Any, b: Any) -> Value:
    a, b = broadcast_pair(a, b)
    return emit(a.kind, a.lanes, f"select {condition}, {a}, {b}")


def maximum(a: Value, b: Any) -> Value:
    a, b = broadcast_pair(a, b)
    return where(a > b, a, b)


def minimum(a: Value, b: Any) -> Value:
    a, b = broadcast_pair(a, b)
    return where(a < b, a, b)


def reduce_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Reduces a vector to a scalar."""
    while half := x.lanes // 2:
        x = combine(shuffle(x, x, range(half)), shuffle(x, x, range(half, 2 * half)))
    return emit(x.kind, 0, f"extractelement {x}, i32 0")


class Variable:
    """A value that changes inside loops or branches."""

    def __init__(self, first: Any) -> None:
        function, self._first = writing.get(), constant(first)
        self._address = f"%{next(function.names)}"
        function.entry.append(f"{self._address} = alloca {self._first.type}")
        self.value = self._first

    @property
    def value(self) -> Value:
        return emit(self._first.kind, self._first.lanes, f"load {self._first.type}, ptr {self._address}")

    @value.setter
    def value(self, new: Value) -> None:
        statement(f"store {new}, ptr {self._address}")


@contextmanager
def when(condition: Value, then_go_to: str | None = None) -> Iterator[None]:
    inside, after = itertools.islice(writing.get().names, 2)
    statement(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
    yield
    statement(f"br label %{then_go_to or after}\n{after}:")


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    head = next(writing.get().names)
    statement(f"br label %{head}\n{head}:")
    with when(condition(), then_go_to=head):
        yield


def loop(first: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    index = Variable(first)
    with repeat(lambda: index.value < stop):
        yield index.value
        index.value += step
