"""Families that keep their own architecture, and Granite, which can also take ours."""

import copy
import json

import pytest
import torch

import fewkeys
from tests.conversion.sources import converted, load, quick, source_of
from tests.conversion.test_calibration import BUDGETS as WIDER
from tests.conversion.test_convert import storages
from tests.conversion.test_fitting import divergence, fitted
from tests.data.words import word_tokenizer, words
from tests.stock.families import BUDGETS, MECHANISMS, assert_close, assert_differs, tiny_model
from tests.stock.sweep import logits

TEXT = torch.randint(3, 90, (4, 63), generator=torch.Generator().manual_seed(1))
DATA = {"data": [words(row.tolist()) for row in TEXT], "tokenizer": word_tokenizer(), "length": 64}
in_turn = pytest.mark.parametrize(("family", "mechanism"), quick(MECHANISMS * 3, "gemma3_text", "lfm2", "llava"))


@in_turn
def test_a_conversion_is_the_source_under_that_budget_and_reopens_so(family, mechanism, tmp_path):
    source = source_of(family)
    source.save_pretrained(tmp_path / "source")
    before, config = logits(source), source.config.to_dict()
    expected = logits(load(tmp_path / "source", family, attn_implementation=mechanism, fewkeys=BUDGETS[mechanism]))
    assert_differs(10 * expected, 10 * before)
    for given in tmp_path / "source", source:
        model = fewkeys.convert(given, mechanism, **BUDGETS[mechanism])
        assert isinstance(model, type(source)) and not storages(model) & storages(source)
        assert_close(logits(model), expected)
    assert source.config.to_dict() == config and torch.equal(logits(source), before)
    model.save_pretrained(tmp_path / "converted")
    for options in {}, {"attn_implementation": "sdpa"}:
        assert_close(logits(load(tmp_path / "converted", family, **options)), expected)


@in_turn
def test_calibration_keeps_the_weights_and_saves_its_budget(family, mechanism, tmp_path):
    source = source_of(family)
    model = fewkeys.convert(source, mechanism, **WIDER[mechanism], **DATA)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert not storages(model) & storages(source) and all(weight.requires_grad for weight in model.parameters())
    assert model.conversion_report.note or any(isinstance(x, list) for x in model.config.fewkeys.values())
    model.save_pretrained(tmp_path)
    assert_close(logits(load(tmp_path, family), TEXT), logits(model, TEXT))


@pytest.mark.parametrize(
    ("stored", "wanted"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.bfloat16, None)]
)
def test_a_conversion_equals_its_reload_in_any_type(stored, wanted, tmp_path):
    """Checkpoints hold neither RoPE's frequencies nor Gemma's embedding scale, both of which `to` rounds."""
    source = source_of("gemma3_text").to(stored)
    model = fewkeys.convert(source, "nsa", dtype=wanted, **BUDGETS["nsa"])
    assert {x.dtype for x in model.parameters()} == {wanted or stored}
    assert {x.dtype for x in (*source.parameters(), *source.buffers())} == {stored}
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_a_budget_that_was_set_field_by_field_carries_over(family):
    source = tiny_model(family, "memory_sparse", **BUDGETS["memory_sparse"])
    assert_close(logits(fewkeys.convert(source, "memory_sparse")), logits(source))
    wider = fewkeys.convert(source, "memory_sparse", sparse_topk=9)
    source.config.sparse_topk = 9
    assert_close(logits(wider), logits(source))
    source.config.fewkeys = {"sparse_top": 3}
    with pytest.raises(ValueError, match="sparse_top, which is part of no"):
        fewkeys.convert(source, "memory_sparse")


def test_a_converted_model_refuses_another_mechanism_and_a_newer_format(tmp_path):
    (model := converted("olmo2")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="nsa model already"):
        fewkeys.convert(model, "memory_sparse")
    with pytest.raises(ValueError, match="converted to nsa"):
        load(tmp_path, attn_implementation="memory_sparse")
    config = json.loads((tmp_path / "config.json").read_text())
    config["fewkeys_conversion"]["format_version"] += 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="Upgrade fewkeys"):
        load(tmp_path)


MULTIPLIERS = {"embedding_multiplier": 3, "residual_multiplier": 0.26, "logits_scaling": 2, "attention_multiplier": 0.2}
HYBRID = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 40, "mamba_n_heads": 8}
HYBRID |= {"layer_types": ["attention"] * 2}
GRANITES = {
    "tied": ("granite", {"tie_word_embeddings": True}),
    "biases": ("granite", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "4.0, tied": ("granitemoehybrid", HYBRID | {"position_embedding_type": "rope", "tie_word_embeddings": True}),
    "4.0, no RoPE, biases": ("granitemoehybrid", HYBRID | {"position_embedding_type": "nope", "attention_bias": True}),
}


def granite(name):
    family, fields = GRANITES[name]
    return tiny_model(family, num_hidden_layers=2, **MULTIPLIERS, **fields)


@pytest.mark.parametrize("name", GRANITES)
def test_dense_granite_equals_its_source_on_our_backbone(name, tmp_path):
    source = granite(name)
    weights = copy.deepcopy(source.state_dict())
    assert isinstance(fewkeys.convert(source, "nsa"), type(source))
    fewkeys.convert(source, "nsa", max_position_embeddings=256).save_pretrained(tmp_path)
    model = load(tmp_path)
    assert isinstance(model, fewkeys.NSAForCausalLM)
    assert_close(logits(model), logits(source))
    assert model.num_parameters() == source.num_parameters()
    torch.testing.assert_close(source.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "mechanism"), [("biases", "mosrah"), ("4.0, tied", "growing_memory")])
def test_dense_granite_is_fitted(name, mechanism):
    source = granite(name)
    report = (model := fitted(source, mechanism, steps=4)).conversion_report
    assert model.config.mechanism == mechanism and divergence(model, source) < 0.1
    assert report.after == pytest.approx(report.source, rel=0.1)
