"""BitNet b1.58 linear layers (Ma et al., arXiv 2402.17764).

transformers' own compile themselves on first use, work in float32 only, and quantise the weights at every call.
"""

from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ..integrations.hub.naming import splits_weights
from ..integrations.quantization import UnquantizedLinear, UnquantizedParent
from ..integrations.trainer import callers
from ..ops.modes import is_transformed
from ..ops.types import accumulation_dtype
from .layers import in_chunks
from .linear import fast_linear, kernel_takes

_FLOOR = 1e-5


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    differentiated = (torch.is_grad_enabled() and x.requires_grad) or is_transformed(x)
    return rounded + (x - x.detach()) if differentiated else rounded


def _ternary(weight: Tensor) -> Tensor:
    exact = weight.detach().to(accumulation_dtype(weight.dtype))
    scale = exact.abs().mean().clamp(min=_FLOOR)
    return ((exact / scale).round().clamp(-1, 1) * scale).to(weight.dtype)


def _eight_bit(x: Tensor) -> Tensor:
    exact = x.detach().to(accumulation_dtype(x.dtype))
    scale = exact.abs().amax(-1, keepdim=True).clamp_(min=_FLOOR).reciprocal_().mul_(127)
    return (exact * scale).round_().div_(scale).to(x.dtype)


class TernaryLinear(UnquantizedLinear):
    """Ternary weights and 8-bit activations, with straight-through gradients.

    Between inference steps the rounded weight is an attribute of the weight itself, and so goes when that is offloaded
    or replaced.
    """

    weight_is_adapted = False  # then PEFT may merge or unmerge between any two steps, through `.data`
    in_generate = False  # on the CPU kernels; see modeling/linear.py
    _rounded_from: tuple[int, int] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.in_generate and kernel_takes(x, self.weight) and x.shape[-1] % 16 == 0:
            from ..ops.cpu.linear import eight_bit_llvm

            return fast_linear(eight_bit_llvm(x, _FLOOR), self._weight(), self.bias)
        linear = fast_linear if self.in_generate else F.linear
        return linear(_straight_through(x, in_chunks(_eight_bit, x)), self._weight(), self.bias)

    def forget(self) -> None:
        """Rounds again at the next call. Edits through `.data` show in no version counter, so each prompt does this."""
        self._rounded_from = None

    def train(self, mode: bool = True) -> TernaryLinear:
        if mode:
            self._release()
        return super().train(mode)

    def _apply(self, *args: Any, **kwargs: Any) -> TernaryLinear:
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


class TernaryParent(UnquantizedParent):
    """A module over ternary layers. It sees PEFT wrap them, which takes them for plain linear layers."""

    def __setattr__(self, name: str, value: Any) -> None:
        layer = getattr(value, "base_layer", value)
        if isinstance(layer, TernaryLinear):
            layer.forget()
            layer.weight_is_adapted = hasattr(value, "parameter_name")  # such an update is rounded, merged or not
            if value is not layer and not layer.weight_is_adapted:
                _guard_output_adapter(value)
        super().__setattr__(name, value)


def _guard_output_adapter(wrapper: Any) -> None:
    """An adapter beside a ternary layer is not rounded, so nothing may move between it and the weight."""
    wrapper.merge = _refuse_merge
    wrapper.update_layer = partial(_add_adapter, wrapper)
    for tuner in callers("inject_adapter"):
        tuner._check_merge_allowed = partial(_check_merge, tuner)  # which runs before any layer is merged
        for adapter in getattr(wrapper, "lora_A", ()):
            _check_init(tuner.peft_config[adapter], "Load the model again, and use")


def _add_adapter(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    _check_init(kwargs.get("config"), "Use")
    return type(wrapper).update_layer(wrapper, *args, **kwargs)


def _check_init(config: Any, advice: str) -> None:
    if splits_weights(config):
        init = config.init_lora_weights
        raise ValueError(
            f"init_lora_weights={init!r} moves part of the ternary weights into an adapter that is not rounded with "
            f"them, which changes the logits. {advice} the default init_lora_weights or fewkeys.lora_config(model)."
        )


def _check_merge(tuner: Any) -> None:
    if any(vars(module).get("merge") is _refuse_merge for module in tuner.model.modules()):
        _refuse_merge()
    type(tuner)._check_merge_allowed(tuner)


def _refuse_merge(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "This adapter adds to the output of ternary projections, so merging it into their weights would change the "
        "logits. Use it unmerged, or train one with fewkeys.lora_config(model), which merges exactly."
    )
