"""Gradient descent with one step size for every layer and model, and the matrices that it tunes."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..ops.types import accumulation_dtype
from .stream import ResidualStream, recorded

_N_STRONG = 64  # directions of an input that are damped


class Whitening:
    """Brings inputs to about unit size, and damps their few strong directions, which would limit the step size."""

    def __init__(self, inputs: Tensor) -> None:
        x = inputs.flatten(0, -2).to(accumulation_dtype(inputs.dtype))
        floor = x.square().mean() + 1e-12
        # It draws random numbers, and only the CPU's generator is ours to use.
        _, strengths, self.directions = (part.to(x) for part in torch.svd_lowrank(x.cpu(), min(_N_STRONG, *x.shape)))
        self.scale = floor.rsqrt()
        self.change = (strengths.square() / len(x) + floor).rsqrt() - self.scale

    def __call__(self, matrix: Tensor) -> Tensor:
        """(..., inputs)."""
        return (matrix @ self.directions * self.change @ self.directions.T).addcmul_(matrix, self.scale)


class TunedMatrix(NamedTuple):
    weight: nn.Parameter  # (outputs, inputs), or for routed heads (L, inputs, outputs)
    whitening: Whitening
    step: float  # how far one step moves the outputs, about

    def whitened(self, matrix: Tensor) -> Tensor:
        return self.whitening(matrix.mT).mT if matrix.ndim == 3 else self.whitening(matrix)


def tuned_matrices(stream: ResidualStream, rates: dict[str, float]) -> list[TunedMatrix]:
    """Takes the stream through a layer, to size the steps of the named weights: each by its rate, of its outputs."""
    layer = stream.layer
    linears = {name: module for name, module in layer.named_modules() if isinstance(module, nn.Linear)}
    with ExitStack() as stack:
        calls = {name: stack.enter_context(recorded(module)) for name, module in linears.items()}
        stream.advance()
    tuned = []
    for name, weight in layer.named_parameters():
        if not (rate := rates.get(name.removesuffix(".weight").rpartition(".")[2])):
            continue
        if "memory_gate" in name:
            tuned.append(TunedMatrix(weight, Whitening(weight.new_ones(1, 1)), rate))
            continue
        # A routed head is sized like the local ones. The first token's activations are huge, and so left out.
        like = calls[name.removesuffix(".weight").replace("ensemble", "local")]
        inputs, outputs = (torch.cat(side)[:, 1:] for side in zip(*like, strict=True))
        if name.endswith("ensemble.o_proj"):
            inputs = inputs.unflatten(2, (-1, weight.shape[1]))
        size = 1.0 if "router" in name else float(outputs.float().square().mean(-1).median().sqrt())
        tuned.append(TunedMatrix(weight, Whitening(inputs), rate * size))
    return tuned


class WhitenedAdam:
    """Adam on whitened inputs, with float32 master weights, a short warm-up and a linear decay."""

    def __init__(self, tuned: Sequence[TunedMatrix], n_steps: int) -> None:
        self.tuned, self.n_steps, self.n_taken = tuned, n_steps, 0
        self.weights = [one.weight.requires_grad_() for one in tuned]
        self.masters = [weight.detach().to(accumulation_dtype(weight.dtype), copy=True) for weight in self.weights]
        self.updates = [torch.zeros_like(master) for master in self.masters]  # Adam's, in whitened coordinates
        self.adam = torch.optim.Adam(self.updates, lr=1.0, betas=(0.8, 0.95), eps=1e-12, fused=True)

    def __enter__(self) -> WhitenedAdam:
        return self

    def __exit__(self, *_: object) -> None:
        for weight in self.weights:
            weight.requires_grad_(False)

    def step(self, output: Tensor, output_gradient: Tensor) -> None:
        """Given the gradient of the loss at some output of the weights."""
        gradients = torch.autograd.grad(output, self.weights, output_gradient, materialize_grads=True)
        for one, update, gradient in zip(self.tuned, self.updates, gradients, strict=True):
            update.zero_().grad = one.whitened(gradient.to(update.dtype)).contiguous()
        self.adam.step()
        self.adam.zero_grad()
        self.n_taken += 1
        share = min(self.n_taken / 3, (self.n_steps + 1 - self.n_taken) / self.n_steps)
        for one, update, master in zip(self.tuned, self.updates, self.masters, strict=True):
            n_inputs = len(one.whitening.directions)
            one.weight.copy_(master.add_(one.whitened(update), alpha=share * one.step / n_inputs**0.5))
