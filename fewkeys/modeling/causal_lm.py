"""The language-model head."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import can_return_tuple

from ..cache.base import FewKeysCache
from ..compat import CACHE_NAME
from ..configuration.base import FewKeysConfig
from .backbone import FewKeysModel, FewKeysPreTrainedModel
from .generation import CachedGenerationMixin
from .inputs import check_labels, live_tokens, next_token_targets


class FewKeysForCausalLM(FewKeysPreTrainedModel, CachedGenerationMixin):
    model_class: ClassVar[type[FewKeysModel]]

    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: FewKeysConfig) -> None:
        super().__init__(config)
        self.model = self.model_class(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.loss_type = "ForCausalLM"
        # Under label smoothing, Trainer shifts the labels only for the classes in this table.
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.setdefault(config.model_type, type(self).__name__)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: FewKeysCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: FewKeysCache | None = None,
        dense_prompt: bool = False,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        check_labels(labels, kwargs.get("strict_budget", True))
        base = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            cache=past_key_values if cache is None else cache,
            dense_prompt=dense_prompt,
            **{**kwargs, "return_dict": True},
        )
        hidden = base.last_hidden_state
        logits = self.lm_head(
            hidden[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]
        )
        loss, targets = None, kwargs.pop("shift_labels", None)
        if labels is not None:
            if targets is None:
                mask, starts = live_tokens(hidden, attention_mask, position_ids, kwargs.get("cu_seq_lens_q"))
                targets = next_token_targets(labels.to(hidden.device), mask[:, -hidden.shape[1] :], starts)
            loss = self.loss_function(
                logits=logits, labels=labels, vocab_size=self.config.vocab_size, shift_labels=targets, **kwargs
            )
        fields = {"loss": loss, "logits": logits, "hidden_states": base.hidden_states, CACHE_NAME: base.get(CACHE_NAME)}
        return self.build_output(base, targets, kwargs.get("num_items_in_batch"), **fields)

    def build_output(
        self, base: BaseModelOutputWithPast, targets: Tensor | None, n_targets: Tensor | int | None, **fields: Any
    ) -> CausalLMOutputWithPast:
        """The result of a forward. A mechanism with a loss of its own adds it here."""
        return CausalLMOutputWithPast(**fields)

    def _makes_our_cache(self, generation_config: GenerationConfig) -> bool:
        if (kind := generation_config.cache_implementation) not in (None, "dynamic", "static"):
            instead = 'set config.cache_dtype = "int8"' if kind == "quantized" else 'use "static"'
            raise ValueError(f'cache_implementation="{kind}" is not supported. Leave it unset, or {instead}.')
        if generation_config.assistant_early_exit is not None:
            raise ValueError("assistant_early_exit is not supported. Use assistant_model or prompt_lookup_num_tokens.")
        return True

    def _check_generation(self, cache: Any, model_kwargs: dict[str, Any]) -> None:
        self.cache_class.for_forward(self, cache, use_cache=False)
        self.model.check_options(model_kwargs.get("output_attentions"), model_kwargs.get("dense_prompt"))
