"""LoRA settings that reach everything a mechanism learns."""

import re
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D
lazy from peft import LoraConfig

_GATES = ("branch_gate", "router")  # so few outputs that a low rank would save nothing


def lora_config(model: nn.Module, **options: Any) -> LoraConfig:
    """A PEFT config that adapts every projection in the layers, and trains gates and memory tokens in full.

    Keywords are `LoraConfig`'s. Lists of targets, such as `modules_to_save=["lm_head"]`, are added to ours.
    """
    modules, parameters, in_full = set(), set(), set()
    named = dict(model.named_modules())
    stack = "layers" if any(re.search(r"\blayers\.0$", path) for path in named) else r"\w+"  # GPT-2's is `h`
    for path, module in named.items():
        if hasattr(module, "base_layer"):
            raise ValueError(
                "This model already has an adapter. Call lora_config on the base model, before adding one."
            )
        if not (in_layer := re.search(rf"\b{stack}\.\d+\.(.+)", path)):
            continue
        # By name: a checkpoint's copy of this code and the installed package may meet in one process.
        name, kind = in_layer[1], type(module).__name__
        if kind == "Learned" or name.endswith(_GATES):
            in_full.add(name)
        elif kind in ("TernaryLinear", "BottleneckedEnsembleAttention"):
            # Adapting a ternary layer's weight, not its output, puts the update before the rounding, so it merges.
            parameters |= {f"{name}.{own}" for own, weight in module.named_parameters() if weight.ndim > 1}
        elif name.endswith(".out_proj") and hasattr(named[path.rpartition(".")[0]], "A_log"):
            continue  # Mamba's fused kernel reads this weight itself, and would pass over an adapter
        elif isinstance(module, nn.Linear | Conv1D):
            modules.add(name)
            if isinstance(module, Conv1D):
                options.setdefault("fan_in_fan_out", True)
    modules -= {name.removesuffix(".weight") for name in parameters}  # a name may be ternary in only some layers
    targets = {"target_modules": modules, "target_parameters": parameters, "modules_to_save": in_full}
    for field, names in targets.items():
        more = options.get(field) or ()
        if isinstance(more, str):
            raise ValueError(f"{field} must be a list of names to add, but is {more!r}.")
        options[field] = sorted(names.union(more)) or None
    return LoraConfig(**{"task_type": "CAUSAL_LM", **options})
