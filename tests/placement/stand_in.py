"""An accelerator named "standin", which computes on the CPU and is as strict about devices as CUDA.

Its tensors are ordinary ones whose storage is host memory under another device's name. `install` lasts for the process.
"""

import os
import weakref
from contextlib import nullcontext
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "standin"
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = partial(torch.ops.aten.set_.source_Storage_storage_offset.redispatch, _CPU_KERNEL)
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to")
_INDEXING = ("index", "index_put_", "_index_put_impl_")
# Of the operators that CUDA's autocast casts, these go to half precision or to their widest input, the rest to float32.
_NARROWED = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "mv", "einsum", "scaled_dot_product_attention")
_PROMOTED = ("addcdiv", "addcmul", "dot", "index_put", "scatter_add", "tensordot")
_LIBRARY, _FALLBACKS = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


class Memory:
    """The bytes that the device holds, and the most that it has held."""

    held = peak = 0

    @classmethod
    def add(cls, size):
        cls.held += size
        cls.peak = max(cls.peak, cls.held)


def _on_host(x):
    if x.is_cpu:
        return x
    storage = x.untyped_storage()
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(storage.host, x.storage_offset(), x.shape, x.stride())


def _on_device(host, device, tensor=None):
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.host = memory
    Memory.add(memory.nbytes())
    weakref.finalize(storage, Memory.add, -memory.nbytes())
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    return _SET(tensor, storage, host.storage_offset(), host.shape, host.stride())


def _check(op, args, kwargs):
    name = op._opname
    if name in _INDEXING and not args[0].is_cpu:
        args = args[0], [x for x in args[1] if x is not None and not x.is_cpu], args[2:]
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    written = args[0] if name.endswith("_") else None
    devices = {x.device for x in tensors if x.ndim or not x.is_cpu or x is written}
    if len(devices) > 1 and name != "copy_":
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {devices}")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a {NAME} generator, but {op} got a CPU one")


def _compute(op, *args, **kwargs):
    _check(op, args, kwargs)
    device, given = torch.device(NAME, 0), {}

    def lower(x):
        if isinstance(x, torch.Tensor):
            host = _on_host(x)
            given[id(host)] = x, host
            return host
        return torch.device("cpu") if isinstance(x, torch.device) else x

    args, kwargs = tree_map(lower, (args, kwargs))
    declared = zip(op._schema.arguments, args, strict=False)
    if any(str(slot.type) == "Tensor" and not torch.is_tensor(x) for slot, x in declared):
        op = op.overloadpacket  # a number that C++ had wrapped arrives bare
    with torch.autocast("cpu", enabled=False):
        result = op(*args, **kwargs)
    for x, host in given.values():
        if x.shape != host.shape:  # an `out=` was resized
            _on_device(host, x.device, x)
    return tree_map_only(torch.Tensor, lambda x: given[id(x)][0] if id(x) in given else _on_device(x, device), result)


def _autocast(op, *args, **kwargs):
    def is_cast(x):
        return isinstance(x, torch.Tensor) and not x.is_cpu and x.is_floating_point() and x.dtype != torch.float64

    half, has_single = torch.get_autocast_dtype(NAME), any(x.itemsize == 4 for x in filter(is_cast, tree_leaves(args)))
    dtype = half if op._opname in _NARROWED or (op._opname in _PROMOTED and not has_single) else torch.float32
    with torch.autocast(NAME, enabled=False):
        args, kwargs = tree_map_only(is_cast, lambda x: x.to(dtype), (args, kwargs))
        return op(*args, **kwargs)


def _new_storage(cls, *args, device=None):
    """`deepcopy` and `torch.load` ask for bare storage, which only a back end in C++ can allocate."""
    if device is not None and torch.device(device).type == NAME:
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *args, **({} if device is None else {"device": device}))


class _Module(_DummyBackendModule):
    device = nullcontext

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


def install():
    _setup_privateuseone_for_python_backend(NAME, _Module())
    torch.UntypedStorage.__new__ = _new_storage
    torch.accelerator.empty_cache, torch.Tensor.pin_memory = lambda: None, lambda x: x
    os.environ.update(ACCELERATE_TORCH_DEVICE=f"{NAME}:0", USE_HUB_KERNELS="NO")  # the Hub has none for it
    _FALLBACKS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
        if space != "aten":
            continue
        base, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, base), overload or "default")
        if base in _VIEWS:
            _LIBRARY.impl(op, partial(op.redispatch, _CPU_KERNEL), "PrivateUse1")
        elif has("CPU") or name == "copy_":
            _LIBRARY.impl(op, partial(_compute, op), "PrivateUse1")
        if has("AutocastCUDA"):
            _LIBRARY.impl(op, partial(_autocast, op), "AutocastPrivateUse1")
