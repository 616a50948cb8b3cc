import json
from dataclasses import fields
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from transformers import AutoModelForCausalLM

import fewkeys
from tests.contract.cases import CLASSES
from tests.hub.models import TOKENS, code_block, tiny, tiny_llama

CARDS = Path(__file__).parents[2] / "model_cards"
every_mechanism = pytest.mark.parametrize("name", CLASSES)


def saved_card(model, folder):
    model.save_pretrained(folder)
    return ModelCard.load(folder / "README.md")


@every_mechanism
def test_a_saved_card_has_metadata_settings_and_the_mechanisms_page(name, tmp_path):
    model = tiny(name)
    card = saved_card(model, tmp_path)
    assert card.data.to_dict() == dict(
        library_name="transformers", pipeline_tag="text-generation", tags=["fewkeys", name]
    )
    rebuilt = type(model.config)(**json.loads(code_block(card.text, "json")))
    differing = {x.name for x in fields(rebuilt) if getattr(rebuilt, x.name) != getattr(model.config, x.name)}
    assert differing <= {"architectures", "dtype", "attention_backend"}
    for heading in ("When to choose it", "Limits", "Cache", "Credits"):
        assert f"\n### {heading}\n" in card.text


@every_mechanism
@torch.no_grad()
def test_the_cache_formula_is_the_caches_size(name):
    model, n = tiny(name), 24
    config, cache = model.config, model.cache_class(model.config)
    model(TOKENS[:1, :n], past_key_values=cache)
    numbers = eval(code_block((CARDS / f"{name}.md").read_text(), "text"), config.to_dict() | {"n": n})
    layers = len(config.layer_sets) if name == "growing_memory" else config.num_hidden_layers
    # The rest is what each card lists below its formula.
    assert 4 * numbers * layers <= cache.nbytes <= 1.05 * 4 * numbers * layers


def test_our_card_follows_the_model(tmp_path):
    tiny("nsa").save_pretrained(tmp_path)
    assert "mosrah" in saved_card(tiny("mosrah"), tmp_path).data.tags


@pytest.mark.parametrize(
    "edit",
    [
        lambda card: b"Mine, in Latin-1: \xe9",
        lambda card: b"",
        lambda card: card + b"An afterword.",
        lambda card: card.replace(b"## Use", b"## Usage"),
        lambda card: card.replace(b"tags:", b"license: mit\ntags:"),
    ],
    ids=["own", "empty", "appended", "text", "metadata"],
)
def test_a_card_that_the_user_touched_stays(edit, tmp_path):
    tiny("nsa").save_pretrained(tmp_path)
    file = tmp_path / "README.md"
    file.write_bytes(edited := edit(file.read_bytes()))
    tiny("mosrah").save_pretrained(tmp_path)
    assert file.read_bytes() == edited


@pytest.mark.parametrize(
    ("source_card", "expected"),
    [
        (None, {}),
        ("MIT is mentioned, but there is no metadata.", {}),
        ("---\nlicense: [unclosed\n---\n", {}),
        ("---\nlicense: mit\nbase_model: its/own-base\n---\n", {"license": "mit"}),
        ("---\nlicense: other\nlicense_name: x\nlicense_link: LICENSE\n---\n", dict(license="other", license_name="x")),
    ],
    ids=["no card", "no metadata", "bad metadata", "licence", "other licence"],
)
def test_a_local_source_gives_its_licence_and_never_its_path(source_card, expected, tmp_path):
    tiny_llama().save_pretrained(source := tmp_path / "private-source")
    if source_card:
        (source / "README.md").write_text(source_card)
    fewkeys.convert(source, "memory_sparse").save_pretrained(tmp_path / "first")
    card = saved_card(AutoModelForCausalLM.from_pretrained(tmp_path / "first"), tmp_path / "again")
    assert {key: x for key, x in card.data.to_dict().items() if key.startswith(("license", "base_"))} == expected
    assert "private-source" not in str(card) + (tmp_path / "again" / "config.json").read_text()
    assert str(tmp_path) not in str(card)


def test_users_text_stays_text(tmp_path):
    model, text = tiny("nsa"), 'a")\n```\n---\n<b>bold</b> ![x](y) {z} *i*'
    model.config.card_metadata = {"base_model": text, "license": text}
    card = saved_card(model, tmp_path)
    assert card.data.base_model == card.data.license == text
    page = MarkdownIt().render(card.text)
    assert page.count("&lt;b&gt;bold&lt;/b&gt; ![x](y) {z} *i*") == 3 and page.count("<pre>") == 3
    assert text in compile(code_block(card.text, "python"), "snippet", "exec").co_consts


def test_metadata_of_any_type_makes_a_valid_card_and_config(tmp_path):
    model = tiny("nsa")
    model.config.card_metadata = {
        "language": ("en", "fr"),
        "tags": {"b", "a"},
        "datasets": [Path("some/data")],
        "scores": {1: np.float32(0.5), (2, 3): np.arange(2)},
        "day": date(2020, 1, 2),
    }
    metadata = saved_card(model, tmp_path).data.to_dict()
    assert metadata["language"] == ["en", "fr"] and metadata["tags"] == ["fewkeys", "nsa", "a", "b"]
    assert metadata["datasets"] == ["some/data"] and metadata["scores"] == {"1": 0.5, "[2, 3]": [0, 1]}
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.card_metadata["day"] == "2020-01-02"


def test_metadata_that_makes_no_card_is_refused_when_the_model_is_built():
    with pytest.raises(ValueError, match="card_metadata"):
        fewkeys.convert(tiny_llama(), "nsa", card_metadata={"eval_results": ["good"]})
