"""RMS normalisation of the few tokens of a decode step, in one call."""

import operator

import torch
from torch import Tensor

from .language import Value, Variable, call, constant, loop, reduce_lanes
from .launch import LANES, launcher, tasks
from .memory import KINDS, Array
from .tile_math import floats


def _rms_norm(dtype: torch.dtype, eps: float, *numbers: Value) -> None:
    """Takes addresses, as the linear kernel does. The width is a multiple of LANES."""
    *addresses, n_tokens, width = numbers
    outs, xs, weights = (
        Array(x.cast("inttoptr", "ptr"), KINDS[dtype], [n_tokens, width], [width, 1]) for x in addresses
    )
    for token in tasks(n_tokens):
        out, x, weight, squares = outs.at(token), xs.at(token), weights.at(0), Variable(floats(0))
        for column in loop(0, width, LANES):
            squares.value += x.read(column, LANES) * x.read(column, LANES)
        mean = reduce_lanes(operator.add, squares.value) / width.cast("sitofp", "float")
        factor = constant(1, "float") / call("float", 0, "llvm.sqrt.f32", mean + eps)
        for column in loop(0, width, LANES):
            out.write(column, x.read(column, LANES) * factor)  # Llama rounds here too
            out.write(column, out.read(column, LANES) * weight.read(column, LANES))


def rms_norm_llvm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x (..., d) and weight (d,) have one type."""
    x, weight, width = x.contiguous(), weight.contiguous(), x.shape[-1]
    out = torch.empty_like(x)
    addresses = out.data_ptr(), x.data_ptr(), weight.data_ptr()
    launcher(_rms_norm, 5, x.dtype, eps)(*addresses, x.numel() // width, width)
    return out
