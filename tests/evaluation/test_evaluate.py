import copy
import json
import math
import random

import pytest
import torch
import torch.nn.functional as F

import fewkeys
from fewkeys.data.passages import passages
from fewkeys.evaluation import measure
from fewkeys.evaluation.facts import plant
from fewkeys.evaluation.figures import retrieval
from fewkeys.evaluation.models import keys_read, window_model
from tests.evaluation.support import LENGTH, TEXTS, character_tokenizer, long_model
from tests.stock.families import BUDGETS, TOKENS, assert_close, logits, tiny_model

TOKENIZER = character_tokenizer()
OPTIONS = {"data": TEXTS, "tokenizer": TOKENIZER, "lengths": [LENGTH], "n_facts": 8}
BRIEF = OPTIONS | {"lengths": [200], "n_facts": 1}
SMALL = {"sparse_topk": 40, "recent_window_size": 20, "index_topk_freq": 2, "attention_backend": "tiled"}


@pytest.fixture(autouse=True)
def few_new_tokens(monkeypatch):
    monkeypatch.setattr(measure, "_NEW_TOKENS", 2)


def window_mask(length, window, sinks=4):
    i, j = torch.arange(length)[:, None], torch.arange(length)
    return torch.where((j <= i) & ((i - j < window) | (j < sinks)), 0.0, -torch.inf)[None, None]


def test_figures_match_plain_forwards(device):
    source = long_model().to(device).train()
    report = fewkeys.evaluate(source, "memory_sparse", seed=3, **OPTIONS, **SMALL)
    assert source.training and source.config._attn_implementation == "sdpa"
    assert [(row.name, row.keys_read) for row in report.rows] == [
        *(("dense", LENGTH), ("memory_sparse", 60), ("window of 60", 60))
    ]
    probe = plant(passages(TEXTS, TOKENIZER, LENGTH, 1)[0], TOKENIZER, 8, random.Random(3))
    tokens, sparse = probe.tokens[None].to(device), fewkeys.convert(source, "memory_sparse", **SMALL)
    masked = logits(source.eval(), tokens, attention_mask=window_mask(LENGTH, 56).to(device))
    dense_losses = None
    for row, scores in zip(report.rows, (logits(source, tokens), logits(sparse, tokens), masked), strict=True):
        losses = F.pad(F.cross_entropy(scores[0, :-1], tokens[0, 1:], reduction="none"), (1, 0)).cpu()
        first_bin = probe.text[probe.text < LENGTH / 8]
        late = probe.text[probe.text >= probe.text[-1] - LENGTH // 4]
        answers = sum(losses[fact.answer].sum() for fact in probe.facts) / 8
        assert row.perplexity == pytest.approx(losses[probe.text].mean().exp().item(), rel=1e-3)
        assert row.late_perplexity == pytest.approx(losses[late].mean().exp().item(), rel=1e-3)
        assert row.perplexity_by_position[0] == pytest.approx(losses[first_bin].mean().exp().item(), rel=1e-3)
        assert row.retrieval.answer_loss == pytest.approx(answers.item(), rel=1e-3)
        dense_losses = losses if row.name == "dense" else dense_losses
        assert row.deviation == pytest.approx((losses - dense_losses)[late].abs().mean().item(), abs=1e-3)
        assert sum(part.n_facts for part in row.retrieval_by_depth) == 8
    dense, _, window = report.rows
    assert dense.cache_bytes == 2 * 2 * (LENGTH - 1) * 16 * 4
    assert window.cache_bytes < dense.cache_bytes / 10


def test_kept_lies_between_the_window_and_dense_attention():
    dense, window = torch.tensor([1.0, 3.0]), torch.tensor([11.0, 13.0])
    assert (retrieval(dense, dense, window).kept, retrieval(window, dense, window).kept) == (1, 0)
    half = retrieval(torch.tensor([3.0, 11.0]), dense, window)
    assert (half.answer_loss, half.kept, half.kept_error) == pytest.approx((7, 0.5, 0.3))
    assert retrieval(dense, dense, dense + 0.1).kept is None  # the source cannot retrieve, or the window can


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "olmo2"])
def test_the_window_baseline_is_the_masked_source(family):
    source = tiny_model(family)
    expected = logits(source, attention_mask=window_mask(TOKENS.shape[1], 7))
    assert_close(logits(window_model(source, 11)), expected)
    assert source.config._attn_implementation == "eager"


