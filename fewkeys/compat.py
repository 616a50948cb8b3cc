"""What differs between the transformers releases that we support."""

from dataclasses import fields

from transformers.modeling_outputs import CausalLMOutputWithPast

# The cache's name in forward, generate and the outputs: `past_key_values` in 5.17, `cache` by 5.27.
CACHE_NAME = "cache" if any(field.name == "cache" for field in fields(CausalLMOutputWithPast)) else "past_key_values"
