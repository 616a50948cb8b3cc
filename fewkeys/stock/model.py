"""Gives a stock model that has taken one of our names that mechanism's cache, in its forward and in `generate`.

The one instance gets a subclass of its own class, under the same name. transformers' classes stay as they are.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from ..cache.base import FewKeysCache
from ..compat import CACHE_NAME
from ..configuration.stock import RECURRENT_LAYERS, converted_mechanism, layer_types, mechanism_config, rope_limit
from ..modeling.backbone import FewKeysModel
from ..modeling.generation import CachedGenerationMixin, given_cache, is_our_cache
from ..modeling.inputs import check_dense_prompt, check_labels, fast_prefill
from ..modeling.prompt import Prompt, token_identities
from .context import NO_DOCUMENTS, Documents, ForwardContext, int8_refusal
from .recurrent import resumes_recurrence
from .saving import ConvertedStockSaving
from .support import check_call, check_layers, drop_image_marks, refusal

# The first keeps its recurrent state on its modules, and the second an image's keys among its cache's layers.
_KEEP_THEIR_CACHE = ("recurrent_gemma", "mllama_text_model")


class StockModelMixin:
    """Comes before the model's own class."""

    stock_class: ClassVar[type[PreTrainedModel]]
    mechanism_class: ClassVar[type[FewKeysModel]]
    cache_class: ClassVar[type[FewKeysCache]]
    forward_parameters: ClassVar[tuple[str, ...]]  # of the stock class, without `self`
    takes_keywords: ClassVar[bool]
    takes_any_cache: ClassVar[bool]  # not if the family has a cache class of its own
    config: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle finds a class by its name, which leads to the stock one."""
        return (
            _blank,
            (self.stock_class, self.mechanism_class, isinstance(self, ConvertedStockSaving)),
            self.__getstate__(),
        )

    def post_init(self: Any) -> None:
        super().post_init()  # type: ignore[misc]
        check_layers(self, self.cache_class.config_class.mechanism)

    @property
    def _attends_by_ours(self) -> bool:
        """The name can also be changed on the config alone."""
        return self.config.get_text_config(decoder=True)._attn_implementation == self.cache_class.config_class.mechanism

    @property
    def _takes_our_cache(self) -> bool:
        family = self.config.get_text_config(decoder=True).model_type
        return self.takes_any_cache and self._attends_by_ours and family not in _KEEP_THEIR_CACHE

    @property
    def keeps_documents_apart(self) -> bool:
        """Attention alone cannot, in a model that ignores positions or has recurrent layers."""
        kinds = layer_types(self.config.get_text_config(decoder=True))
        return "position_ids" in self.forward_parameters and self.takes_keywords and RECURRENT_LAYERS.isdisjoint(kinds)

    def _documents(self, inputs: dict[str, Any]) -> Documents:
        if not self.keeps_documents_apart:
            return NO_DOCUMENTS
        positions = inputs.get("position_ids")
        return Documents(positions if getattr(positions, "ndim", 0) == 2 else None, inputs.get("cu_seq_lens_q"))

    def _continues_in_one_pass(self: Any, cache: FewKeysCache) -> bool:
        return not cache.recurrent_layers or resumes_recurrence(self)

    def _check_cache(self, cache: Any, dense_prompt: bool | None) -> None:
        name = self.cache_class.__name__
        if is_our_cache(cache) and not self._takes_our_cache:
            raise ValueError(f"This model cannot use a {type(cache).__name__}. Pass no cache, and it makes its own.")
        if dense_prompt and not is_our_cache(cache):
            raise ValueError(f"dense_prompt needs a {name}. Pass one, or none, and leave cache_implementation unset.")

    def _forward(self: Any, inputs: dict[str, Any]) -> Any:
        check_call(self, {"output_attentions": inputs.get("output_attentions")})  # before a cache is written to
        cache: Any = given_cache(inputs)
        dense = inputs.pop("dense_prompt", False)
        is_checked = inputs.pop("cache_is_checked", False)
        stock_forward: Callable[..., Any] = super().forward  # type: ignore[misc]
        tokens = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        if tokens is None or "documents" in inputs or getattr(cache, "stock_forward", None) is not None:
            return stock_forward(**inputs)  # an error, or a model inside the one that was called
        drop_image_marks(self.config, inputs)
        is_ready_made = getattr(mask := inputs.get("attention_mask"), "ndim", None) != 2 and mask is not None
        is_next = is_our_cache(cache) and not is_ready_made and cache.is_next_step(tokens.shape[1], is_checked)
        if is_next and not (dense or torch.compiler.is_compiling()) and inputs.get("labels") is None:
            prefill = fast_prefill(cache, inputs.pop("strict_budget", True))  # the prompt has passed the other checks
            return self._forward_on_cache(stock_forward, inputs, NO_DOCUMENTS, False, prefill, is_checked)
        if is_our_cache(cache) or (cache is None and self._takes_our_cache and not is_ready_made):
            cache = self.cache_class.for_forward(self, cache, dense or inputs.get("use_cache"))
        check_labels(inputs.get("labels"), is_strict := inputs.pop("strict_budget", True))
        prefill = fast_prefill(cache, is_strict)
        self._check_cache(cache, dense)
        documents = self._documents(inputs)
        if not is_our_cache(cache):
            if not torch.compiler.is_compiling():
                config = mechanism_config(self.cache_class.config_class, self.config)  # raises for a misplaced setting
                if config.cache_dtype and (cache is not None or inputs.get("use_cache")):
                    raise ValueError(
                        f"cache_dtype needs a {self.cache_class.__name__}, and this call has one of transformers' "
                        "caches. Pass none and leave cache_implementation unset, or leave cache_dtype unset."
                    )
            return stock_forward(**inputs, **({"documents": documents} if self.takes_keywords else {}))
        run = self._forward_on_cache
        if torch.compiler.is_compiling() and not cache.metadata.is_fixed_step(tokens.shape[1]):
            run = self._forward_on_cache_uncompiled  # storage that a replayed graph allocates would be overwritten
        return run(stock_forward, inputs | {CACHE_NAME: cache}, documents, dense, prefill, is_checked)

    def _forward_on_cache(
        self: Any,
        stock_forward: Callable[..., Any],
        inputs: dict[str, Any],
        documents: Documents,
        dense: bool,
        prefill: Any,
        is_checked: bool,
    ) -> Any:
        cache: FewKeysCache = inputs[CACHE_NAME]
        ids: Any = inputs.get("input_ids")
        if ids is None or not torch.compiler.is_compiling():  # a compiled step brings no media
            ids = token_identities(self.config, ids, inputs)
        if not (is_checked or torch.compiler.is_compiling()):
            cache.check_model(self.base_model, ids.numel())
        check_dense_prompt(cache.config, dense)
        cache.check_batch(len(ids))
        if cache.config.cache_dtype and getattr(self.config.get_text_config(), "kv_lora_rank", None):
            raise int8_refusal()  # latent attention
        if ids.shape[1] > 1 and not cache.metadata.is_empty and not self._continues_in_one_pass(cache):
            raise ValueError(
                "In this release of transformers, this family's recurrent layers forget their state when they get "
                "several new tokens. Pass them one at a time, or use generate() without drafts."
            )
        is_next = cache.is_next_step(ids.shape[1], is_checked)
        context = ForwardContext(cache, ids, inputs.get("position_ids"), documents, dense, prefill, is_next)
        cache.stock_forward = context
        try:
            output = stock_forward(**inputs)
        finally:
            cache.stock_forward = None
        if not context.written:
            raise refusal("does not write to the cache that it is given")
        cache.end()
        return output

    _forward_on_cache_uncompiled = torch.compiler.disable(_forward_on_cache)


class StockGenerationMixin(StockModelMixin, CachedGenerationMixin):
    def _makes_our_cache(self, generation_config: GenerationConfig) -> bool:
        is_plain = generation_config.cache_implementation in (None, "dynamic", "static")
        if self._has_virtual_tokens:  # the cache's record of the prompt would miss them
            return False
        return self._takes_our_cache and is_plain and generation_config.assistant_early_exit is None

    def _uses_cpu_kernels(self) -> bool:
        return self._attends_by_ours and super()._uses_cpu_kernels()

    def _resume(self, prompt: Prompt, generation_config: GenerationConfig, cache: FewKeysCache, n_ids: int) -> int:
        limit = rope_limit(self.config)
        if (prompt.length > limit) != (cache.metadata.seen > limit) and not cache.metadata.is_empty:
            if prompt.first_given:
                raise ValueError(f"This model rotates every key otherwise past {limit} tokens. Pass the whole prompt.")
            cache.check_model(self.base_model)
            cache.reset()
        return super()._resume(prompt, generation_config, cache, n_ids)

    def _prepare_inputs(self, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if not is_our_cache(cache := given_cache(kwargs)) and self._attends_by_ours:
            drop_image_marks(self.config, kwargs)  # for a StaticCache, the masks are made before the forward
        inputs = super().prepare_inputs_for_generation(input_ids, *args, **kwargs)
        if is_our_cache(cache) and inputs.get(CACHE_NAME) is None:
            cache.reset()  # Phi-3 drops its cache where its RoPE changes, and reads every token again
            kwargs["next_sequence_length"] = None
            inputs = GenerationMixin.prepare_inputs_for_generation(self, input_ids, **kwargs)
        return inputs

    def _check_generation(self, cache: Any, model_kwargs: dict[str, Any]) -> None:
        self._check_cache(cache, model_kwargs.get("dense_prompt"))
        if is_our_cache(cache):
            self.cache_class.for_forward(self, cache, use_cache=False)
            config = mechanism_config(self.cache_class.config_class, self.config)
            check_dense_prompt(config, model_kwargs.get("dense_prompt"))


@functools.cache
def _subclass(stock_class: Any, mechanism: Any, is_converted: bool) -> Any:
    parameters = list(inspect.signature(stock_class.forward).parameters.values())[1:]
    names = tuple(x.name for x in parameters)
    positional = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]

    @functools.wraps(stock_class.forward)  # generate and Trainer read the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(self, "_attends_by_ours", False) or len(args) > len(positional):
            return stock_class.forward(self, *args, **kwargs)
        return self._forward(dict(**{positional[n]: x for n, x in enumerate(args)}, **kwargs))

    namespace = {
        **{name: getattr(stock_class, name) for name in ("__module__", "__qualname__", "__doc__")},
        "forward": forward,
        "stock_class": stock_class,
        "mechanism_class": mechanism,
        "cache_class": mechanism.cache_class,
        "forward_parameters": names,
        "takes_keywords": any(x.kind is x.VAR_KEYWORD for x in parameters),
        "takes_any_cache": CACHE_NAME in names
        and GenerationMixin._supports_default_dynamic_cache.__func__(stock_class),
    }
    if stock_class.can_generate():
        namespace["prepare_inputs_for_generation"] = _input_preparation(stock_class)
    mixins = [StockGenerationMixin if stock_class.can_generate() else StockModelMixin]
    return type(stock_class.__name__, (*mixins, *[ConvertedStockSaving] * is_converted, stock_class), namespace)


def _input_preparation(stock_class: Any) -> Callable[..., Any]:
    """PEFT keeps this method bound, and goes on calling it after the model has got its own class back."""

    @functools.wraps(stock_class.prepare_inputs_for_generation)
    def prepare(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, StockGenerationMixin):
            return self._prepare_inputs(*args, **kwargs)
        return stock_class.prepare_inputs_for_generation(self, *args, **kwargs)

    return prepare


def _blank(*recipe: Any) -> PreTrainedModel:
    return object.__new__(_subclass(*recipe))


def set_mechanism(model: PreTrainedModel, mechanism: type[FewKeysModel] | None) -> None:
    """None gives the model its own class back."""
    stock_class = vars(type(model)).get("stock_class", type(model))
    if isinstance(model, StockModelMixin) and stock_class is type(model):  # FSDP has subclassed it in turn
        return
    is_converted = converted_mechanism(model.config) is not None
    wanted = stock_class if mechanism is None else _subclass(stock_class, cast(Any, mechanism), is_converted)
    if wanted is not type(model):
        model.__class__ = wanted
        vars(model).pop("_compiled_call", None)
        if "_old_forward" in vars(model):  # accelerate's hook holds the bound method
            model._old_forward = wanted.forward.__get__(model)
