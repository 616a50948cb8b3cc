"""A conversion that keeps its own architecture opens sparse without this package, or not at all."""

import json
import sys
from contextlib import closing

import pytest
import torch

from tests.conversion.sources import converted, quick
from tests.hub.models import code_block, contents
from tests.hub.processes import Process
from tests.stock.families import MECHANISMS, assert_close
from tests.stock.sweep import TOKENS, logits

OPEN = """
from transformers import AutoModelForImageTextToText
auto_class = AutoModelForImageTextToText if family == "llava" else AutoModelForCausalLM
model = auto_class.from_pretrained(source, trust_remote_code=True)
"""
RUN = """
output = model.generate(torch.tensor(tokens), max_new_tokens=1, do_sample=False, return_dict_in_generate=True)
cache = output.get("cache") or output["past_key_values"]
result = model(torch.tensor(tokens)).logits.tolist(), cache.mechanism
"""


def assert_runs_as(process, code, model, mechanism, **values):
    found, cache = process.run(code + RUN, tokens=TOKENS.tolist(), **values)
    assert_close(torch.tensor(found), logits(model))
    assert cache == mechanism


@pytest.fixture(scope="module")
def elsewhere(start_bare, tmp_path_factory):
    """A process without the package, which refused a checkpoint while no code had been run."""
    converted("olmo2").save_pretrained(folder := tmp_path_factory.mktemp("olmo2"))
    with start_bare() as process:
        for options in {}, {"trust_remote_code": False}:
            with pytest.raises(pytest.fail.Exception, match=r"ValueError.*nsa"):
                process.run("AutoModelForCausalLM.from_pretrained(source, **options)", source=folder, options=options)
        for name in None, "sdpa", "eager":  # each replaces the name in config.json
            with pytest.raises(pytest.fail.Exception, match=r"ValueError.*needs import fewkeys"):
                process.run(
                    "AutoModelForCausalLM.from_pretrained(source, attn_implementation=x)", source=folder, x=name
                )
        converted("llava").save_pretrained(folder := tmp_path_factory.mktemp("llava"))
        with pytest.raises(pytest.fail.Exception, match=r"ValueError.*needs import fewkeys"):
            process.run("import transformers; transformers.LlamaForCausalLM.from_pretrained(source)", source=folder)
        yield process


@pytest.mark.parametrize(("family", "mechanism"), quick(MECHANISMS * 3, "gemma3_text", "llava"))
def test_opens_sparse_and_saves_again(family, mechanism, elsewhere, tmp_path):
    model, first, again = converted(family, mechanism), tmp_path / "first", tmp_path / "again"
    model.config.auto_map = {"AutoModelForCausalLM": "modeling_own.Model"}  # as Phi-3's has, beside transformers' class
    model.save_pretrained(first)
    assert_runs_as(elsewhere, OPEN, model, mechanism, source=first, family=family)
    elsewhere.run("model.save_pretrained(folder)", folder=again)
    assert contents(again).keys() == contents(first).keys()
    snippet = code_block((again / "README.md").read_text(), "python")
    code = "import contextlib\nwith contextlib.chdir(folder): exec(snippet)"
    assert_runs_as(elsewhere, code, model, mechanism, folder=again, snippet=snippet)


def test_goes_through_the_hub(full, bare, tmp_path):
    (model := converted("gemma3_text")).save_pretrained(tmp_path)
    assert_runs_as(full, "model = load(source); model.push_to_hub('tester/gemma')", model, "nsa", source=tmp_path)
    assert_runs_as(bare, "model = load('tester/gemma'); model.push_to_hub('tester/gemma-again')", model, "nsa")
    assert_runs_as(full, "model = load('tester/gemma-again')", model, "nsa")


def test_its_own_code_refuses_a_newer_format(elsewhere, tmp_path):
    converted("olmo2").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["fewkeys_conversion"]["format_version"] += 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(pytest.fail.Exception, match="Upgrade fewkeys"):
        elsewhere.run("load(source)", source=tmp_path)


@pytest.mark.outside
def test_the_package_may_be_imported_after_two_checkpoints(hub, tmp_path):
    models = {mechanism: converted("olmo2", mechanism) for mechanism in MECHANISMS}
    for mechanism, model in models.items():
        model.save_pretrained(tmp_path / mechanism)
    with closing(Process([sys.executable], tmp_path, hub)) as process:
        process.run("copies = {name: load(name) for name in names}; import fewkeys", names=MECHANISMS)
        for mechanism, model in models.items():
            for code in "model = copies[name]", "model.save_pretrained(name + '2'); model = load(name + '2')":
                assert_runs_as(process, code, model, mechanism, name=mechanism)
            assert process.run("result = model.cache_class.__module__").startswith("fewkeys.")
