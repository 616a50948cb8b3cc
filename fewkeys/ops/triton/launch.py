"""Tile sizes, and how work is split to fill the device and to bound scratch memory."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..types import Span
from .support import MIN_SHARED_MEMORY

INTERPRETED = bool(triton.knobs.runtime.interpret)
SCRATCH_BYTES = 2**30
_MAX_TOKEN_STRIDE = 2**23  # offsets within a tile have 32 bits


class Device(NamedTuple):
    processors: int
    shared_memory: int

    @property
    def is_hopper(self) -> bool:
        """Or a later data-centre card: much shared memory, and the Tensor Memory Accelerator (TMA)."""
        return self.shared_memory > 200 * 1024


class Tile(NamedTuple):
    rows: int  # queries times the heads of a group
    keys: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        return {"ROWS": self.rows, "KEYS": self.keys, "num_warps": self.warps, "num_stages": self.stages}


# Tuned on an H100, for 16-bit heads of size 128.
_HOPPER = {
    "band": Tile(64, 64, 4, 3),
    "masked band": Tile(64, 64, 4, 2),
    "narrow band": Tile(64, 32, 4, 3),
    "statistics": Tile(128, 128, 8, 2),
    "band dq": Tile(128, 64, 8, 3),
    "band dkv": Tile(32, 64, 4, 3),
    "by block": Tile(64, 64, 4, 1),
    "by block backward": Tile(32, 64, 4, 3),
    "by query": Tile(16, 16, 1, 3),
    "by query backward": Tile(16, 32, 4, 2),
    "step": Tile(16, 64, 4, 3),
    "scores": Tile(128, 64, 4, 2),
    "threshold": Tile(128, 128, 8, 2),
    "logits": Tile(64, 64, 4, 3),
    "layer scores": Tile(64, 128, 4, 2),
    # Not tuned yet.
    "probe statistics": Tile(128, 128, 8, 2),
    "probe squares": Tile(64, 128, 4, 3),
    "sampled": Tile(128, 64, 8, 3),
}


@functools.cache
def device_of(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(processors=4, shared_memory=MIN_SHARED_MEMORY)
    properties: Any = torch.cuda.get_device_properties(device)
    return Device(properties.multi_processor_count, properties.shared_memory_per_block_optin)


@triton.jit
def _empty(UNUSED: tl.constexpr) -> None:
    pass


def compile_empty_kernel(device: torch.device) -> None:
    """Raises unless Triton's tool chain works for `device`. Launches nothing."""
    with torch.cuda.device(device):
        _empty.warmup(0, grid=(1,))


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def padded(size: int) -> int:
    """The smallest side of a matrix product that holds `size`."""
    return max(16, power_of_two(size))


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def tile_for(kernel: str, q: Tensor) -> Tile:
    """The H100's tile, shrunk for wider heads and for cards with less shared memory."""
    tile, vector_bytes = _HOPPER[kernel], padded(q.shape[3]) * q.element_size()
    if q.element_size() == 4:  # no tensor cores, so small tiles do as well and compile much faster
        return Tile(min(tile.rows, 32 if vector_bytes <= 512 else 16), 32 if vector_bytes <= 256 else 16, 4, 1)
    if device_of(q.device).is_hopper and vector_bytes <= 256:
        return tile
    side = 64 if vector_bytes <= 256 else 32
    return Tile(min(tile.rows, side), min(tile.keys, side), min(tile.warps, 4), min(tile.stages, 2))


def splits_for(programs: int, steps: int, device: torch.device, waves: int = 2, most: int = 64) -> int:
    """Into how many parts to split each program's loop of `steps`, so that few programs still fill the device."""
    return max(1, min(waves * device_of(device).processors // programs, steps // 4, most))


def query_chunks(batch: int, length: int, bytes_per_query: int) -> Iterator[tuple[slice, slice]]:
    """Slices of rows and queries whose scratch memory fits: several whole rows, or part of one."""
    queries = max(SCRATCH_BYTES // bytes_per_query, 1)
    queries -= queries % 128 if queries > 128 else 0
    rows, queries = max(queries // length, 1), min(queries, length)
    for row, first in itertools.product(range(0, batch, rows), range(0, length, queries)):
        yield slice(row, min(row + rows, batch)), slice(first, min(first + queries, length))


def strided(*tensors: Tensor) -> list[Any]:
    """Each (B, heads, n, D) tensor followed by its first three strides."""
    arguments: list[Any] = []
    for x in tensors:
        x = x if x.stride(3) == 1 and x.stride(2) < _MAX_TOKEN_STRIDE else x.contiguous()
        (rows, heads, length, _), steps = x.shape, x.stride()
        # The stride of a dimension of one is arbitrary, and would only cause compilations.
        arguments += x, (steps[0] * (rows > 1), steps[1] * (heads > 1), steps[2] * (length > 1))
    return arguments


def tile_sources(length: int, *tensors: Tensor) -> list[Any]:
    """Like `strided`, for tensors loaded in tiles of `length` vectors: as TMA descriptors where the GPU takes them."""

    def describable(x: Tensor) -> bool:
        aligned = all(stride > 0 and stride % 8 == 0 for stride in x.stride()[:3]) and x.data_ptr() % 16 == 0
        return aligned and x.stride(3) == 1 and x.element_size() == 2

    if not device_of(tensors[0].device).is_hopper or not all(map(describable, tensors)):
        return strided(*tensors)
    block = [1, 1, length, padded(tensors[0].shape[3])]
    return [part for x in tensors for part in (TensorDescriptor.from_tensor(x, block), None)]


def group_part(group: int, most: int) -> int:
    """How many of a group's heads one program takes."""
    return next(part for part in range(min(group, most), 0, -1) if group % part == 0)


def key_gradients(k: Tensor) -> tuple[Tensor, ...]:
    """Zeros for the gradients of keys and values. Several programs add to each, so they are float32."""
    return k.new_zeros(2, *k.shape, dtype=torch.float32).unbind()


def bounds(span: Span) -> tuple[Tensor, Tensor, int]:
    """A span's bounds, and the step from one row of them to the next."""
    return span.lo, span.hi, span.lo.shape[1] * (len(span.lo) > 1)


def token_major(x: Tensor) -> Tensor:
    """(B, H, T, ...) as contiguous (B, T, H, ...): how the kernels store all that has one entry per query head."""
    return x.transpose(1, 2).contiguous()


def head_sizes(q: Tensor) -> dict[str, int]:
    return {"D": q.shape[3], "PADDED_D": padded(q.shape[3])}
