"""What `generate` needs to use our caches. Every check runs once, before the first token is written."""

import functools
import inspect
from contextlib import nullcontext
from typing import Any, ClassVar, NoReturn

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode
from transformers.masking_utils import create_masks_for_generate
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..cache.base import FewKeysCache
from ..cache.tokens import UNKNOWN
from ..compat import CACHE_NAME, CACHE_NAMES, drafting_options, prompt_length
from ..configuration.base import STRICT_UP_TO
from ..configuration.stock import mechanism_config, rope_limit
from ..ops.tiles import TILE
from .chunking import QUESTION, between_tiles, chunk_size, keep_temporaries_mapped, snapshot_columns
from .linear import fast_linear_layers
from .prompt import Prompt, media_of

_PER_TOKEN = ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids")
_OUR_OPTIONS = ("dense_prompt", "strict_budget")


def is_our_cache(cache: object) -> bool:
    return hasattr(cache, "mechanism")  # by name: a checkpoint's copy of this code may have made it


def given_cache(kwargs: dict[str, Any]) -> Any:
    """Moves a user's cache to the one name that transformers reads. Under the other it would go unnoticed."""
    given = [cache for cache in [kwargs.pop(name, None) for name in CACHE_NAMES] if cache is not None]
    if len(given) > 1:
        raise ValueError("Pass the cache once, as either cache or past_key_values.")
    if given:
        kwargs[CACHE_NAME] = given[0]
    return kwargs.get(CACHE_NAME)


def _is_strict(cache: FewKeysCache, asked: bool | None) -> bool:
    return getattr(cache.config, "strict_budget", True) if asked is None else asked


