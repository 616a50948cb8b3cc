"""Fitting and evaluation on an accelerator. Name this file to pytest, with `--device standin` or `cuda`."""

import pytest
import torch

import fewkeys
from fewkeys.evaluation import measure
from fewkeys.evaluation.timing import time_generation
from tests.evaluation.support import TEXTS, character_tokenizer, long_model
from tests.stock.families import TOKENS

OPTIONS = {
    "nsa": {"select_block_size": 2, "nsa_select_topk": 4, "sliding_window_size": 2},
    "memory_sparse": {"sparse_topk": 5, "recent_window_size": 3},
    "growing_memory": {"steps": 4},
    "mosrah": {"window_size": 6, "steps": 1},
}
DATA = {"data": [TEXTS[0][:70]], "tokenizer": character_tokenizer(), "length": 16}


@pytest.mark.parametrize("mechanism", OPTIONS)
def test_a_fit_ends_as_on_the_cpu(mechanism, device):
    source = long_model()
    expected = fewkeys.convert(source, mechanism, **DATA, **OPTIONS[mechanism])
    model = fewkeys.convert(source, mechanism, device=device, **DATA, **OPTIONS[mechanism])
    assert {weight.device.type for weight in model.parameters()} == {device} and source.device.type == "cpu"
    assert model.config.to_dict() == expected.config.to_dict()
    ours, theirs = ((x.source, x.before, x.after) for x in (model.conversion_report, expected.conversion_report))
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_default_device_changes_no_result(device, monkeypatch):
    monkeypatch.setattr(measure, "_NEW_TOKENS", 2)
    source, options = long_model(num_hidden_layers=1).to(device), DATA | OPTIONS["mosrah"]

    def results():
        model = fewkeys.convert(source, "mosrah", **options)
        report = fewkeys.evaluate(source, source, data=TEXTS, tokenizer=DATA["tokenizer"], lengths=[200], n_facts=1)
        return model.conversion_report.after, report.rows[1].perplexity

    expected = results()
    with torch.device(device):
        assert results() == pytest.approx(expected, rel=1e-5)


def test_no_timed_step_is_the_first_of_its_length(device, monkeypatch):
    model, lengths = fewkeys.convert(long_model(num_hidden_layers=1), "nsa", device=device), []
    at = model.model.rope.at
    monkeypatch.setattr(model.model.rope, "at", lambda x, dtype: lengths.append(int(x.max()) + 1) or at(x, dtype))
    time_generation(model, TOKENS[:1, :5], min_new_tokens=6, max_new_tokens=6)
    assert lengths == 2 * list(range(5, 11))
