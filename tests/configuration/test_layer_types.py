"""`layer_types` on pretrained models. New models are rows of the contract's table."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import fewkeys
from fewkeys.evaluation.models import keys_read
from fewkeys.modeling.mechanisms import MECHANISMS, saved_mechanism, settings_of
from tests.contract.cases import CASES, FULL, SLIDING
from tests.contract.harness import random_model, run_reference
from tests.contract.runtimes import Runtime
from tests.conversion import test_calibration, test_fitting
from tests.generation.test_compiled import Graphs
from tests.stock.families import (
    BUDGETS,
    LEFT_PADDED,
    SIZES,
    TOKENS,
    assert_close,
    assert_differs,
    generated_logits,
    logits,
    sparse_model,
    tiny_model,
)

training_free = pytest.mark.parametrize("mechanism", BUDGETS)


def mixed(mechanism):
    return {"layer_types": [FULL, mechanism, SLIDING, mechanism], "sliding_window": 7}


def stock(family, mechanism, fields=None, **own):
    model = sparse_model(family, mechanism, **own)
    model.config.fewkeys |= fields or mixed(mechanism)
    return model


def test_full_and_sliding_layers_are_those_of_transformers():
    kinds = {"layer_types": [SLIDING, FULL] * 2, "sliding_window": 11}
    source = tiny_model("qwen2", layer_types=[FULL] * 4)
    expected = logits(tiny_model("qwen2"))
    assert_differs(logits(source), expected)
    assert_close(logits(fewkeys.convert(source, "nsa", **BUDGETS["nsa"], **kinds)), expected)
    assert_close(logits(stock("qwen2", "nsa", kinds, layer_types=[FULL] * 4)), expected)


@training_free
def test_both_routes_match_the_reference(mechanism):
    converted = fewkeys.convert(tiny_model("llama"), mechanism, **BUDGETS[mechanism], **mixed(mechanism))
    by_name = stock("llama", mechanism)
    expected = run_reference(converted, TOKENS[0])[0].float()
    assert_close(logits(converted)[0], expected)
    for inputs in {}, {"use_cache": False}, {"past_key_values": DynamicCache()}:
        assert_close(logits(by_name, **inputs)[0], expected)
    expected = generated_logits(converted, use_cache=False)
    for model in converted, by_name:
        for options in {}, {"cache_implementation": "static"}:
            assert_close(generated_logits(model, **options), expected)
        assert keys_read(model.config, 40) == (40 + 7 + 2 * settings_of(model.config).keys_read(1, 40)) / 4


def test_a_models_own_types_keep_their_meaning():
    kinds = {"layer_types": [SLIDING, FULL, "nsa", SLIDING], "sliding_window": 7}
    model = stock("gemma3_text", "nsa", kinds)
    assert model.config.layer_types == [SLIDING, FULL] * 2
    assert [settings_of(model.config).keys_read(n, 40) for n in range(4)] == [11, 40, 11, 7]
    assert_close(generated_logits(model), generated_logits(model, use_cache=False))
    model.config.fewkeys["layer_types"][0] = FULL
    with pytest.raises(ValueError, match=r"layer 0 .* window of its own"):
        logits(model)


def test_a_layer_without_attention_goes_by_its_own_type():
    own = {"layer_types": ["conv", FULL] * 2}
    assert_close(logits(stock("lfm2", "nsa", own, **own)), logits(tiny_model("lfm2", **own)))


def test_our_names_in_a_stock_models_own_list_are_refused():
    model = sparse_model("llama", "nsa")
    model.config.layer_types = ["nsa", FULL] * 2
    with pytest.raises(ValueError, match=r"config\.fewkeys"):
        logits(model)


@pytest.mark.parametrize("family", ["llama", pytest.param("olmo2", marks=pytest.mark.outside)])
def test_a_conversion_and_its_cache_are_saved_with_their_types(family, tmp_path):
    source, budget = tiny_model(family), BUDGETS["memory_sparse"]
    model = fewkeys.convert(source, "memory_sparse", **budget, **mixed("memory_sparse"))
    model.save_pretrained(tmp_path / "model")
    assert json.dumps(mixed("memory_sparse")["layer_types"]) in (tmp_path / "model/README.md").read_text()
    loaded, cache = AutoModelForCausalLM.from_pretrained(tmp_path / "model"), fewkeys.IndexCache(model.config)
    logits(model, TOKENS[:, :30], attention_mask=LEFT_PADDED[:, :30], past_key_values=cache)
    cache.save(file := tmp_path / "cache.safetensors")
    cached = {"attention_mask": LEFT_PADDED, "past_key_values": fewkeys.IndexCache.load(file, loaded)}
    assert_close(logits(loaded, TOKENS[:, 30:], **cached), logits(model, attention_mask=LEFT_PADDED)[:, 30:])
    with pytest.raises(ValueError, match="layer_types"):
        fewkeys.IndexCache.load(file, fewkeys.convert(source, "memory_sparse", **budget))


def test_the_types_in_a_saved_budget_name_its_mechanism():
    source = tiny_model("llama", fewkeys=mixed("memory_sparse"))
    assert saved_mechanism(source.config) == "memory_sparse"
    assert fewkeys.convert(source, "nsa").config.layer_types == mixed("nsa")["layer_types"]


def test_an_old_checkpoint_that_never_read_the_fields_still_does_not(tmp_path):
    fields = fewkeys.NSAConfig(num_hidden_layers=4).to_diff_dict() | mixed("nsa") | {"format_version": 2}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert AutoConfig.from_pretrained(tmp_path).sparse_layers == [0, 1, 2, 3]


@pytest.mark.outside
def test_calibration_moves_the_budget_among_the_mechanisms_layers():
    fields = test_calibration.BUDGETS["memory_sparse"] | mixed("memory_sparse")
    model = fewkeys.convert(tiny_model("llama"), "memory_sparse", **test_calibration.DATA, **fields)
    first, second, third, fourth = test_calibration.keys(model)
    assert (first, third) == (10**6, 7) and second + fourth <= 2 * 32


@pytest.mark.outside
@pytest.mark.parametrize("mechanism", test_fitting.FIELDS)
def test_a_fit_leaves_plain_layers_their_own_keys(mechanism):
    source = tiny_model("llama", num_hidden_layers=5)
    kinds = [FULL, mechanism, mechanism, SLIDING, mechanism]
    options = {"cache_saving": 0.2} if mechanism == "growing_memory" else {}
    model = test_fitting.fitted(source, mechanism, layer_types=kinds, sliding_window=50, **options)
    assert [model.config.keys_read(n, 60) for n in (0, 3)] == [60, 50]
    for n in 0, 3:
        assert torch.equal(*(x.model.layers[n].self_attn.k_proj.weight for x in (model, source)))
    if mechanism == "growing_memory":
        assert model.config.layer_sets == [[1, 2], [4]] and model.config.set_window(1) is None
    assert model.conversion_report.after != model.conversion_report.before
    assert_close(logits(model)[0], run_reference(model, TOKENS[0])[0].float())


def test_a_fit_shares_no_keys_across_a_plain_layer():
    with pytest.raises(ValueError, match="across a full or sliding layer"):
        test_fitting.fitted(tiny_model("llama"), "growing_memory", kv_share_group=2, **mixed("growing_memory"))


@pytest.mark.parametrize("mechanism", ["growing_memory", "mosrah"])
def test_a_model_of_plain_layers_alone_is_a_llama(mechanism):
    source, fields = tiny_model("llama"), {"layer_types": [FULL] * 4}
    model = MECHANISMS[mechanism](MECHANISMS[mechanism].config_class(**SIZES, **fields, qk_norm=False)).eval()
    model.load_state_dict(source.state_dict())
    assert_close(generated_logits(model), generated_logits(source))


@pytest.mark.outside
@pytest.mark.parametrize("name", ["stock", "memory_sparse-mixed", "growing_memory-mixed", "mosrah-mixed"])
def test_a_decode_step_is_one_graph(name):
    torch.compiler.reset()
    tiled, graphs = Runtime("tiled", torch.float32, "cpu"), Graphs()
    model = stock("llama", "nsa") if name == "stock" else random_model(CASES[name].but(vocab_size=97), tiled)
    assert_close(generated_logits(model, cache_implementation="static", **graphs.as_option()), generated_logits(model))
    assert len(graphs) == 1
