"""What `generate` needs to use our caches. Every check runs once, before the first token is written."""

import functools
from typing import Any, NoReturn

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..cache.base import FewKeysCache
from ..compat import CACHE_NAME, CACHE_NAMES, prompt_length

_PER_TOKEN = ("attention_mask", "position_ids", "inputs_embeds")


def _given_cache(model_kwargs: dict[str, Any]) -> Any:
    """Moves a user's cache to the one name that generate reads. Under the other it would go unnoticed."""
    given = [cache for name in CACHE_NAMES if (cache := model_kwargs.pop(name, None)) is not None]
    if len(given) > 1:
        raise ValueError("Pass the cache once, as either cache or past_key_values.")
    if given:
        model_kwargs[CACHE_NAME] = given[0]
    return model_kwargs.get(CACHE_NAME)


def _rounded_capacity(needed: int) -> int:
    """One of eight sizes per doubling, so that prompts of similar length share a compiled step."""
    step = max(256, 1 << needed.bit_length() >> 4)
    return -(-needed // step) * step


class FewKeysGenerationMixin(GenerationMixin):
    def _prepare_attention_mask_for_generation(
        self, inputs_tensor: Tensor, generation_config: GenerationConfig, model_kwargs: dict[str, Any]
    ) -> Tensor:
        """Without a mask, generate hides every pad id. For cached tokens, the cache knows which were padding."""
        mask = super()._prepare_attention_mask_for_generation(inputs_tensor, generation_config, model_kwargs)
        cache = _given_cache(model_kwargs)
        if hasattr(cache, "record") and cache.batch_size == len(mask) and cache.get_seq_length() <= mask.shape[1]:
            mask[:, : cache.get_seq_length()] = cache.record.live
        return mask

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        kind, given = generation_config.cache_implementation, _given_cache(model_kwargs)
        if kind not in (None, "dynamic", "static"):
            raise ValueError(f'cache_implementation="{kind}" is not supported. Leave it unset, or use "static".')
        if generation_config.assistant_early_exit is not None:
            raise ValueError("assistant_early_exit is not supported. Use assistant_model or prompt_lookup_num_tokens.")
        if getattr(generation_config, "dense_prompt", False):  # where a config has this, it takes the keyword too
            model_kwargs["dense_prompt"] = True
        if model_kwargs.get("dense_prompt") and generation_config.use_cache is False:
            raise ValueError("dense_prompt needs a cache, to keep the prompt as it was read. Pass use_cache=True.")
        if model_kwargs.get("dense_prompt") and generation_mode == GenerationMode.ASSISTED_GENERATION:
            raise ValueError(
                "Assisted decoding and prompt lookup read the prompt together with a draft, so they take no "
                "dense_prompt. First generate one token with it, then continue from those tokens and their cache."
            )
        if given is not None and generation_config.use_cache is False:
            raise ValueError("A cache was passed, but use_cache is False. Pass use_cache=True, or no cache.")
        if given is not None or generation_config.use_cache is False:
            super()._prepare_cache_for_generation(
                generation_config, model_kwargs, generation_mode, batch_size, max_cache_length
            )
            return
        if generation_mode == GenerationMode.ASSISTED_GENERATION:
            kind = generation_config.cache_implementation = None  # drafts vary in length, so no step is static
        capacity, chosen = None, generation_config.max_cache_len or 0
        if kind == "static":
            capacity = chosen if chosen >= max_cache_length else _rounded_capacity(max_cache_length)
        model_kwargs[CACHE_NAME] = cache = self.cache_class(self.config, capacity)
        if generation_config.is_assistant:
            cache.activate_past_recording()

    def _resume(self, input_ids: Tensor, generation_config: GenerationConfig, model_kwargs: dict[str, Any]) -> int:
        """Checks that the cache can serve the whole call, and returns how many of the prompt's tokens are unread."""
        cache: FewKeysCache = self.base_model.cache_for(model_kwargs[CACHE_NAME], use_cache=True)
        self.base_model.check_options(model_kwargs.get("output_attentions"), model_kwargs.get("dense_prompt"))
        cache.check_fits(self.base_model, len(input_ids))
        seen, length = cache.get_seq_length(), prompt_length(generation_config, model_kwargs)
        kept = min(seen, length - 1)  # the last token is read in any case, for its logits
        if seen > length and not generation_config.is_assistant:
            raise ValueError(
                f"The cache has seen {seen} tokens, but the prompt has only {length}. Pass the cached tokens followed "
                "by the new ones. To use a prompt's cache several times, pass copy.deepcopy(cache)."
            )
        if 0 < seen <= length:
            mask = model_kwargs.get("attention_mask")
            cache.record.check_history(input_ids.new_ones(len(input_ids), seen) if mask is None else mask[:, :seen])
        # The last token is never fed back, and a looked-up draft may run past it.
        to_feed = generation_config.max_length - input_ids.shape[1] - 1
        cache.record.check_room_for(length - seen + to_feed + (generation_config.prompt_lookup_num_tokens or 0))
        cache.crop(kept - seen)
        return length - kept

    def _prefill(
        self,
        input_ids: Tensor,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        is_first_iteration: bool = True,
    ) -> CausalLMOutputWithPast:
        """transformers' own chunks miss inputs_embeds, go through the compiled step, and in 5.17 ignore the past."""
        if model_kwargs.get(CACHE_NAME) is None:
            return super()._prefill(input_ids, generation_config, model_kwargs, is_first_iteration)
        unread = self._resume(input_ids, generation_config, model_kwargs)
        while unread:
            count = min(unread, generation_config.prefill_chunk_size or unread)
            unread -= count
            end = -unread or None
            so_far = {name: model_kwargs[name][:, :end] for name in _PER_TOKEN if model_kwargs.get(name) is not None}
            inputs = self.prepare_inputs_for_generation(
                input_ids[:, :end],
                next_sequence_length=count,
                is_first_iteration=is_first_iteration,
                **model_kwargs | so_far,
            )
            outputs = self(**inputs, return_dict=True)
        model_kwargs.pop("dense_prompt", None)  # the new tokens keep the budget
        return outputs

    @functools.wraps(GenerationMixin._assisted_decoding)  # generate reads the signature
    def _assisted_decoding(self, input_ids: Tensor, generation_config: GenerationConfig, **kwargs: Any) -> Any:
        if (cache := kwargs.get(CACHE_NAME)) is None:
            raise ValueError("Assisted decoding and prompt lookup need a cache. Pass use_cache=True.")
        self._resume(input_ids, generation_config, kwargs)
        generation_config.disable_compile = True  # only a step of one token can be compiled
        was_recording = cache.is_recording
        try:
            return super()._assisted_decoding(input_ids, generation_config=generation_config, **kwargs)
        finally:
            if not was_recording:
                cache.deactivate_past_recording()

    @functools.wraps(GenerationMixin.prepare_inputs_for_generation)
    def prepare_inputs_for_generation(
        self, input_ids: Tensor, next_sequence_length: int | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """Assisted decoding's first pass would feed the cached tokens again."""
        if next_sequence_length is None and kwargs.get("is_first_iteration"):
            cache, positions = kwargs.get(CACHE_NAME), kwargs.get("position_ids")
            if cache is not None and positions is not None:
                next_sequence_length = positions.shape[1] - cache.get_seq_length()
        return super().prepare_inputs_for_generation(input_ids, next_sequence_length=next_sequence_length, **kwargs)

    @staticmethod
    def create_masks_for_generate(inputs_embeds: Tensor, attention_mask: Tensor | None, **_: Any) -> Tensor | None:
        """Under a static cache, only the new tokens' mask: its shape then stays the same from step to step."""
        if attention_mask is None:
            return None
        new = attention_mask[:, -inputs_embeds.shape[1] :]
        return new.new_empty(new.shape).copy_(new)

    def init_continuous_batching(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            'Continuous batching and cache_implementation="paged" are not supported: a paged cache holds only plain '
            "keys and values. Call generate on a left-padded batch."
        )
