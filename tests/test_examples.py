"""The examples in the README and the manual run as they stand."""

import json
import random
import re
from pathlib import Path

import huggingface_hub
import pytest
import torch
from transformers import AutoModelForCausalLM

import fewkeys
from fewkeys.cli import main
from fewkeys.compat import CACHE_NAME
from fewkeys.conversion.fitting import RECIPES
from fewkeys.modeling.mechanisms import MECHANISMS
from tests.data.words import BOS, word_tokenizer, words
from tests.stock.families import BUDGETS, assert_close, assert_differs, generated_logits, logits, tiny_model

ROOT, NAME = Path(__file__).parents[1], "HuggingFaceTB/SmolLM2-135M"


def run_examples(page):
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL):
        exec(example, namespace)
    return namespace


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stand_in(monkeypatch):
    """Puts a tiny model in a folder with the examples' model id as its path, and scales the defaults down to suit."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for mechanism, budget in BUDGETS.items():
        config_class = MECHANISMS[mechanism].config_class
        monkeypatch.setattr(config_class, "pretrained_defaults", config_class.pretrained_defaults | budget)
    monkeypatch.setitem(RECIPES, "growing_memory", RECIPES["growing_memory"]._replace(steps=4))
    Path("books").mkdir()
    Path("books/book.txt").write_text(words(random.Random(0).choices(range(3, 97), k=9000)))

    def save(**fields):
        model = tiny_model("llama", **{"num_hidden_layers": 2, "pad_token_id": None, "eos_token_id": None, **fields})
        for part in model, word_tokenizer():
            part.save_pretrained(NAME)
        return model

    return save


def test_readme(capsys):
    """Downloads SmolLM2-135M, as a reader would."""
    names = run_examples("README.md")
    assert "Paris" in capsys.readouterr().out
    assert names["reloaded"].config.mechanism == "memory_sparse"
    assert names["model"].config.mechanism == "mosrah"


@pytest.mark.parametrize("mechanism", ["nsa", "memory_sparse", "growing_memory"])
def test_a_mechanisms_page_builds_its_model(mechanism):
    assert run_examples(f"docs/{mechanism}.md")["model"].config.mechanism == mechanism


def test_routed_heads_on_their_own():
    names = run_examples("docs/mosrah.md")
    assert names["out"][names["active"]].abs().min() > 0
    assert not names["out"][~names["active"]].any()


@pytest.fixture
def contributed():
    yield run_examples("CONTRIBUTING.md")
    del MECHANISMS["recent"]


def test_the_contributed_mechanism_is_a_sliding_window_on_every_route(contributed):
    expected = generated_logits(tiny_model("mistral"))
    by_name = tiny_model("mistral", "recent", sliding_window=None)
    assert_close(generated_logits(fewkeys.convert(by_name, "recent", n_recent=11)), expected)
    by_name.config.fewkeys = {"n_recent": 11}
    assert_close(generated_logits(by_name), expected)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_the_commands_take_the_contributed_mechanism(contributed, family, capsys):
    for part in tiny_model(family, num_hidden_layers=1), word_tokenizer():
        part.save_pretrained("source")
    Path("text.txt").write_text(words(range(3, 90)))
    for line in (
        "convert source --attention recent --set n_recent=3 --output converted",
        "train converted --data text.txt --length 16 --max-steps 1 --lr 1e-9 --output trained --device cpu",
        "generate trained --prompt w5 --max-new-tokens 2",
    ):
        main(line.split())
    assert "tokens with recent" in capsys.readouterr().err
    expected = tiny_model(family, "recent", num_hidden_layers=1, fewkeys={"n_recent": 3})
    assert_close(logits(AutoModelForCausalLM.from_pretrained("trained")), logits(expected))


@pytest.mark.parametrize(("name", "cause"), [("nsa", "name"), ("my_sdpa", "name"), ("mine", "model_type")])
def test_a_mechanism_cannot_take_anothers_place(name, cause):
    config_class = type("MyConfig", (fewkeys.WindowConfig,), {"mechanism": name})
    with pytest.raises(ValueError, match=f"The {cause} .* is taken"):
        fewkeys.register_mechanism(type("Mine", (fewkeys.WindowForCausalLM,), {"config_class": config_class}))


def test_pretrained(stand_in):
    source, model = stand_in(), run_examples("docs/pretrained.md")["model"]
    assert_close(logits(model), logits(source))
    model.set_attn_implementation("nsa")
    assert_close(logits(model), logits(source))  # the example's budget covers these tokens, and the default does not
    model.config.fewkeys = {}
    assert_differs(logits(model), logits(source))


def test_generation(stand_in):
    stand_in()
    names = run_examples("docs/generation.md")
    model, prompt = names["model"], names["prompt"]
    assert prompt[0, 0] == BOS and BOS not in prompt[0, 1:]
    assert torch.equal(names["answer"], model.generate(prompt, max_new_tokens=5))
    assert fewkeys.NSACache.load("document.safetensors", model).get_seq_length() == names["document"].shape[1]
    assert names["cache"].get_max_length() == 512


def test_prefill(stand_in, capsys):
    stand_in(max_position_embeddings=4096)
    run_examples("docs/prefill.md")
    assert 0 < float(capsys.readouterr().out) < 2 * 1500


def test_decoding(stand_in):
    stand_in()
    model = run_examples("docs/decoding.md")["model"]
    assert model(torch.tensor([[1, 2, 3]]))[CACHE_NAME].layers[0].tensors["keys"].dtype == torch.int8


def test_tracing(stand_in):
    stand_in(num_hidden_layers=23)
    Path(NAME).rename(f"{NAME}-Instruct")
    assert len(run_examples("docs/tracing.md")["trace"].positions(layer=22)) == 4 + 3
    assert Path("reads.png").exists() and Path("reads.html").exists()


def test_hub(stand_in):
    source, names = stand_in(), run_examples("docs/hub.md")
    assert_close(logits(names["model"]), logits(fewkeys.convert(source, "nsa")))
    assert {"modeling_fewkeys.py", "README.md"} <= {file.name for file in Path("smol-nsa").iterdir()}
    assert names["config"].card_metadata["license"] == "mit"


def test_converting(stand_in, capsys):
    stand_in()
    assert len(run_examples("docs/converting.md")["memory"]) == 3 * 2
    assert "Held-out perplexity" in capsys.readouterr().out
    sparse, shared = (AutoModelForCausalLM.from_pretrained(f"smollm2-{x}").config for x in ("sparse", "shared"))
    assert sparse.sparse_topk == 768 and shared.layer_sets == [range(2)]


def test_evaluating(stand_in, capsys):
    stand_in(max_position_embeddings=8192, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    run_examples("docs/evaluating.md")
    assert {"dense", "nsa", "memory_sparse"} <= set(capsys.readouterr().out.split())
    assert json.loads(Path("evaluation/results.json").read_text())["rows"][1]["name"] == "nsa"
