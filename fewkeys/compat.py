"""What differs between the transformers releases that we support."""

from dataclasses import fields
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

# The cache's name in forward, generate and the outputs: `past_key_values` in 5.17, `cache` by 5.27.
CACHE_NAME = "cache" if any(field.name == "cache" for field in fields(CausalLMOutputWithPast)) else "past_key_values"
CACHE_NAMES = ("cache", "past_key_values")
# In `TrainingArguments` and, after "is_", on a model. 5.27 warns at the older name.
CHECKPOINTING = "activation_checkpointing"
if not hasattr(PreTrainedModel, f"is_{CHECKPOINTING}"):
    CHECKPOINTING = "gradient_checkpointing"


def prompt_length(generation_config: GenerationConfig, model_kwargs: dict[str, Any], input_ids: Tensor) -> int:
    """The cached and new tokens of a call to generate. 5.27 drops a mask of all ones, and notes its length."""
    mask = model_kwargs.get("attention_mask")
    return getattr(generation_config, "_mask_length", input_ids.shape[1]) if mask is None else mask.shape[1]


def drafting_options(generation_config: GenerationConfig) -> dict[str, Any]:
    """For `activate_past_recording` on an assistant's cache. In 5.17 it takes none."""
    return {"recurrent_states_to_keep": generation_config.num_assistant_tokens} if CACHE_NAME == "cache" else {}


class WholeAdapters:
    """5.17's `load_adapter` only warns when it gives an adapter's `modules_to_save`, such as our gates, new values."""

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        report = super().load_adapter(*args, **kwargs)  # type: ignore[misc]
        if lost := [name for name in getattr(report, "missing_keys", ()) if ".modules_to_save." in name]:
            raise ValueError(
                f"The adapter's {min(lost)} was not loaded. transformers 5.17 skips the parts that were trained in "
                "full: upgrade it, or load the adapter with peft.AutoPeftModelForCausalLM or peft.PeftModel."
            )
        return report
