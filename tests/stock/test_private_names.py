"""What the stock route relies on in transformers beyond its documented interface, so that a move fails here."""

import inspect

import pytest
import torch
from transformers import (
    AttentionMaskInterface,
    AutoModelForCausalLM,
    BloomForCausalLM,
    DynamicCache,
    GenerationMixin,
    LlamaForCausalLM,
    MiniMaxForCausalLM,
    PreTrainedModel,
)
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

from fewkeys.compat import CACHE_NAME
from fewkeys.modeling.generation import CachedGenerationMixin
from tests.generation.test_compiled import Graphs
from tests.stock.families import TOKENS, tiny_config, tiny_model


@pytest.mark.parametrize(
    "name",
    [
        "_validate_model_kwargs",
        "_prepare_attention_mask_for_generation",
        "_prepare_position_ids_for_generation",
        "_prepare_cache_for_generation",
        "_prefill",
        "_assisted_decoding",
    ],
)
def test_generate_calls_the_method_that_we_override(name, monkeypatch):
    ours, theirs = (getattr(owner, name) for owner in (CachedGenerationMixin, GenerationMixin))
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)
    calls = []

    def spy(*args, **kwargs):
        calls.append(name)
        return ours(*args, **kwargs)

    spy.__signature__ = inspect.signature(ours)
    monkeypatch.setattr(CachedGenerationMixin, name, spy)
    drafts = {"prompt_lookup_num_tokens": 2} if name == "_assisted_decoding" else {}
    tiny_model("llama", "nsa").generate(TOKENS[:1, :5], max_new_tokens=2, **drafts)
    assert calls


def test_the_name_is_vetted_before_the_layers_are_built(monkeypatch):
    calls, vet = [], PreTrainedModel.get_correct_attn_implementation

    def spy(self, requested, is_init_check=False):
        calls.append((requested, is_init_check, list(self.children())))
        return vet(self, requested, is_init_check)

    monkeypatch.setattr(PreTrainedModel, "get_correct_attn_implementation", spy)
    tiny_model("llama", "nsa")
    assert calls == [("nsa", True, [])] * 2  # with and without the head


@pytest.mark.parametrize("name", ["eager", "sdpa", None])
def test_our_patches_leave_other_names_alone(name):
    model = AutoModelForCausalLM.from_config(tiny_config("llama"), attn_implementation=name)
    assert (type(model), model.config._attn_implementation) == (LlamaForCausalLM, name or "sdpa")
    model.set_attn_implementation("eager")
    assert (type(model), model.config._attn_implementation) == (LlamaForCausalLM, "eager")
    assert "fewkeys" not in model.config.to_dict()
    with pytest.raises(ValueError, match="not supported"):
        model.set_attn_implementation("no such name")


def test_a_class_tells_whether_it_has_the_interface_and_a_plain_cache():
    assert LlamaForCausalLM._can_set_attn_implementation() and not BloomForCausalLM._can_set_attn_implementation()
    assert LlamaForCausalLM._supports_default_dynamic_cache()
    assert not MiniMaxForCausalLM._supports_default_dynamic_cache()


@pytest.mark.parametrize(("create", "window"), [(create_causal_mask, None), (create_sliding_window_causal_mask, 11)])
def test_the_caches_query_offset_reaches_the_mask_function_unread(create, window, monkeypatch):
    config, cache, offset = tiny_config("mistral"), DynamicCache(), object()
    config._attn_implementation, cache.get_query_offset = "spy", lambda *_: offset
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "spy", lambda **keywords: keywords)
    seen = create(config, torch.zeros(1, 3, 8), None, **{CACHE_NAME: cache})
    assert (seen["q_offset"], seen.get("local_size"), seen["use_vmap"]) == (offset, window, False)


def test_a_switch_drops_the_step_that_generate_compiled():
    model, config = tiny_model("llama", "nsa"), Graphs().as_option()["compile_config"]
    before = model.get_compiled_call(config)
    assert model.get_compiled_call(config) is before
    model.set_attn_implementation("memory_sparse")
    assert model.get_compiled_call(config) is not before
