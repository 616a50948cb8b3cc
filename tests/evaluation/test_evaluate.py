import copy
import json
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fewkeys
from fewkeys.compat import CACHE_NAME
from fewkeys.data.facts import make_probes
from fewkeys.evaluation import measure
from fewkeys.evaluation.figures import retrieval
from fewkeys.evaluation.measure import Answers
from fewkeys.evaluation.models import keys_read, window_model
from fewkeys.evaluation.timing import time_generation
from fewkeys.utils.loading import auto_class
from tests.evaluation.support import LENGTH, TEXTS, character_tokenizer, long_model
from tests.stock import tiny
from tests.stock.families import BUDGETS, TOKENS, assert_close, logits, tiny_model

TOKENIZER = character_tokenizer()
OPTIONS = {"data": TEXTS, "tokenizer": TOKENIZER, "lengths": [LENGTH], "n_facts": 4}
BRIEF = OPTIONS | {"lengths": [200], "n_facts": 1}
SMALL = {"sparse_topk": 40, "recent_window_size": 20, "index_topk_freq": 2, "attention_backend": "tiled"}


@pytest.fixture(autouse=True)
def few_new_tokens(monkeypatch):
    monkeypatch.setattr(measure, "_NEW_TOKENS", 2)


def window_mask(length, window, sinks=4):
    i, j = torch.arange(length)[:, None], torch.arange(length)
    return torch.where((j <= i) & ((i - j < window) | (j < sinks)), 0.0, -torch.inf)[None, None]


