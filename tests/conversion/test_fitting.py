import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import fewkeys
from fewkeys.conversion import PoorFitError, fitting
from tests.conversion.test_convert import storages
from tests.data.words import BOS, word_tokenizer, words
from tests.stock.families import TOKENS, assert_close, logits, tiny_model

LENGTH = 64
TEXT = torch.randint(3, 97, (24, LENGTH - 1), generator=torch.Generator().manual_seed(1))
DATA = {"data": [words(row.tolist()) for row in TEXT], "tokenizer": word_tokenizer(), "length": LENGTH}
FIELDS = {"growing_memory": {}, "mosrah": {"window_size": 6, "n_sink": 1}}
both = pytest.mark.parametrize("mechanism", FIELDS)


def fitted(source, mechanism, **options):
    return fewkeys.convert(source, mechanism, **{**DATA, "steps": 0, **FIELDS[mechanism], **options})


def divergence(model, source):
    """On tokens that are not in the data."""
    ours, theirs = (logits(one, TOKENS.to(one.device)).float().log_softmax(2).cpu() for one in (model, source))
    return float(F.kl_div(ours, theirs, log_target=True, reduction="sum")) / TOKENS.numel()


@pytest.fixture
def seen(monkeypatch):
    """What a recipe was given, and a copy of the model that it started from."""
    seen = {}
    for mechanism, recipe in fitting.RECIPES.items():

        def improve(model, job, improve=recipe.improve):
            seen.update(start=copy.deepcopy(model), job=job)
            return improve(model, job)

        monkeypatch.setitem(fitting.RECIPES, mechanism, recipe._replace(improve=improve))
    return seen


@both
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
        ("mistral", {"num_hidden_layers": 2}),
        ("qwen2", {"layer_types": ["full_attention"] * 2 + ["sliding_attention"] * 2}),
        ("qwen3", {"head_dim": 12, "num_hidden_layers": 2}),
        ("smollm3", {"no_rope_layer_interval": 4, "tie_word_embeddings": False}),
    ],
)
def test_the_fit_comes_closer_to_each_family(mechanism, family, fields, seen, device):
    source = tiny_model(family, **fields).to(device)
    model = fitted(source, mechanism, steps=8)
    assert divergence(seen["job"].teacher, source) < 1e-6
    assert divergence(model, source) < divergence(seen["start"], source)
    assert {weight.device.type for weight in model.parameters()} == {device}


def test_distillation_improves_on_least_squares():
    source, mechanism = tiny_model("llama", num_hidden_layers=2), "growing_memory"
    assert divergence(fitted(source, mechanism, steps=48), source) < 0.9 * divergence(fitted(source, mechanism), source)


@both
def test_the_report_is_on_passages_that_were_not_fitted_on(mechanism, seen):
    source, data = tiny_model("llama"), {"data": DATA["data"][:8]}
    report = (model := fitted(source, mechanism, **data)).conversion_report
    given = F.pad(TEXT[:8], (1, 0), value=BOS)
    held_out = given[~(given[:, None] == seen["job"].passages).all(2).any(1)]
    models = source, seen["start"], model
    expected = [float(F.cross_entropy(logits(one, held_out)[:, :-1].mT, held_out[:, 1:]).exp()) for one in models]
    assert dataclasses.astuple(report)[:5] == pytest.approx((*expected, 2, LENGTH), rel=1e-4)


@both
def test_a_fit_repeats_in_any_mode_and_leaves_the_source_and_the_generator_alone(mechanism):
    source = tiny_model("llama", num_hidden_layers=2, attention_dropout=0.5).train()
    weights, state = copy.deepcopy(source.state_dict()), torch.get_rng_state()
    model = fitted(source, mechanism, steps=8)
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(source.state_dict(), weights, rtol=0, atol=0)
    assert source.training and not model.training and not storages(model) & storages(source)
    assert all(weight.requires_grad and weight.grad is None for one in (source, model) for weight in one.parameters())
    torch.manual_seed(5)
    with torch.inference_mode(), torch.autocast("cpu"):
        again = fitted(copy.deepcopy(source), mechanism, steps=8)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_folder_with_its_tokenizer_converts_and_the_result_saves(mechanism, dtype, tmp_path):
    tiny_model("llama", num_hidden_layers=2).to(dtype).save_pretrained(tmp_path / "source")
    word_tokenizer().save_pretrained(tmp_path / "source")
    model = fitted(tmp_path / "source", mechanism, tokenizer=None, length=None, steps=8)
    model.save_pretrained(tmp_path / "converted")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "converted")
    assert {weight.dtype for weight in loaded.parameters()} == {dtype}
    assert torch.equal(logits(loaded), logits(model))


@both
def test_a_poor_fit_raises_and_keeps_the_work(mechanism, monkeypatch):
    def ruin(model, job):
        model.lm_head.weight.mul_(30)
        return model

    monkeypatch.setitem(fitting.RECIPES, mechanism, fitting.RECIPES[mechanism]._replace(improve=ruin))
    with pytest.raises(PoorFitError, match="far worse") as caught:
        fitted(tiny_model("llama", num_hidden_layers=2), mechanism)
    assert caught.value.model.config.mechanism == mechanism


