"""How new tokens pick their keys after a long prompt, under `strict_budget=False`."""

from statistics import fmean

import pytest
import torch
from transformers import AttentionInterface

from fewkeys.compat import CACHE_NAME
from fewkeys.evaluation.models import step_keys_read
from fewkeys.modeling import decode
from fewkeys.ops.cpu.support import llvm_obstacle
from tests.generation.test_compiled import Graphs
from tests.prefill.test_generate import SIZES, TOKENS, by_name, generate, generated, mechanism  # noqa: F401
from tests.stock.families import assert_close, assert_differs, logits, tiny_model

N_BEST, N_SAMPLED = 14, 2
N_RECENT = {"nsa": 5, "memory_sparse": 3}


def by_the_rule(name, tokens):
    """Dense attention for the prompt. Each later token reads the newest keys, the best by summed probability,
    and a sample of the others.
    """

    def attend(module, q, k, v, attention_mask, scaling, **_):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        for i in range(TOKENS.shape[1], q.shape[2]):
            scores, n_older = (q[0, :, i, None] @ k[0, :, : i + 1].mT)[:, 0] * scaling, i + 1 - N_RECENT[name]
            for heads in torch.arange(4).split(2 if name == "nsa" else 4):
                best = scores[heads].softmax(1).sum(0)[:n_older].topk(N_BEST).indices
                sample = [(n * n_older + i * 2654435761 % n_older) // N_SAMPLED for n in range(N_SAMPLED)]
                weights = torch.zeros_like(scores[0])
                weights[sample] = n_older / N_SAMPLED
                weights[best] = weights[n_older:] = 1
                out[0, heads, i] = ((scores[heads] + weights.log()).softmax(1)[:, None] @ v[0, heads, : i + 1])[:, 0]
        return out.transpose(1, 2), None

    AttentionInterface.register("by_the_rule", attend)
    return logits(tiny_model("llama", "by_the_rule", **SIZES).double(), tokens)[:, TOKENS.shape[1] - 1 :]


@pytest.mark.parametrize("cache", [None, "static"])
def test_a_new_token_reads_the_best_single_keys_and_a_sample(mechanism, cache):  # noqa: F811
    budget = {"index_topk_freq": 1, "sparse_topk": 16} if mechanism == "memory_sparse" else {}
    model = by_name(mechanism, prefill_threshold=0, **budget).double()  # so that it ranks the keys themselves
    output = generate(model, max_new_tokens=4, min_new_tokens=4, cache_implementation=cache)
    assert_close(torch.stack(output.logits, 1).double(), by_the_rule(mechanism, output.sequences[:, :-1]))


@pytest.mark.skipif(llvm_obstacle() is not None, reason="the CPU kernels cannot run here")
def test_the_copy_of_the_keys_is_made_again_after_an_edit_and_a_reload(mechanism, tmp_path):  # noqa: F811
    model, edited = by_name(mechanism), TOKENS.where(torch.arange(2500) < 2176, TOKENS.flip(1))
    cache, expected = generate(model, cache=model.cache_class(model.config))[CACHE_NAME], generated(model, edited)
    assert cache.layers[0].tensors["key_codes"].any()
    assert_close(generated(model, edited, cache=cache), expected)
    cache.save(tmp_path / "cache")
    assert_close(generated(model, edited, cache=model.cache_class.load(tmp_path / "cache", model)), expected)


@pytest.mark.parametrize("break_even", [0, 6])
def test_an_int8_cache_takes_both_fast_paths(mechanism, break_even, monkeypatch):  # noqa: F811
    monkeypatch.setattr(decode, "CPU_BREAK_EVEN", break_even)
    budget = {"nsa_select_topk": 450} if mechanism == "nsa" else {"sparse_topk": 1800, "index_topk_freq": 1}
    small, plain = (generated(by_name(mechanism, **budget, cache_dtype=x)) for x in ("int8", None))
    assert 0 < (small - plain).abs().max() < 0.05 * plain.std()


def test_a_short_document_after_a_call_of_generate_keeps_the_rule(mechanism):  # noqa: F811
    model = by_name(mechanism)
    options = {"cache": generate(model)[CACHE_NAME], "strict_budget": False}
    steps = [logits(model, TOKENS[:, n, None], position_ids=torch.tensor([[n]]), **options) for n in range(30)]
    assert_close(torch.cat(steps, 1), logits(model, TOKENS[:, :30]))


def test_rows_keep_their_own_samples_and_weights(monkeypatch):
    """The second row's budget covers it, and the third is short."""
    monkeypatch.setattr(decode, "CPU_BREAK_EVEN", 0)
    for count, lengths in (2200, [2500, 2190]), (16, [2500, 2300, 90]):
        model = by_name("memory_sparse", sparse_topk=count, prefill_threshold=0).double()
        mask = (torch.arange(2500, 0, -1) <= torch.tensor(lengths)[:, None]).long()
        for row, length in zip(generated(model, TOKENS.expand(len(mask), -1), mask), lengths, strict=True):
            assert_close(row, generated(model, TOKENS[:, -length:])[0])


def with_break_even(name, n_tokens, monkeypatch, **settings):
    model = by_name(name, prefill_threshold=0, **settings)
    config = model.cache_class(model.config).config
    monkeypatch.setattr(decode, "CPU_BREAK_EVEN", (n_tokens + 0.5) / fmean(map(config.budget, range(2))))
    return model


@pytest.mark.parametrize(("backend", "cache"), [("auto", None), ("auto", "static"), ("tiled", None)])
def test_each_row_is_dense_up_to_the_break_even_and_no_further(mechanism, backend, cache, monkeypatch):  # noqa: F811
    """The second row crosses it with its third step, and the last keeps the mechanism's rule."""
    model, lengths = with_break_even(mechanism, 2202, monkeypatch, attention_backend=backend), [2300, 2200, 90]
    mask = (torch.arange(2300, 0, -1) <= torch.tensor(lengths)[:, None]).long()
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": cache}
    output = generate(model, TOKENS[:, :2300].expand(3, -1), mask, **options)
    together, stock = torch.stack(output.logits, 1), tiny_model("llama", "sdpa", **SIZES)
    for row, length in zip(together, lengths, strict=True):
        assert_close(row, generated(model, TOKENS[:, 2300 - length : 2300], **options)[0])
    dense = logits(stock, output.sequences[1:2, 100:-1])[0, -4:]
    assert_close(together[1, :3], dense[:3])
    assert_differs(together[1, 3], dense[3])
    assert_close(together[2], logits(model, output.sequences[2:, -94:-1])[0, -4:])


@pytest.mark.outside
def test_drafts_and_a_compiled_step_cross_the_break_even_alike(mechanism, monkeypatch):  # noqa: F811
    wider = {"recent_window_size": [3, 6]} if mechanism == "memory_sparse" else {}  # than the Full layer's
    model, tokens = with_break_even(mechanism, 2102, monkeypatch, **wider), TOKENS[:, :2100]
    options = {"max_new_tokens": 6, "min_new_tokens": 0}
    expected, assistant = generated(model, tokens, **options), tiny_model("llama", "sdpa", **SIZES)
    assistant.generation_config.assistant_confidence_threshold = 0
    assert_close(generated(model, tokens, assistant_model=assistant, **options), expected)
    torch.compiler.reset()
    graphs = Graphs()
    assert_close(generated(model, tokens, cache_implementation="static", **graphs.as_option(), **options), expected)
    assert len(graphs) == 1


def test_the_keys_reported_for_a_new_token_follow_the_break_even(mechanism):  # noqa: F811
    config = tiny_model("llama", mechanism, **SIZES).config
    read = [step_keys_read(config, n, torch.device("cpu")) for n in (100, 12288, 12289)]
    assert read == [100, 12288, 2048]
    config.fewkeys = {"strict_budget": True}
    assert step_keys_read(config, 12288, torch.device("cpu")) == 2048