def probe_of(length, n_facts, seed=0):
    counts = {"codes": n_facts, "chains": n_facts // 4, "lists": n_facts // 4}
    (probe,) = make_probes(TEXTS, TOKENIZER, [length], counts, seed=seed)[length]
    return probe


def answer_log_probabilities(forward, probe, task="codes"):
    """Of each answer's scored tokens, and those tokens, from one plain forward per question."""
    for question in (question for question in probe.questions if question.task == task):
        tokens = torch.cat([probe.tokens, question.prompt, question.answer[:-1]])[None]
        scores = forward(tokens)[0, -len(question.answer) :].cpu().log_softmax(-1)
        yield scores[question.scored], question.answer[question.scored]


def answer_loss(forward, probe, task="codes"):
    losses = [F.nll_loss(*pair, reduction="sum") for pair in answer_log_probabilities(forward, probe, task)]
    return float(sum(losses) / len(losses))


def test_figures_match_plain_forwards(device):
    source = long_model().to(device).train()
    report = fewkeys.evaluate(source, "memory_sparse", seed=3, **OPTIONS, **SMALL)
    assert source.training and source.config._attn_implementation == "sdpa"
    assert [(row.name, row.keys_read) for row in report.rows] == [
        *(("dense", LENGTH), ("memory_sparse", 60), ("window of 60", 60))
    ]
    probe, sparse = probe_of(LENGTH, 4, seed=3), fewkeys.convert(source.eval(), "memory_sparse", **SMALL)
    forwards = [
        lambda x: logits(source, x.to(device)),
        lambda x: logits(sparse, x.to(device)),
        lambda x: logits(source, x.to(device), attention_mask=window_mask(x.shape[1], 56).to(device)),
    ]
    dense_losses, dense_answers = None, {}
    for row, forward in zip(report.rows, forwards, strict=True):
        scores = forward(probe.tokens[None]).cpu()
        losses = F.pad(F.cross_entropy(scores[0, :-1], probe.tokens[1:], reduction="none"), (1, 0))
        first_bin = probe.text[probe.text < LENGTH / 8]
        late = probe.text[probe.text >= probe.text[-1] - LENGTH // 4]
        assert row.perplexity == pytest.approx(losses[probe.text].mean().exp().item(), rel=1e-3)
        assert row.late_perplexity == pytest.approx(losses[late].mean().exp().item(), rel=1e-3)
        assert row.perplexity_by_position[0] == pytest.approx(losses[first_bin].mean().exp().item(), rel=1e-3)
        dense_losses = losses if row.name == "dense" else dense_losses
        assert row.deviation == pytest.approx((losses - dense_losses)[late].abs().mean().item(), abs=1e-3)
        assert sum(part.n_facts for part in row.retrieval_by_depth) == 4
        assert list(row.tasks) == ["codes", "chains", "lists"] and row.retrieval == row.tasks["codes"]
        for task, result in row.tasks.items():
            own = list(answer_log_probabilities(forward, probe, task))
            pairs = zip(own, dense_answers.setdefault(task, own), strict=True)
            kl = sum(F.kl_div(x, y, reduction="sum", log_target=True) for (x, _), (y, _) in pairs)
            loss = sum(F.nll_loss(*pair, reduction="sum") for pair in own)
            assert result.answer_loss == pytest.approx(float(loss) / len(own), rel=1e-3)
            assert result.answer_kl == pytest.approx(float(kl) / len(own), rel=1e-2, abs=1e-4)
            assert (result.answer_kl > 0.01) == (row.name != "dense")
        n_keys = torch.arange(1.0, len(probe.tokens) + 1).clamp(max=row.keys_read)
        assert row.prompt_keys_read == pytest.approx(float(n_keys.mean()), rel=0.005)
    dense, _, window = report.rows
    assert dense.cache_bytes == 2 * 2 * (len(probe.tokens) + 2) * 16 * 4
    assert window.cache_bytes < dense.cache_bytes / 10


def test_an_answer_is_right_when_every_scored_token_is_the_likeliest():
    probe = probe_of(LENGTH, 4)
    wholes = [[*probe.tokens.tolist(), *q.prompt.tolist(), *q.answer.tolist()] for q in probe.questions]

    def knowing(misses):
        """Looks the answers up, but for the token of each that `misses` numbers."""
        model, seen = long_model("gpt2", num_hidden_layers=1), []

        def boost(_, __, inputs, output):
            new = inputs["input_ids"][0].tolist()
            seen[output[CACHE_NAME].get_seq_length() - len(new) :] = new
            for question, whole, miss in zip(probe.questions, wholes, misses, strict=True):
                if (n := len(seen) - len(whole) + len(question.answer)) >= 0 and seen == whole[: len(seen)]:
                    output.logits[0, -1, whole[len(seen)]] += -99 if n == miss else 99

        model.register_forward_hook(boost, with_kwargs=True)
        return model

    *_, chain, listing = probe.questions
    connecting_word = int((~listing.scored).nonzero()[0])
    models = knowing([0, *[None] * 5]), knowing([None, 3, 5, None, len(chain.answer) - 1, connecting_word])
    report = fewkeys.evaluate(*models, **OPTIONS, perplexity=False, window=False)
    counts = [[(task.right, task.lost) for task in row.tasks.values()] for row in report.rows]
    assert counts == [[(3, 0), (1, 0), (1, 0)], [(2, 2), (0, 1), (1, 0)]]


def read_lengths(model):
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    return lengths


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_each_model_reads_a_passage_once(family):
    source = long_model(family, num_hidden_layers=4)
    lengths = read_lengths(source)  # the models that share its weights copy the hook
    options = OPTIONS | {"n_facts": 3, "perplexity": False, "window": False}
    report = fewkeys.evaluate(source, "memory_sparse", source, **options, **SMALL)
    assert len(report.rows) == 3 and report.rows[1].perplexity is None and "perplexity" not in str(report)
    assert 3 * len(probe_of(LENGTH, 3).tokens) < sum(lengths) < 3 * (LENGTH + 200)
    assert report.rows[2].retrieval.answer_kl < 1e-4  # on transformers' own cache


@pytest.mark.parametrize("family", ["lfm2", "recurrent_gemma", "minimax", "gemma3"])
def test_hybrids_and_vision_language_models_answer_as_in_a_plain_forward(family, monkeypatch):
    monkeypatch.setitem(tiny.SIZES, "max_position_embeddings", 512)
    config = tiny.tiny_config(family)
    source, options = tiny.build(auto_class(config), config, "sdpa"), OPTIONS | {"lengths": [300], "n_facts": 2}
    report = fewkeys.evaluate(source, "memory_sparse", **options, **SMALL)
    sparse = fewkeys.convert(source, "memory_sparse", **SMALL)
    for row, model in zip(report.rows, (source, sparse), strict=False):
        expected = answer_loss(lambda x, model=model: logits(model, x, use_cache=False), probe_of(300, 2))
        assert row.retrieval.answer_loss == pytest.approx(expected, rel=1e-4)


def test_a_generation_config_changes_no_figure():
    source = long_model()
    expected = fewkeys.evaluate(source, "nsa", **BRIEF).rows[0].retrieval
    settings = {"do_sample": True, "num_beams": 2, "cache_implementation": "static", "no_repeat_ngram_size": 1}
    source.generation_config.update(**settings, eos_token_id=TOKENIZER.convert_tokens_to_ids(" "))
    assert fewkeys.evaluate(source, "nsa", **BRIEF).rows[0].retrieval == expected


@pytest.mark.parametrize("family", ["llama", "qwen2"])  # the second has a layer that slides over 11 keys
def test_a_long_prompt_is_read_as_in_generate_and_scored_as_in_a_forward(family):
    layers = {"layer_types": ["sliding_attention", "full_attention"]} if family == "qwen2" else {}
    source, probe = long_model(family, max_position_embeddings=4096, **layers), probe_of(2500, 1)
    settings = SMALL | {"prefill_threshold": 0.0}  # so generate() reads the prompt densely
    options = BRIEF | {"lengths": [2500], "window": False}
    dense, row = fewkeys.evaluate(source, "memory_sparse", **options, **settings).rows
    assert row.prompt_keys_read == pytest.approx(dense.prompt_keys_read, rel=0.01)
    assert dense.prompt_keys_read == pytest.approx(
        (len(probe.tokens) / 2 + 11) / 2 if layers else len(probe.tokens) / 2, rel=0.01
    )
    scores = logits(fewkeys.convert(source, "memory_sparse", **settings), probe.tokens[None])[0]
    loss = F.cross_entropy(scores[probe.text - 1], probe.tokens[probe.text])
    assert row.perplexity == pytest.approx(float(loss.exp()), rel=1e-4) and row.deviation > 0.01


def answers(losses):
    return Answers(torch.tensor(losses) < 2, torch.tensor(losses), torch.zeros(len(losses)))


def test_kept_lies_between_the_window_and_dense_attention():
    dense, window = answers([1.0, 3.0]), answers([11.0, 13.0])
    assert (retrieval(dense, dense, window).kept, retrieval(window, dense, window).kept) == (1, 0)
    half = retrieval(answers([3.0, 11.0]), dense, window)
    assert (half.answer_loss, half.answer_loss_error, half.kept, half.kept_error) == pytest.approx((7, 4, 0.5, 0.3))
    assert retrieval(dense, dense, answers([1.1, 3.1])).kept is None  # the source cannot retrieve, or the window can


def test_the_verdict():
    report = fewkeys.evaluate(long_model(), "nsa", **BRIEF)
    assert "too few to judge" in report.verdict and str(report).endswith(report.verdict)

    def having(row, right, lost):
        tasks = {"codes": replace(row.retrieval, n_facts=120, right=right, lost=lost)}
        return replace(row, tasks=tasks, prefill_seconds=1 if lost else 2)

    for right, lost, word in (97, 5, "keeps the"), (94, 10, "may lose"), (94, 6, "loses"):
        rows = [having(report.rows[0], 100, 0), having(report.rows[1], right, lost)]
        assert replace(report, rows=rows).verdict == (
            f"Verdict at 200 tokens, where dense has 100 of 120 right: nsa {word} answers ({right} right, "
            "first token 2.0x as fast)."
        )


def test_a_long_prompt_shows_progress_and_leaves_no_hook(monkeypatch, capsys):
    monkeypatch.setattr("fewkeys.utils.progress._DELAY", 0)
    monkeypatch.setattr("fewkeys.utils.progress._LOG_INTERVAL", 0)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    model = long_model()
    time_generation(model, torch.full((1, 1100), 5), max_new_tokens=2)
    assert "Reading 1,100 tokens:  50%" in capsys.readouterr().err
    assert not any(module._forward_hooks for module in model.modules())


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
    options = OPTIONS | {"lengths": [308, 300], "n_facts": 2, "n_chains": 1}
    report = fewkeys.evaluate(source, "memory_sparse", shared, **options, **SMALL)
    names = ["dense", "memory_sparse", "growing_memory", "window of 60", "window of 154"]
    assert [row.name for row in report.rows] == names and source.config.fewkeys is None
    report.save(tmp_path)
    saved = json.loads((tmp_path / "results.json").read_text())
    assert (saved["lengths"], saved["n_facts"], saved["n_passages"]) == ([300, 308], 2, 2)
    assert all(math.isfinite(part["answer_loss"]) for row in saved["rows"] for part in row["retrieval_by_length"])
    for name in ("answers.png", "perplexity.png", "retrieval.png"):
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
        ([], {"n_chains": -1}, "chains must be an integer of at least 0"),
        ([], {"n_passages": None}, "passages must be an integer of at least 1"),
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