@pytest.mark.parametrize(("idle", "sets"), [([2], [1, 2, 1]), ([1, 3], [2, 2]), ([2, 3], [1, 3])])
def test_the_layers_that_cost_nothing_are_the_ones_that_share(idle, sets):
    source = tiny_model("llama")
    for n in idle:
        source.model.layers[n].self_attn.o_proj.weight.data.zero_()
    model = fitted(source, "growing_memory", cache_saving=len(idle) / 4)
    assert model.config.kv_share_group == sets
    assert_close(logits(model), logits(source))


def test_given_sets_are_kept_and_the_memory_is_tuned():
    model = fitted(tiny_model("llama"), "growing_memory", kv_share_group=[1, 2, 1], steps=8)
    assert model.config.kv_share_group == [1, 2, 1]
    assert all(layer.self_attn.memory_gate.weight != 0 for layer in model.model.layers[1:])


def test_mosrah_starts_as_window_only_attention(seen):
    fitted(tiny_model("llama"), "mosrah")
    key, query = torch.arange(43), torch.arange(43)[:, None]
    shown = (key <= query) & ((query - key < 6) | (key < 1))
    mask = torch.where(shown, 0.0, -torch.inf).expand(2, 1, -1, -1)
    assert_close(logits(seen["start"]), logits(tiny_model("llama"), attention_mask=mask))


@pytest.mark.parametrize("n_routed", [2, 6])
def test_routed_heads_take_over_the_heads_that_need_the_past(n_routed):
    source = tiny_model("llama", rope_parameters={"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0})
    for n, layer in enumerate(source.model.layers):  # two heads count, and each layer has another two
        layer.self_attn.o_proj.weight.data.view(32, 4, 8)[:, [n, n - 1]] = 0
    assert divergence(fitted(source, "mosrah", num_selected_heads=n_routed), source) < 1e-3


@pytest.mark.parametrize("routing", ["balanced", "topk"])
def test_sparse_routing_also_beats_the_window(routing, seen):
    source = tiny_model("llama", num_hidden_layers=2)
    model = fitted(source, "mosrah", num_mosrah_heads=4, num_selected_heads=2, routing=routing, steps=8)
    assert divergence(model, source) < divergence(seen["start"], source)
    assert model(TOKENS).head_load.all()


@pytest.mark.parametrize(
    ("family", "fields", "windows"),
    [("qwen2", {}, [11, 16, 11, 16]), ("smollm3", {"no_rope_layer_interval": 2}, [16, 128, 16, 128])],
)
def test_sliding_layers_and_those_without_rope_keep_their_reach(family, fields, windows):
    assert fewkeys.convert(tiny_model(family, **fields), "mosrah", steps=0, **DATA).config.window_size == windows


@pytest.mark.parametrize(
    ("family", "mechanism", "options", "message"),
    [
        ("llama", "mosrah", {"data": DATA["data"][:3]}, "Give more text"),
        ("llama", "mosrah", {"tokenizer": None}, "pass its tokenizer"),
        ("llama", "mosrah", {"tokenizer": word_tokenizer(200), "data": ["w150 " * 999]}, "tokens that the model"),
        ("llama", "mosrah", {"window_size": 63}, "teach the routed heads nothing"),
        ("llama", "mosrah", {"length": 129}, "max_position_embeddings"),
        ("llama", "mosrah", {"device": "cuda:99"}, "no device 'cuda:99'"),
        ("llama", "mosrah", {"steps": -1}, "steps must be"),
        ("llama", "mosrah", {"cache_saving": 0.5}, "belongs to growing_memory"),
        ("llama", "mosrah", {"sparse_topk": 5}, "mosrah has no setting sparse_topk"),
        ("llama", "mosrah", {"num_mosrah_heads": 3}, "a divisor"),
        ("gpt2", "mosrah", {}, "not gpt2"),
        ("llama", "growing_memory", {"cache_saving": 25}, "between 0 and 1"),
        ("llama", "growing_memory", {"cache_saving": 0.9}, "only 3 follow"),
        ("llama", "growing_memory", {"cache_saving": 0.5, "kv_share_group": 2}, "only one"),
        ("llama", "growing_memory", {"normalize_kv_input": False}, "would break"),
        ("llama", "growing_memory", {"sliding_window": 8}, "would break"),
        ("qwen2", "growing_memory", {}, "only 0 follow"),
        ("qwen2", "growing_memory", {"kv_share_group": 2}, "another window"),
    ],
)
def test_refusals_come_before_the_weights_are_read(family, mechanism, options, message, monkeypatch):
    monkeypatch.delattr("fewkeys.conversion.api.with_weights")
    with pytest.raises(ValueError, match=message):
        fitted(tiny_model(family), mechanism, **options)
