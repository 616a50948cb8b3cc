"""Hooks into Triton's interpreter, which by itself notices none of the faults that only a GPU would punish."""

from types import SimpleNamespace

import numpy as np
import torch
from triton.language import standard
from triton.runtime import interpreter
from triton.runtime.interpreter import (
    GridExecutor,
    InterpretedFunction,
    InterpreterOptions,
    TensorHandle,
    interpreter_builder,
)

from fewkeys.ops.triton import launch

HOPPER, CONSUMER = launch.Device(132, 227 * 1024), launch.Device(132, 99 * 1024)
_APART = 2**48  # bytes between made-up addresses
_ACCESSES = "masked_load", "masked_store", "atomic_rmw"


class Launches:
    """Runs each launch's `programs`. Its tensors get addresses far apart, so that a pointer names its argument."""

    def __init__(self, monkeypatch, device, check_overflow=False):
        self.launched, self.patch, self._run = set(), monkeypatch.setattr, InterpretedFunction.run
        self.patch(launch, "device_of", lambda _: device)
        self.patch(InterpretedFunction, "run", lambda *args, **options: self._launch(*args, **options))
        self.patch(GridExecutor, "_init_args_hst", lambda _, args, options: (args, options))
        self.patch(GridExecutor, "_restore_args_dev", lambda *_: None)
        # The interpreter would patch the language anew for each call in a kernel, which is most of its time.
        self.patch(InterpretedFunction, "__call__", lambda self, *args, **options: self.rewrite()(*args, **options))
        self.patch(interpreter_builder, "options", InterpreterOptions(debug=True, sanitize_overflow=check_overflow))
        self.patch(interpreter_builder, "set_grid_idx", lambda n, *_: self.start(self._programs[n]))

    def programs(self, count):
        return range(count)

    def start(self, program):
        interpreter_builder.grid_idx = program, 0, 0

    def locate(self, pointers):
        """The name and tensor of the argument that `pointers` came from, and their offsets in elements."""
        addresses = pointers.data.astype(np.int64)
        number = round(addresses.flat[0] / _APART)
        name, tensor = self._tensors[number]
        return name, tensor, (addresses - number * _APART) // tensor.element_size()

    def _launch(self, kernel, *args, grid, warmup, **options):
        (count,) = grid  # CUDA's other axes end at 65,535
        assert count < 2**31
        self.launched.add(kernel.__name__)
        self.arguments = dict(zip(kernel.arg_names, args, strict=False)) | options
        self._tensors, self._programs = [], self.programs(count)
        placed = {name: self._place(name, x) for name, x in self.arguments.items()}
        language = interpreter._patch_lang(standard.cdiv.fn)
        try:
            self._run(kernel, grid=(len(self._programs),), warmup=warmup, **placed)
        finally:
            language.restore()

    def _place(self, name, x):
        if isinstance(x, tuple):
            return tuple(self._place(f"{name}[{n}]", part) for n, part in enumerate(x))
        if isinstance(x, launch.TensorDescriptor):
            return launch.TensorDescriptor(self._place(name, x.base), x.shape, x.strides, x.block_shape)
        if not isinstance(x, torch.Tensor):
            return x
        address = len(self._tensors) * _APART
        self._tensors.append((name, x))
        return SimpleNamespace(dtype=x.dtype, data_ptr=lambda: address)


