"""A setting takes effect everywhere, or raises."""

import json
from dataclasses import fields

import pytest
import torch
from transformers import AutoConfig

import fewkeys
from tests.contract.cases import CLASSES, every_mechanism
from tests.contract.harness import cached_logits, logits_of, new_cache, random_model, random_tokens
from tests.contract.test_fields import BACKBONE_CHANGES, CHANGES
from tests.generation.models import EXACT, model_of, text

MISSPELT = [
    *("nsa_topk", "topk", "top_k_blocks", "window", "windw_size", "sparse_top_k", "block_size", "num_blocks"),
    *("num_layers", "n_heads", "num_kv_heads", "hiden_size", "num_memory_slots", "gate_type", "layer_type"),
]
OTHER_TOOLS = dict(
    pretraining_tp=1,
    quantization_config={"quant_method": "bitsandbytes"},
    sparsity_config=None,
    gradient_checkpointing=False,
    output_router_logits=False,
    unsloth_version="1",
    medusa_num_heads=2,
    mm_vision_select_layer=-2,
    v_head_init_strategy="normal",
    num_nextn_predict_layers=0,
    num_dense_layers=1,
    layer_norm_eps=1.0,
    task_specific_params={},
    my_experiment="a",
)


@every_mechanism
def test_a_misspelt_field_or_another_mechanisms_is_refused(case, tmp_path):
    config = case.config()
    config.save_pretrained(tmp_path)
    others = {field.name for config_class, _ in CLASSES.values() for field in fields(config_class)}
    for name in [*MISSPELT, *sorted(others - {field.name for field in fields(config)})]:
        match = f"has no setting {name}"
        with pytest.raises(ValueError, match=match):
            type(config)(**{name: 3})
        with pytest.raises(ValueError, match=match):
            setattr(config, name, 3)
        with pytest.raises(ValueError, match=match):
            AutoConfig.from_pretrained(tmp_path, **{name: 3})


@every_mechanism
def test_keys_of_other_tools_are_kept(case, tmp_path):
    built, edited = case.but(**OTHER_TOOLS, num_labels=3, top_k=5).config(), case.config()
    edited.update(OTHER_TOOLS)
    edited.save_pretrained(tmp_path)
    for config in [built, AutoConfig.from_pretrained(tmp_path)]:
        assert {name: getattr(config, name) for name in OTHER_TOOLS} == OTHER_TOOLS


def test_an_old_checkpoint_with_a_misspelt_key_opens(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(fewkeys.NSAConfig().to_diff_dict() | {"nsa_topk": 3}))
    assert AutoConfig.from_pretrained(tmp_path).nsa_select_topk == fewkeys.NSAConfig().nsa_select_topk


@pytest.mark.parametrize(("case", "changes"), CHANGES, ids=[case.mechanism for case, _ in CHANGES])
def test_a_field_that_is_set_on_a_live_model_takes_effect_or_raises(case, changes):
    tokens, applied = random_tokens(EXACT), set()
    for name, value in (BACKBONE_CHANGES | changes).items():
        if name == "tie_word_embeddings":  # transformers reads it in tie_weights(), as on a Llama
            continue
        model = random_model(case, EXACT)
        cache = new_cache(model)
        logits_of(model, tokens[:, :2])
        setattr(model.config, name, value)
        try:
            one_pass = logits_of(model, tokens)
        except ValueError as error:
            assert f"config.{name} was changed" in str(error)
            continue
        expected = logits_of(random_model(case.but(**{name: value}), EXACT), tokens)
        EXACT.assert_close(one_pass, expected, name)
        EXACT.assert_close(cached_logits(model, tokens, cache, [0, 29, 30, 31]), expected, name)
        applied.add(name)
    assert applied & {"nsa_select_topk", "sparse_topk", "sliding_window", "window_size"}


def test_a_budget_field_on_a_stock_config_takes_effect():
    by_field, by_budget, tokens = model_of("llama-nsa"), model_of("llama-nsa"), text(31)
    before = logits_of(by_field, tokens)
    del by_field.config.fewkeys["nsa_select_topk"]
    by_field.config.nsa_select_topk = by_budget.config.fewkeys["nsa_select_topk"] = 5
    assert torch.equal(logits_of(by_field, tokens), logits_of(by_budget, tokens))
    assert not torch.equal(logits_of(by_field, tokens), before)
    by_field.config.nsa_topk = 3
    with pytest.raises(ValueError, match="nsa_topk is no setting"):
        logits_of(by_field, tokens)
