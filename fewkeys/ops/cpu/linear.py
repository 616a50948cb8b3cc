"""Linear layers for the few tokens of a decode step, whose time is that of reading the weights."""

import functools
import itertools
import operator

import torch
from torch import Tensor

from .language import Value, Variable, call, constant, loop, maximum, minimum, reduce_lanes
from .launch import AVX512, HAS_BFLOAT_DOT, LANES, dense, launch, launcher, tasks
from .memory import BFLOAT, KINDS, Array, scratch
from .tile_math import add_product, floats, multiply, round_up

_TOKENS = 8 if AVX512 else 4  # per pass over a few rows of the weights, which stay in the first-level cache
_TASK = 2**20  # weights; memory is fastest when each thread reads one long stretch of it


def _linear(dtype: torch.dtype, has_bias: bool, n_tokens: int, *numbers: Value) -> None:
    """out (M, N) = x (M, K) weight (N, K)^T + bias, `n_tokens` at a time. K is a multiple of 32.

    It takes the addresses of dense tensors, since a step calls it hundreds of times and describing them adds up.
    """
    *addresses, m, n_rows, width, per_task = numbers
    shapes = [m, n_rows], [m, width], [n_rows, width], [n_rows]
    out, x, weight, bias = (
        Array(address.cast("inttoptr", "ptr"), KINDS[dtype], shape, [*shape[1:], 1])
        for address, shape in zip(addresses, shapes, strict=True)
    )
    paired, height = HAS_BFLOAT_DOT and weight.kind == BFLOAT, min(n_tokens, 3)
    step = LANES * (1 + paired)

    def read(row: Array, column: Value) -> Value:
        return (row.read_bits if paired else row.read)(column, step)

    inputs = x if paired else scratch("float", x.shape[0], width)
    if not paired:
        for token in loop(0, x.shape[0]):
            for column in loop(0, width, step):
                inputs.at(token).write(column, read(x.at(token), column))
    n_chains = 4 if n_tokens == 1 and not AVX512 else 1  # a lone sum would wait for each addition
    for task in tasks(round_up(n_rows, per_task) // per_task):
        stop = minimum((task + 1) * per_task, n_rows)
        for first in loop(task * per_task, stop, height):
            rows = [minimum(first + n, stop - 1) for n in range(height)]
            for first_token in loop(0, x.shape[0], n_tokens):
                tokens = [minimum(first_token + n, x.shape[0] - 1) for n in range(n_tokens)]
                sums = [[[Variable(floats(0)) for _ in rows] for _ in tokens] for _ in range(n_chains)]
                for start in loop(0, width, step * n_chains):
                    if height > 1:  # the next rows, in the order in which they lie
                        weight.at(first + height, start * height).prefetch(step * height)
                    for chain, chain_sums in enumerate(sums):
                        weights = [read(weight.at(row), start + chain * step) for row in rows]
                        for token, token_sums in zip(tokens, chain_sums, strict=True):
                            vector = read(inputs.at(token), start + chain * step)
                            for total, row_weights in zip(token_sums, weights, strict=True):
                                total.value = add_product(total.value, row_weights, vector, paired)
                for (i, token), (j, row) in itertools.product(enumerate(tokens), enumerate(rows)):
                    lanes = functools.reduce(operator.add, (chain_sums[i][j].value for chain_sums in sums))
                    result = reduce_lanes(operator.add, lanes)
                    out.at(token)[row] = result + bias[row] if has_bias else result


def linear_llvm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """All three have one type, and the last two are contiguous."""
    x, (n_rows, width) = x.contiguous(), weight.shape
    out, m = x.new_empty(*x.shape[:-1], n_rows), x.numel() // width
    addresses = out.data_ptr(), x.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr()
    per_task = min(-(-n_rows // torch.get_num_threads()), _TASK // width + 1)
    n_tokens = min(1 << (m - 1).bit_length(), _TOKENS)
    launcher(_linear, 8, x.dtype, bias is not None, n_tokens)(*addresses, m, n_rows, width, per_task)
    return out


def _chosen_products(out: Array, x: Array, heads: Array, *weights: Array, size: int) -> None:
    for task in tasks(heads.shape[0] * heads.shape[1]):
        index = task // heads.shape[1], task % heads.shape[1]
        for n, weight in enumerate(weights):
            vector_product(out.at(*index), n * size, x.at(*index), weight.at(heads.at(index[0])[index[1]]), size)


def vector_product(out: Array, first: int, x: Array, matrix: Array, size: int) -> None:
    multiply(
        lambda row: [x[row]],
        lambda row, column: matrix.at(row).read(column, LANES, size - column),
        matrix.shape[0],
        size,
        1,
        lambda _, column, sums: out.write(first + column, sums, size - column),
        panel=8 * LANES,
    )


def chosen_products_llvm(x: Tensor, weights: list[Tensor], heads: Tensor) -> Tensor:
    """x (B, K, m) by the matrices of `heads` (B, K) in each of the weights (L, m, n), with the results side by side."""
    size = weights[0].shape[2]
    out = x.new_empty(*heads.shape, len(weights) * size)
    launch(_chosen_products, out, x, heads, *map(dense, weights), size=size)
    return out


def _eight_bit(dtype: torch.dtype, floor: float, *numbers: Value) -> None:
    *addresses, n_tokens, width = numbers
    outs, xs = (Array(x.cast("inttoptr", "ptr"), KINDS[dtype], [n_tokens, width], [width, 1]) for x in addresses)
    for token in tasks(n_tokens):
        x, largest = xs.at(token), Variable(floats(floor))
        for column in loop(0, width, LANES):
            largest.value = maximum(maximum(y := x.read(column, LANES), y * -1), largest.value)
        scale = constant(1, "float") / reduce_lanes(maximum, largest.value) * 127
        for column in loop(0, width, LANES):
            rounded = call("float", LANES, f"llvm.rint.v{LANES}f32", x.read(column, LANES) * scale)
            outs.at(token).write(column, rounded / scale)


def eight_bit_llvm(x: Tensor, floor: float) -> Tensor:
    """BitNet's rounding of activations (..., d), each to 127ths of its largest. d is a multiple of 16."""
    out, width = torch.empty_like(x := x.contiguous()), x.shape[-1]
    launcher(_eight_bit, 4, x.dtype, floor)(out.data_ptr(), x.data_ptr(), x.numel() // width, width)
    return out
