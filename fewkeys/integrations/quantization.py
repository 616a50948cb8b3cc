"""Keeps quantisers away from the linear layers that they would break: ternary ones, gates, routers and small maps."""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel

_QUANTIZERS = re.compile("quant|bitsandbytes|hqq|awq|gptq|eetq|torchao", re.IGNORECASE)


def _is_quantized(value: object) -> bool:
    """By the name of the package that defines it: the tools share no base class."""
    package = type(value).__module__
    return bool(_QUANTIZERS.search(package)) and not isinstance(value, UnquantizedLinear) and "peft" not in package


class UnquantizedLinear(nn.Linear):
    """A linear layer that stays as it is when the model around it is quantised."""

    was_skipped = False

    def __setattr__(self, name: str, value: Any) -> None:
        # torchao swaps the weight, and quanto empties a layer that it believes it has replaced.
        if name not in ("weight", "bias") or not (_is_quantized(value) or (value is None and self.was_skipped)):
            super().__setattr__(name, value)


class UnquantizedParent(nn.Module):
    """A module that declines to have an `UnquantizedLinear` replaced by a quantiser's layer."""

    def __setattr__(self, name: str, value: Any) -> None:
        layer = vars(self).get("_modules", {}).get(name)
        if not (isinstance(layer, UnquantizedLinear) and _is_quantized(value)):
            super().__setattr__(name, value)
        elif getattr(layer, "weight", None) is None:
            raise ValueError(
                f"{type(value).__name__} has taken the weights of {name}, which must not be quantised. Load the model "
                "again with from_pretrained(..., quantization_config=...), which leaves such layers alone."
            )
        else:
            layer.was_skipped = True


class QuantizableModel(PreTrainedModel):
    """Names its `UnquantizedLinear` layers to transformers' quantisers."""

    def post_init(self) -> None:
        super().post_init()
        # The one list that quantisers add to the user's own.
        self._keep_in_fp32_modules = {name for name, x in self.named_modules() if isinstance(x, UnquantizedLinear)}

    def _get_dtype_plan(self, dtype: Any) -> dict[str, Any]:
        return {}  # or float16 models would load those layers in float32

    def check_unquantized(self, unexpected_keys: set[str]) -> None:
        """A quantised layer's integers would load as a plain layer's weights, without their scales."""
        layers = tuple(f"{name}." for name in self._keep_in_fp32_modules)
        if found := [key for key in unexpected_keys if key.startswith(layers)]:
            raise OSError(
                f"This checkpoint has quantised a layer that must stay as it is ({min(found)}). Load the unquantised "
                "model with quantization_config=... instead."
            )
