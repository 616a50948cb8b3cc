import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.masking_utils import create_causal_mask

import fewkeys  # noqa: F401  (registers the names)
from tests.stock.families import MECHANISMS, TOKENS, assert_close, generated_logits, logits, tiny_config, tiny_model

mechanisms = pytest.mark.parametrize("mechanism", MECHANISMS)


@mechanisms
@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("gemma2", {}, "soft-caps"),
        ("gpt_oss", {}, "sinks"),
        ("llama4_text", {}, "chunked_attention"),
        ("bloom", {}, "attention interface"),
        ("gpt_neox_japanese", {}, "attention interface"),
        ("mamba", {}, "no attention layers"),
        ("llama", {"is_causal": False}, "not a causal decoder"),
        ("llama", {"fewkeys": {"gate": "sigmoid"}}, "config.fewkeys must be"),
    ],
)
def test_refused_at_load(mechanism, family, fields, cause):
    with torch.device("meta"), pytest.raises(ValueError, match=cause):
        AutoModelForCausalLM.from_config(tiny_config(family, **fields), attn_implementation=mechanism)


@pytest.mark.parametrize("name", ["growing_memory", "mosrah"])
def test_names_that_need_new_weights_point_to_convert(name, tmp_path):
    model, call = tiny_model("llama"), rf'fewkeys\.convert\(.*"{name}"'
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=call):
        AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=name)
    with pytest.raises(ValueError, match=call):
        model.set_attn_implementation(name)
    assert model.config._attn_implementation == "eager"


@mechanisms
@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"attention_mask": torch.ones(2, 1, 43, 43, dtype=torch.bool)}, "4-D mask"),
        ({"attention_mask": torch.ones(2, 40)}, "covers 40 tokens"),
        ({"position_ids": torch.arange(43)[None] % 20 + 5, "use_cache": False}, "positions from 0"),
        ({"output_attentions": True}, "attention weights"),
        ({"is_causal": False}, "causal"),
        # A model hands unknown keywords on to its attention function, as its own layers would.
        ({"softcap": 5.0}, "soft-caps"),
        ({"s_aux": torch.zeros(4)}, "sinks"),
        ({"sinks": torch.zeros(4)}, "sinks"),
        ({"position_bias": torch.zeros(1)}, "bias"),
        ({"block_indices": torch.zeros(1)}, "its own keys"),
    ],
)
def test_refused_in_the_forward(mechanism, inputs, cause):
    with pytest.raises(ValueError, match=cause):
        logits(tiny_model("llama", mechanism), **inputs)


@mechanisms
@pytest.mark.parametrize(
    "overlay",
    [
        {"and_mask_function": lambda row, head, query, key: key % 2 == 0},
        {"or_mask_function": lambda row, head, query, key: key < 5},
        {"block_sequence_ids": torch.tensor([[-1] * 9 + [0] * 4 + [-1] * 30] * 2)},  # an image's tokens see each other
    ],
)
def test_custom_mask_rules_are_refused(mechanism, overlay):
    model = tiny_model("llama", mechanism)
    with pytest.raises(ValueError, match="a rule other than causal"):
        mask = create_causal_mask(model.config, model.get_input_embeddings()(TOKENS), None, None, **overlay)
        logits(model, attention_mask=mask)


@mechanisms
def test_a_layer_that_edits_its_mask_is_refused(mechanism):
    with pytest.raises(ValueError, match="a rule other than causal"):
        logits(tiny_model("doge", mechanism))


@mechanisms
def test_a_cache_that_forgets_visible_keys_is_refused(mechanism):
    model = tiny_model("llama", mechanism, sliding_window=11)  # only transformers' cache heeds this field
    with pytest.raises(ValueError, match="forgets keys"):
        generated_logits(model, past_key_values=DynamicCache(config=model.config))
    assert_close(generated_logits(model), generated_logits(tiny_model("llama")))


@pytest.mark.parametrize(
    ("mechanism", "settings", "message"),
    [
        ("nsa", {"sparse_topk": 8}, "config.fewkeys must be a dict with some of compress_block_size"),
        ("nsa", 8, "config.fewkeys must be a dict"),
        ("nsa", {"nsa_select_topk": 2}, "nsa_select_topk must be"),
        ("memory_sparse", {"index_topk_pattern": "SFFF"}, "index_topk_pattern must be"),
    ],
)
def test_a_bad_budget_is_named(mechanism, settings, message):
    model = tiny_model("llama", mechanism)
    model.config.fewkeys = settings
    with pytest.raises(ValueError, match=message):
        logits(model)


def test_looped_layers_cannot_train_on_shared_picks():
    model = tiny_model("llama", "memory_sparse").train()
    model.model.layers[2] = model.model.layers[0]
    with pytest.raises(ValueError, match="loops over its layers"):
        logits(model, use_cache=False)
