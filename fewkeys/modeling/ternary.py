"""BitNet b1.58 linear layers (Ma et al., arXiv 2402.17764).

transformers' own compile themselves on first use, work in float32 only, and quantise the weights at every call.
"""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.modes import is_transformed
from ..ops.types import accumulation_dtype
from .layers import in_pieces

_FLOOR = 1e-5
_SPLITTING_INITS = ("pissa", "olora", "loftq", "corda", "astra", "lora_ga")  # these take the adapter out of the weight


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    differentiated = (torch.is_grad_enabled() and x.requires_grad) or is_transformed(x)
    return rounded + (x - x.detach()) if differentiated else rounded


def _ternary(weight: Tensor) -> Tensor:
    exact = weight.detach().to(accumulation_dtype(weight.dtype))
    scale = exact.abs().mean().clamp(min=_FLOOR)
    return ((exact / scale).round().clamp(-1, 1) * scale).to(weight.dtype)


def _eight_bit(x: Tensor) -> Tensor:
    exact = x.detach().to(accumulation_dtype(x.dtype))
    scale = 127 / exact.abs().amax(-1, keepdim=True).clamp(min=_FLOOR)
    return (exact * scale).round_().div_(scale).to(x.dtype)


class TernaryLinear(nn.Linear):
    """Ternary weights and 8-bit activations, with straight-through gradients.

    Between inference steps the rounded weight is an attribute of the weight itself, and so goes when that is offloaded
    or replaced.
    """

    weight_is_adapted = False  # then PEFT may merge or unmerge between any two steps, through `.data`
    _rounded_from: tuple[int, int] | None = None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(_straight_through(x, in_pieces(_eight_bit, x)), self._weight(), self.bias)

    def forget(self) -> None:
        """Rounds again at the next call. Edits through `.data` show in no version counter, so each prompt does this."""
        self._rounded_from = None

    def train(self, mode: bool = True) -> "TernaryLinear":
        if mode:
            self._release()
        return super().train(mode)

    def _apply(self, *args: Any, **kwargs: Any) -> "TernaryLinear":
        self._release()  # `to` would leave it on the old device
        return super()._apply(*args, **kwargs)

    def _release(self) -> None:
        for parameter in self.parameters():
            vars(parameter).pop("rounded", None)

    def _weight(self) -> Tensor:
        weight: Any = self.weight
        # FSDP frees a gathered weight but keeps its object, so a rounded copy would undo the sharding.
        sharded = getattr(self, "_is_fsdp_managed_module", False)
        if self.training or torch.is_grad_enabled() or sharded or self.weight_is_adapted or is_transformed(weight):
            self.forget()
            return _straight_through(weight, _ternary(weight))
        kept = self._rounded_from is not None and hasattr(weight, "rounded")
        if torch.compiler.is_compiling():
            return weight.rounded if kept else _ternary(weight)
        source = weight.data_ptr(), 0 if weight.is_inference() else weight._version
        if not kept or self._rounded_from != source:
            weight.rounded, self._rounded_from = _ternary(weight), source
            torch._dynamo.mark_static_address(weight.rounded)
        return weight.rounded


class TernaryParent(nn.Module):
    """A module or model over ternary layers. It sees PEFT wrap them, which takes them for plain linear layers."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config":  # PEFT hands the model its settings only after it has wrapped the layers
            _check_inits(self, value)
        layer = getattr(value, "base_layer", value)
        if isinstance(layer, TernaryLinear):
            layer.forget()
            layer.weight_is_adapted = hasattr(value, "parameter_name")  # such an update is rounded, merged or not
            if value is not layer and not layer.weight_is_adapted:
                value.merge = _refuse_merge
        super().__setattr__(name, value)


def _check_inits(model: nn.Module, configs: dict[str, Any]) -> None:
    for module in model.modules():
        layer = getattr(module, "base_layer", None)
        if isinstance(layer, TernaryLinear) and not layer.weight_is_adapted:
            for adapter in getattr(module, "lora_A", ()):
                init = configs[adapter].init_lora_weights
                if str(init).lower().startswith(_SPLITTING_INITS):
                    raise ValueError(
                        f"init_lora_weights={init!r} has moved part of the ternary weights into an adapter that is "
                        "not rounded with them, which changes the logits. Load the model again, and use the default "
                        "init_lora_weights or fewkeys.lora_config(model)."
                    )


def _refuse_merge(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "This adapter adds to the output of ternary projections, so merging it into their weights would change the "
        "logits. Use it unmerged, or train one with fewkeys.lora_config(model), which merges exactly."
    )
