import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fewkeys
from fewkeys.conversion import calibration
from fewkeys.conversion.allocation import Choice, cheapest
from fewkeys.conversion.sensitivity import SensitivityProbe
from tests.data.words import word_tokenizer, words
from tests.stock.families import BUDGETS as TIGHT
from tests.stock.families import TOKENS, assert_close, logits, tiny_model

BUDGETS = {
    "nsa": {"compress_block_size": 1, "select_block_size": 2, "nsa_select_topk": 12, "sliding_window_size": 8},
    "memory_sparse": {"sparse_topk": 24, "recent_window_size": 8, "index_topk_freq": 2},
}
TEXT = torch.randint(3, 97, (10, 120), generator=torch.Generator().manual_seed(1))
DATA = {"data": [words(row.tolist()) for row in TEXT[:8]], "tokenizer": word_tokenizer(), "length": 120}
every_mechanism = pytest.mark.parametrize("mechanism", BUDGETS)


def keys(model):
    return [model.config.keys_read(n, 10**6) for n in range(model.config.num_hidden_layers)]


@settings(max_examples=40)
@given(seed=st.integers(0, 999), n_groups=st.integers(2, 4), budget=st.integers(4, 12))
def test_the_allocation_is_the_best_of_all(seed, n_groups, budget):
    draw = iter(torch.rand(99, generator=torch.Generator().manual_seed(seed)).tolist())
    spans = [(a, b) for a, b in itertools.combinations(range(5), 2) if b - a <= 2]
    choices = [Choice(a, b, n, n * (b - a), next(draw)) for a, b in spans for n in (1, 2, 3)]

    def allowed(plan):
        stops = [0, *(choice.stop for choice in plan)]
        covers = [choice.first for choice in plan] == stops[:-1] and stops[-1] == 4
        return covers and len(plan) <= n_groups and sum(choice.cost for choice in plan) <= budget

    plans = filter(allowed, (plan for n in (2, 3, 4) for plan in itertools.combinations(sorted(choices), n)))
    best = min(plans, key=lambda plan: sum(choice.error for choice in plan))
    assert cheapest(choices, 4, n_groups, budget) == list(best)


@every_mechanism
@torch.no_grad()
def test_a_probe_predicts_what_a_real_model_does(mechanism):
    """With only the last layer sparse, the keys before the queries really are dense attention's."""
    source, budget = tiny_model("qwen2"), TIGHT[mechanism]
    pattern = {"index_topk_freq": 1} if mechanism == "memory_sparse" else {}
    per_layer = {name: [99, 99, 99, value] for name, value in budget.items() if "block" not in name}
    real = fewkeys.convert(source, mechanism, **budget | per_layer | pattern)
    dense, sparse = (logits(model, TOKENS[:1])[0, -9:].log_softmax(1) for model in (source, real))
    model = fewkeys.convert(source, mechanism, **budget)
    probe = SensitivityProbe(fewkeys.convert(source, "dense"), TOKENS[0], 9)
    (heads,) = probe.sparse(model.config, [3])
    expected = (dense.exp() * (dense - sparse)).sum(1)
    assert expected.max() > 1e-3
    assert_close(probe.divergence(3, heads), expected)
    assert_close(probe.divergence(1, probe.calls[1].out), torch.zeros(9))


@every_mechanism
def test_the_budget_goes_to_the_layers_that_matter(mechanism, device):
    source = tiny_model("llama").to(device)
    for layer in source.model.layers[:2]:
        layer.self_attn.o_proj.weight.data *= 1e-3
    uniform, model = (fewkeys.convert(source, mechanism, **BUDGETS[mechanism], **data) for data in ({}, DATA))
    assert sum(keys(model)) <= sum(keys(uniform)) and min(keys(model)[2:]) > max(keys(model)[:2])
    unseen = TEXT[8:].to(device)
    errors = [(logits(x, unseen) - logits(source, unseen)).square().mean() for x in (model, uniform)]
    assert errors[0] < 0.7 * errors[1]
    assert all(torch.equal(weight, source.get_parameter(name)) for name, weight in model.named_parameters())
    if mechanism == "memory_sparse":
        assert model.config.index_topk_pattern.count("F") <= 2


@every_mechanism
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_every_type_calibrates(mechanism, dtype):
    source = tiny_model("llama", num_hidden_layers=2)
    model = fewkeys.convert(source, mechanism, dtype=dtype, **BUDGETS[mechanism], **DATA)
    assert model.dtype == dtype and model.conversion_report.after < 2 * model.conversion_report.source


@every_mechanism
def test_a_result_that_is_worse_is_undone(mechanism, monkeypatch):
    def worst(choices, *limits):
        return cheapest([choice._replace(error=-choice.error) for choice in choices], *limits)

    source = tiny_model("llama")
    monkeypatch.setattr(calibration, "cheapest", worst)
    even, model = (fewkeys.convert(source, mechanism, **BUDGETS[mechanism], **data) for data in ({}, DATA))
    assert model.config.to_dict() == even.config.to_dict() and torch.equal(logits(model), logits(even))
    assert model.conversion_report.after == model.conversion_report.before
    assert "Calibration made the model worse and was undone" in str(model.conversion_report)


def test_the_result_is_checked_on_tokens_that_the_search_did_not_predict():
    passage, n_queries = torch.arange(1000, 1120), 30
    trial = calibration._trial(passage, 97)
    text = trial[-n_queries:][trial[-n_queries:] >= 1000]
    assert trial.shape == passage.shape and trial[0] == passage[0]
    assert len(text) >= n_queries // 2 and text.max() < passage[-n_queries]
    assert torch.isin(trial[-6:], trial[: len(trial) // 2 + 1]).all() and trial[-6:].max() < 97


def test_a_given_pattern_and_sliding_layers_stay():
    budget = BUDGETS["memory_sparse"]
    model = fewkeys.convert(tiny_model("llama"), "memory_sparse", index_topk_pattern="FSSF", **budget, **DATA)
    assert model.config.index_topk_pattern == "FSSF"
    model = fewkeys.convert(tiny_model("qwen2"), "memory_sparse", **budget, **DATA)
    assert model.config.index_topk_pattern == "SFSS" and keys(model)[::2] == [11, 11]


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("llama", {}, "all but covers"),
        ("llama", {"sparse_topk": [4, 4, 8, 8], "recent_window_size": 4}, "chooses sparse_topk for each layer"),
        ("mistral", BUDGETS["memory_sparse"], "keeps its own window"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(family, fields, message):
    with pytest.raises(ValueError, match=message):
        fewkeys.convert(tiny_model(family), "memory_sparse", **fields, **DATA)