def test_sliding_layers_count_their_own_window():
    source = tiny_model("gemma3_text", "memory_sparse")  # every second layer slides over 11 keys
    source.config.fewkeys = BUDGETS["memory_sparse"]
    assert keys_read(source.config, 100) == (11 + 8) / 2
    assert keys_read(tiny_model("gemma3_text").config, 100) == (11 + 100) / 2


@pytest.mark.parametrize("family", ["gemma3_text", "qwen2"])
def test_beside_sliding_layers_the_window_reads_as_many_keys(family):
    report = fewkeys.evaluate(long_model(family, num_hidden_layers=4), "memory_sparse", **BRIEF, **SMALL)
    assert [(row.name, row.keys_read) for row in report.rows[1:]] == [("memory_sparse", 35.5), ("window of 60", 35.5)]


def test_a_window_that_llama_ignores_is_not_counted():
    source = tiny_model("llama", sliding_window=5)
    assert keys_read(source.config, 100) == 100
    assert_close(logits(window_model(source, 11)), logits(source, attention_mask=window_mask(TOKENS.shape[1], 7)))


def test_losses_that_are_not_finite(tmp_path):
    source = long_model()
    broken = copy.deepcopy(source)
    broken.lm_head.weight.data[5] = torch.nan
    fewkeys.evaluate(source, broken, **BRIEF).save(tmp_path)
    saved = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert saved["rows"][0]["perplexity"] > 1 and saved["rows"][1]["perplexity"] is None
    with pytest.raises(ValueError, match="not finite"):
        fewkeys.evaluate(broken, source, **BRIEF)


def test_a_source_that_cannot_be_the_reference_is_refused_before_any_forward():
    sparse, adapted = long_model(), long_model()
    sparse.set_attn_implementation("nsa")
    adapted.model.layers[0].self_attn.q_proj.lora_A = torch.nn.Linear(32, 2)
    for source, message in (sparse, "must be dense"), (adapted, "adapters merged"):
        source.register_forward_pre_hook(lambda *_: pytest.fail("the work had started"))
        with pytest.raises(ValueError, match=message):
            fewkeys.evaluate(source, **BRIEF)


def test_other_families_and_loaded_models(tmp_path):
    source = long_model("olmo2")
    shared = fewkeys.GrowingMemoryForCausalLM(
        fewkeys.GrowingMemoryConfig(vocab_size=97, hidden_size=16, num_hidden_layers=2, attention_backend="tiled")
    )
    options = OPTIONS | {"lengths": [LENGTH + 8, LENGTH], "n_facts": 9}
    report = fewkeys.evaluate(source, "memory_sparse", shared, **options, **SMALL)
    names = ["dense", "memory_sparse", "growing_memory", "window of 60", "window of 704"]
    assert [row.name for row in report.rows] == names and source.config.fewkeys is None
    report.save(tmp_path)
    saved = json.loads((tmp_path / "results.json").read_text())
    assert (saved["lengths"], saved["n_facts"]) == ([LENGTH, LENGTH + 8], 9)
    assert all(math.isfinite(part["answer_loss"]) for row in saved["rows"] for part in row["retrieval_by_length"])
    for name in ("perplexity.png", "retrieval.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        (["mosrah"], {}, "Convert first"),
        (["nsa"], {"sparse_topk": 3}, "no setting of nsa"),
        (["nsa"], {"nsa_select_topk": 1}, "nsa_select_topk must be"),
        ([], {"lengths": [4096]}, "2,048 positions"),
        ([], {"lengths": 1400}, "must be a list"),
        ([], {"lengths": [100]}, "no room"),
        ([], {"device": "gpu"}, "no device 'gpu'"),
        ([], {"n_facts": 0}, "at least 1"),
        ([], {"data": ["too short"]}, "Give more text"),
        ([long_model(vocab_size=98)], {}, "another vocabulary"),
        ([long_model(max_position_embeddings=64)], {}, "64 positions"),
        ([], {"tokenizer": None}, "pass its tokenizer"),
        ([], {"tokenizer": "./missing"}, "not a folder"),
    ],
)
def test_mistakes_are_refused_before_any_forward(models, options, message):
    source = long_model()
    source.register_forward_pre_hook(lambda *_: pytest.fail("the work had started"))
    with pytest.raises(ValueError, match=message):
        fewkeys.evaluate(source, *models, **OPTIONS | options)