class OverflowCheck(Launches):
    """For tensors on the meta device: fails where an integer wraps or is cut short.

    Only the first, middle and last program run, and the first and last turn of each loop. Nothing is stored, and a
    load gives the largest index that it could, or else zero.
    """

    def __init__(self, monkeypatch, device, n_keys):
        super().__init__(monkeypatch, device, check_overflow=True)
        self.n_keys, self._monkeypatch = n_keys, monkeypatch
        self.patch(interpreter_builder, "create_masked_load", self._load)
        self.patch(interpreter_builder, "create_masked_store", lambda *_: None)
        self.patch(interpreter_builder, "create_atomic_rmw", lambda _, pointers, values, *rest: values)
        self.patch(interpreter_builder, "create_int_cast", self._cast)

    def programs(self, count):
        return sorted({0, count // 2, count - 1})

    def _launch(self, kernel, *args, **options):
        def ends(*bounds):  # as tensors, for Python's integers would not wrap
            turns = range(*bounds)
            return map(interpreter.interpreter_semantic.to_tensor, sorted({*turns[:1], *turns[-1:]}))

        with self._monkeypatch.context() as during:
            during.setitem(kernel.fn.__globals__, "range", ends)
            super()._launch(kernel, *args, **options)

    def _cast(self, values, dtype, _):
        result = interpreter_builder.cast_impl(values, dtype)
        assert (result.data == values.data).all(), f"overflow in a cast to {dtype}"
        return result

    def _load(self, pointers, *_, **__):
        (name, _, offsets), size = self.locate(pointers), lambda name: self.arguments.get(name, 1)
        values = {
            "hi_at": self.n_keys // size("POOL"),
            "seen_hi_at": self.n_keys,
            "ids_at": self.n_keys // (size("SIZE") * size("BIT_KEYS") * size("BITS")) - 1,
            "labels_at": size("unused") - 1,
            "entries_at": size("n_entries") - 1,
            "query_ranges": offsets % 4 * size("length") // 3,
            "ends_at": size("n_tiles") * size("S"),
            "order_at": size("n_tiles") * size("S") - 1,
            "queries_at": size("P") - 1,
            "drawn_at": self.n_keys - 1,
            "counts_at": self.n_keys,
            "bits_at": offsets % 64 == 0,
        }.get(name, 0)
        dtype = pointers.get_element_ty()
        return TensorHandle(np.full(offsets.shape, values, interpreter._get_np_dtype(dtype)), dtype)


class MemoryCheck(Launches):
    """Fails where a kernel leaves a tensor's bounds, or where its result could depend on the order of threads.

    Any thread may hold any element of a tile, so accesses are ordered only within a program and across a barrier.
    """

    def __init__(self, monkeypatch, device):
        super().__init__(monkeypatch, device)
        self.epoch = 0  # counts programs and barriers
        load, store, update = (getattr(interpreter_builder, f"create_{name}") for name in _ACCESSES)
        checked = (
            lambda at, mask, *rest, **options: load(self._access("load", at, mask), mask, *rest, **options),
            lambda at, values, mask, *rest: store(self._access("store", at, mask), values, mask, *rest),
            lambda how, at, values, mask, *rest: update(how, self._access("atomic", at, mask), values, mask, *rest),
        )
        for name, access in zip(_ACCESSES, checked, strict=True):
            self.patch(interpreter_builder, f"create_{name}", access)
        self.patch(interpreter_builder, "create_barrier", self._barrier)

    def programs(self, count):
        self._epochs = {}  # for each argument and kind of access, when each element last had one
        return range(count)

    def start(self, program):
        super().start(program)
        self.epoch = self.first_epoch = self.epoch + 1

    def _barrier(self):
        self.epoch += 1

    def _access(self, kind, pointers, mask):
        """Checks an access, and returns its true pointers."""
        name, tensor, offsets = self.locate(pointers)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        used, epochs = offsets[np.asarray(mask.data, bool)], self._epochs.setdefault(name, {})
        assert ((used >= 0) & (used < extent)).all(), f"{kind} outside {name}"
        if name == "overflowed_at":  # a flag, to which every program stores the same value
            epochs.clear()
        for other in epochs.keys() - ({kind} - {"store"}):
            then = epochs[other][used]
            assert ((then == 0) | (then >= self.first_epoch) & (then < self.epoch)).all(), (
                f"{other} races {kind} in {name}"
            )
        if kind not in epochs:
            epochs[kind] = np.zeros(max(extent, 0), np.int32)
        earlier = epochs[kind][used]
        epochs[kind][used] = np.where((earlier > 0) & (earlier < self.first_epoch), earlier, self.epoch)
        return TensorHandle((tensor.data_ptr() + offsets * tensor.element_size()).astype(np.uint64), pointers.dtype)
