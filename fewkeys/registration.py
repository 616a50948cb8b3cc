"""Makes transformers aware of the four mechanisms."""

import functools
from typing import Any

from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from .integrations.hub.adapter import track_stock_model
from .modeling.causal_lm import FewKeysForCausalLM
from .modeling.growing_memory import GrowingMemoryForCausalLM
from .modeling.memory_sparse import MemorySparseForCausalLM
from .modeling.mosrah import MoSRAHForCausalLM
from .modeling.nsa import NSAForCausalLM
from .stock.attention import stock_attention
from .stock.mask import stock_mask
from .stock.support import BUDGET, check_model

MODELS: dict[str, type[FewKeysForCausalLM]] = {
    model.config_class.mechanism: model
    for model in (NSAForCausalLM, MemorySparseForCausalLM, GrowingMemoryForCausalLM, MoSRAHForCausalLM)
}


def register() -> None:
    for name, model in MODELS.items():
        AutoConfig.register(model.config_class.model_type, model.config_class, exist_ok=True)
        AutoModel.register(model.config_class, model.model_class, exist_ok=True)
        AutoModelForCausalLM.register(model.config_class, model, exist_ok=True)
        AttentionInterface.register(name, functools.partial(stock_attention, name))
        AttentionMaskInterface.register(name, stock_mask)
    PreTrainedConfig.fewkeys = BUDGET
    _check_our_names_at_load()


def _check_our_names_at_load() -> None:
    """A registered name has no way to refuse a model, so this wraps the one method that vets names."""
    vet = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(vet)
    def vet_ours_too(self: PreTrainedModel, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention in MODELS:
            check_model(str(requested_attention), self)
            track_stock_model(self, str(requested_attention))
        return vet(self, requested_attention, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = vet_ours_too