def _rounded_capacity(needed: int) -> int:
    """One of eight sizes per doubling, so that prompts of similar length share a compiled step."""
    step = max(256, 1 << needed.bit_length() >> 4)
    return -(-needed // step) * step


class CachedGenerationMixin(GenerationMixin):
    """For our backbone and for stock models. With any other cache, each method is transformers' own."""

    cache_class: ClassVar[type[FewKeysCache]]

    def _makes_our_cache(self, generation_config: GenerationConfig) -> bool:
        raise NotImplementedError

    def _check_generation(self, cache: Any, model_kwargs: dict[str, Any]) -> None:
        """Raises for a cache or an option that the forward would refuse."""
        raise NotImplementedError

    def _continues_in_one_pass(self, cache: FewKeysCache) -> bool:
        """Whether a forward may add several tokens to a filled cache."""
        return True

    @functools.wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        output = None
        try:
            with fast_linear_layers(self) if self._uses_cpu_kernels() else nullcontext():
                return (output := super().generate(*args, **kwargs))
        finally:  # a later forward may start a new document
            caches: list[Any] = [getattr(output, CACHE_NAME, None), *map(kwargs.get, CACHE_NAMES)]
            for cache in filter(is_our_cache, caches):
                cache.prefill.forget_rows()

    def _uses_cpu_kernels(self) -> bool:
        return mechanism_config(self.cache_class.config_class, self.config).backend in ("auto", "llvm")

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        given_cache(model_kwargs)  # this is a copy
        super()._validate_model_kwargs({name: x for name, x in model_kwargs.items() if name not in _OUR_OPTIONS})

    def _prepare_attention_mask_for_generation(
        self, inputs_tensor: Tensor, generation_config: GenerationConfig, model_kwargs: dict[str, Any]
    ) -> Tensor:
        """Without a mask, generate hides every pad id. For cached tokens, the cache knows which were padding."""
        mask = super()._prepare_attention_mask_for_generation(inputs_tensor, generation_config, model_kwargs)
        cache = given_cache(model_kwargs)
        if is_our_cache(cache) and cache.batch_size in (1, len(mask)) and inputs_tensor.ndim == 2:
            ids, _, live = (x.to(mask.device) for x in cache.metadata.tokens.first(mask.shape[1]))
            same = ((ids == inputs_tensor[:, : ids.shape[1]]) | (ids <= UNKNOWN)).cumprod(1).bool()
            is_known = same & (ids >= UNKNOWN)  # a hash may stand for another token than the prompt's
            mask[:, : ids.shape[1]] = live.where(is_known, mask[:, : ids.shape[1]])
        return mask

    def _prepare_position_ids_for_generation(self, inputs_tensor: Tensor, model_kwargs: dict[str, Any]) -> Tensor:
        """Of a whole prompt, as if nothing were cached. Qwen-VL would otherwise go on from its previous call."""
        mask = model_kwargs.get("attention_mask")
        if is_our_cache(given_cache(model_kwargs)) and (mask is None or mask.shape[1] == inputs_tensor.shape[1]):
            model_kwargs = model_kwargs | {CACHE_NAME: None}
        return super()._prepare_position_ids_for_generation(inputs_tensor, model_kwargs)

    def _prepare_cache_for_generation(
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        given, is_assisted = given_cache(model_kwargs), generation_mode == GenerationMode.ASSISTED_GENERATION
        is_ours = self._makes_our_cache(generation_config)
        if getattr(generation_config, "dense_prompt", False):  # where a config has this, it takes the keyword too
            model_kwargs["dense_prompt"] = True
        if model_kwargs.get("dense_prompt") and generation_config.use_cache is False:
            raise ValueError("dense_prompt needs a cache, to keep the prompt as it was read. Pass use_cache=True.")
        if model_kwargs.get("dense_prompt") and is_assisted:
            raise ValueError(
                "Assisted decoding and prompt lookup read the prompt together with a draft, so they take no "
                "dense_prompt. First generate one token with it, then continue from those tokens and their cache."
            )
        if is_assisted and is_ours and self._has_virtual_tokens:
            raise ValueError(
                "With virtual tokens PEFT feeds one token at a time, so no draft can be checked. Leave out "
                "assistant_model and prompt_lookup_num_tokens."
            )
        if given is not None and generation_config.use_cache is False:
            raise ValueError("A cache was passed, but use_cache is False. Pass use_cache=True, or no cache.")
        if given is not None or generation_config.use_cache is False or not is_ours:
            super()._prepare_cache_for_generation(
                generation_config, model_kwargs, generation_mode, batch_size, max_cache_length
            )
        else:
            if is_assisted:
                generation_config.cache_implementation = None  # drafts vary in length, so no step is static
            capacity, chosen = None, generation_config.max_cache_len or 0
            if generation_config.cache_implementation == "static":
                capacity = chosen if chosen >= max_cache_length else _rounded_capacity(max_cache_length)
            model_kwargs[CACHE_NAME] = cache = self.cache_class(self.config, capacity)
            cache.is_implicit = True
            cache.is_temporary = bool(generation_config.is_assistant or not generation_config.return_dict_in_generate)
            if generation_config.is_assistant:
                cache.is_drafting = True
                cache.activate_past_recording(**drafting_options(generation_config))
        self._check_generation(model_kwargs.get(CACHE_NAME), model_kwargs)

    def _resume(self, prompt: Prompt, generation_config: GenerationConfig, cache: FewKeysCache, n_ids: int) -> int:
        """Checks that the cache can serve the whole call, and crops it to the prefix that it shares with the prompt."""
        cache.check_model(self.base_model)
        cache.prefill.forget_rows()
        # The last token is never fed back, and a looked-up draft may run past it.
        n_new = generation_config.max_length - n_ids - 1 + (generation_config.prompt_lookup_num_tokens or 0)
        shared = prompt.resume(cache, n_new, cache.metadata.is_empty or self._continues_in_one_pass(cache))
        cache.take_snapshot()
        return shared

    @property
    def _has_virtual_tokens(self) -> bool:
        """PEFT's prompt learning adds them in a `prepare_inputs_for_generation` of its own."""
        wrapper = getattr(vars(self).get("prepare_inputs_for_generation"), "__self__", None)
        return getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False)

    def _may_split(self, length: int, generation_config: GenerationConfig) -> bool:
        """Whether a prompt gives the same result in several forwards. Only the last one's hidden states come back."""
        return length <= rope_limit(self.config) and not (
            generation_config.output_hidden_states or self._has_virtual_tokens
        )

    def _prefill(
        self,
        input_ids: Tensor,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        is_first_iteration: bool = True,
    ) -> CausalLMOutputWithPast:
        """transformers' own chunks miss inputs_embeds, go through the compiled step, and in 5.17 ignore the past."""
        cache: Any = model_kwargs.get(CACHE_NAME)
        if not is_our_cache(cache):
            return super()._prefill(input_ids, generation_config, model_kwargs, is_first_iteration)
        unused = {} if is_first_iteration else dict.fromkeys(["inputs_embeds", *media_of(model_kwargs)])
        length = prompt_length(generation_config, model_kwargs, input_ids)
        prompt = Prompt(self, input_ids, length, model_kwargs | unused)
        may_split = self._may_split(length, generation_config)
        # Nobody has asked to reuse an implicit cache.
        takes_snapshots = may_split and cache.needs_snapshots and not cache.is_implicit
        shared = self._resume(prompt, generation_config, cache, input_ids.shape[1])
        stops = snapshot_columns(cache.metadata.seen, shared, length) if takes_snapshots else [length]
        size = generation_config.prefill_chunk_size or (chunk_size(prompt, cache) if may_split else None)
        model_kwargs["cache_is_checked"] = True
        is_strict = _is_strict(cache, model_kwargs.get("strict_budget"))
        outputs = self._read(prompt, input_ids, model_kwargs, stops, size, is_first_iteration)
        model_kwargs.pop("dense_prompt", None)  # the new tokens keep the budget
        if not is_strict:
            model_kwargs["strict_budget"] = False
        if cache.metadata.is_empty:  # prefix tuning has put another cache in its place
            return outputs
        if not is_strict:
            start, stop = cache.metadata.bounds
            cache.prefill.every_row_is_long = bool((stop - start >= STRICT_UP_TO).all())
        if cache.metadata.capacity is None and not self._has_virtual_tokens:
            positions = model_kwargs.get("position_ids")  # they count up, and a 0 would open a document
            cache.prefill.is_stepping = positions is None or bool((positions[..., -1] >= 0).all())
        return outputs

    def _read(
        self,
        prompt: Prompt,
        input_ids: Tensor,
        model_kwargs: dict[str, Any],
        stops: list[int],
        size: int | None,
        is_first_iteration: bool = True,
    ) -> CausalLMOutputWithPast:
        """Reads the prompt up to the last of the `stops`, in chunks of `size`, and takes a snapshot at each stop."""
        cache, length = model_kwargs[CACHE_NAME], prompt.length
        is_strict = _is_strict(cache, model_kwargs.pop("strict_budget", None))
        if not is_strict and length > STRICT_UP_TO and input_ids.is_cpu:
            stops, size = between_tiles(prompt, stops), size and max(size // TILE, 1) * TILE
        chunks = prompt.chunks(cache.metadata.seen, stops, size)
        if len(chunks) > 1 and not self._continues_in_one_pass(cache):
            chunks = [range(chunks[0].start, chunks[-1].stop)]
        cache.expect(length + QUESTION)
        if size and len(chunks) > 1:
            keep_temporaries_mapped()
        for chunk in chunks:
            end = chunk.stop - length or None
            so_far = {name: x[..., :end] for name in _PER_TOKEN if (x := model_kwargs.get(name)) is not None}
            if (embeddings := model_kwargs.get("inputs_embeds")) is not None:
                so_far["inputs_embeds"] = embeddings[:, :end]
            if prompt.media and prompt.media.start not in chunk:
                so_far |= dict.fromkeys(media_of(model_kwargs))
            inputs = self.prepare_inputs_for_generation(
                input_ids[:, :end],
                next_sequence_length=len(chunk),
                is_first_iteration=is_first_iteration,
                **model_kwargs | so_far,
            )
            with cache.prefill.followed_by((0,) if is_strict else prompt.rest_of_document(chunk.stop)):
                outputs = self(**inputs, **({} if is_strict else {"strict_budget": False}), return_dict=True)
            if chunk.stop in stops:
                cache.take_snapshot()
        return outputs

    @functools.wraps(GenerationMixin._assisted_decoding)  # generate reads the signature
    def _assisted_decoding(self, input_ids: Tensor, generation_config: GenerationConfig, **kwargs: Any) -> Any:
        if (cache := kwargs.get(CACHE_NAME)) is None:
            raise ValueError("Assisted decoding and prompt lookup need a cache. Pass use_cache=True.")
        if not is_our_cache(cache):
            return super()._assisted_decoding(input_ids, generation_config=generation_config, **kwargs)
        prompt = Prompt(self, input_ids, prompt_length(generation_config, kwargs, input_ids), kwargs)
        self._resume(prompt, generation_config, cache, input_ids.shape[1])
        last, is_strict = prompt.length - 1, _is_strict(cache, kwargs.pop("strict_budget", None))
        is_fast = not is_strict and last >= STRICT_UP_TO and self._may_split(prompt.length, generation_config)
        if is_fast and last > cache.metadata.seen and prompt.can_split_at(last):  # the last comes with the first draft
            not_inputs = inspect.signature(GenerationMixin._assisted_decoding).parameters
            inputs = {name: x for name, x in kwargs.items() if name not in not_inputs} | {"strict_budget": False}
            self._read(prompt, input_ids, inputs, [last], chunk_size(prompt, cache))
        if prompt.media and prompt.media.start < cache.metadata.seen:
            kwargs |= dict.fromkeys(media_of(kwargs))
        generation_config.disable_compile = True  # only a step of one token can be compiled
        n_before_draft = None if is_strict else prompt.length - cache.metadata.seen
        with cache.drafting(), cache.prefill.followed_by(n_before_draft=n_before_draft):
            return super()._assisted_decoding(input_ids, generation_config=generation_config, **kwargs)

    @functools.wraps(GenerationMixin.prepare_inputs_for_generation)
    def prepare_inputs_for_generation(
        self, input_ids: Tensor, next_sequence_length: int | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        cache, positions, mask = given_cache(kwargs), kwargs.get("position_ids"), kwargs.get("attention_mask")
        if not is_our_cache(cache):
            return super().prepare_inputs_for_generation(input_ids, next_sequence_length=next_sequence_length, **kwargs)
        if next_sequence_length is None and kwargs.get("is_first_iteration"):
            # Assisted decoding's first pass would feed the cached tokens again.
            whole = next(x for x in (positions, mask, input_ids) if x is not None)
            next_sequence_length = whole.shape[-1] - cache.metadata.seen
        elif cache.prefill.n_before_draft:
            cache.prefill.n_before_draft = 0
        if cache.prefill.n_before_draft is not None:  # not through the call's keywords, which the assistant gets too
            kwargs["strict_budget"] = False
        return super().prepare_inputs_for_generation(input_ids, next_sequence_length=next_sequence_length, **kwargs)

    def create_masks_for_generate(self, **kwargs: Any) -> Any:
        """Under a static cache, only the new tokens' mask: its shape then stays the same from step to step."""
        if not is_our_cache(kwargs.get(CACHE_NAME)):
            return getattr(super(), "create_masks_for_generate", create_masks_for_generate)(**kwargs)
        if (mask := kwargs["attention_mask"]) is None:
            return None
        new = mask[:, -kwargs["inputs_embeds"].shape[1] :]
        return new.new_empty(new.shape).copy_(new)  # a clone of one column would keep the row's stride

    def init_continuous_batching(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            'Continuous batching and cache_implementation="paged" are not supported: a paged cache holds only plain '
            "keys and values. Call generate on a left-padded batch."
        )
