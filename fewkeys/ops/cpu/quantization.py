"""The rounding of ops/quantization.py for the keys and values of a decode step, in one call."""

import functools
import operator

import torch
from torch import Tensor

from ..quantization import SCALE_BYTES
from .language import call, loop, maximum, reduce_lanes
from .launch import LANES, dense, launch, tasks
from .memory import BFLOAT, Array


def _quantize(keys: Array, values: Array, k: Array, v: Array, size: int) -> None:
    for batch in tasks(k.shape[0]):
        for head in loop(0, k.shape[1]):
            for source, target in (k, keys), (v, values):
                _quantize_vector(source.at(batch, head, 0), target.at(batch, head, 0), size)


def _quantize_vector(x: Array, target: Array, size: int) -> None:
    parts = {column: x.read(column, LANES, size - column) for column in range(0, size, LANES)}
    largest = reduce_lanes(maximum, functools.reduce(maximum, (maximum(y, y * -1) for y in parts.values())))
    zero_or_nan = reduce_lanes(operator.add, functools.reduce(operator.add, (y * 0 for y in parts.values())))
    scale = Array(target.at(size).pointer, BFLOAT, [1], [1])
    scale[0] = maximum(largest / 127, 1e-30) + zero_or_nan
    for column, y in parts.items():
        rounded = call("float", LANES, f"llvm.rint.v{LANES}f32", maximum(y / scale[0], -127))
        target.write(column, rounded.cast("fptosi", "i32").cast("trunc", "i8"), size - column)


def quantize_step_llvm(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Both are (B, Hkv, 1, D)."""
    batch, heads, _, size = k.shape
    keys = k.new_empty(batch, heads, 1, size + SCALE_BYTES, dtype=torch.int8)
    launch(_quantize, keys, values := torch.empty_like(keys), dense(k), dense(v), size=size)
    return keys, values
