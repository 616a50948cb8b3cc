"""BitNet b1.58 linear layers (Ma et al., arXiv 2402.17764).

transformers' own compile themselves on first use, work in float32 only, and quantise the weights at every call.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.types import wide

_FLOOR = 1e-5


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    return rounded + (x - x.detach()) if torch.is_grad_enabled() and x.requires_grad else rounded


def _ternary(weight: Tensor) -> Tensor:
    exact = weight.detach().to(wide(weight.dtype))
    scale = exact.abs().mean().clamp(min=_FLOOR)
    return ((exact / scale).round().clamp(-1, 1) * scale).to(weight.dtype)


def _eight_bit(x: Tensor) -> Tensor:
    exact = x.detach().to(wide(x.dtype))
    scale = 127 / exact.abs().amax(-1, keepdim=True).clamp(min=_FLOOR)
    return (exact * scale).round_().div_(scale).to(x.dtype)


class TernaryLinear(nn.Linear):
    """Ternary weights and 8-bit activations, with straight-through gradients."""

    _rounded: Tensor | None = None  # kept between inference steps
    _rounded_from: tuple[int, int] | None = None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(_straight_through(x, _eight_bit(x)), self._weight(), self.bias)

    def forget(self) -> None:
        """Rounds again at the next call. Edits through `.data` show in no version counter, so each prompt does this."""
        self._rounded_from = None

    def _weight(self) -> Tensor:
        weight = self.weight
        if self.training or torch.is_grad_enabled():
            self._rounded = self._rounded_from = None
            return _straight_through(weight, _ternary(weight))
        if torch.compiler.is_compiling():
            return _ternary(weight) if self._rounded is None or self._rounded_from is None else self._rounded
        source = weight.data_ptr(), 0 if weight.is_inference() else weight._version
        if self._rounded is None or self._rounded_from != source:
            self._rounded, self._rounded_from = _ternary(weight), source
            torch._dynamo.mark_static_address(self._rounded)
        return self._rounded
