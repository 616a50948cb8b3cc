"""`strict_budget=False`, as users meet it."""

import math
from types import SimpleNamespace

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model

import fewkeys
from fewkeys.compat import CACHE_NAME
from fewkeys.modeling.prefill import where_it_pays
from fewkeys.ops.prefill import Sampling
from tests.data.words import word_tokenizer, words
from tests.stock.families import BUDGETS, MECHANISMS, assert_close, assert_differs, logits, tiny_model

SIZES = {"num_hidden_layers": 2, "max_position_embeddings": 4096}
TOKENS = torch.randint(3, 97, (1, 2500), generator=torch.Generator().manual_seed(0))
BUDGETS = {name: budget | {"prefill_threshold": 0.3} for name, budget in BUDGETS.items()}


@pytest.fixture(params=MECHANISMS)
def mechanism(request):
    return request.param


def by_name(mechanism, family="llama", **settings):
    model = tiny_model(
        family,
        mechanism,
        **SIZES,
        **({"layer_types": ["sliding_attention", "full_attention"]} if family != "llama" else {}),
    )
    model.config.fewkeys = BUDGETS[mechanism] | settings
    return model


def generate(model, tokens=TOKENS, mask=None, **options):
    fixed = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens) if mask is None else mask, **fixed | options)


def generated(*args, **options):
    return torch.stack(generate(*args, **options).logits, 1)


def test_a_long_prompt_is_read_close_to_densely_and_a_forward_keeps_the_rule(mechanism):
    model, dense = by_name(mechanism), logits(tiny_model("llama", "sdpa", **SIZES), TOKENS)[:, -1]
    output, strict = generate(model), logits(model, TOKENS)[:, -1]
    assert 1e-5 < (output.logits[0] - dense).abs().max() < 0.1 * (strict - dense).abs().max()
    assert 0.5 < output[CACHE_NAME].prompt_keys_read / (2500 / 2) < 0.95
    assert_close(generate(model, strict_budget=True).logits[0], strict)
    assert_close(generate(by_name(mechanism, strict_budget=True)).logits[0], strict)
    assert_close(generate(by_name(mechanism, strict_budget=True), strict_budget=None).logits[0], strict)
    assert_close(generate(model, dense_prompt=True).logits[0], dense)
    assert_close(generate(by_name(mechanism, prefill_threshold=0)).logits[0], dense)


def test_both_routes_any_chunks_and_the_keyword_agree(mechanism):
    model, expected = by_name(mechanism), generated(by_name(mechanism))
    assert torch.equal(generated(model), expected)
    assert_close(generated(fewkeys.convert(model, mechanism)), expected)
    for options in {"prefill_chunk_size": 300}, {"prefill_chunk_size": 4096}, {"cache_implementation": "static"}:
        assert_close(generated(model, **options), expected)
    assert_close(logits(model, TOKENS, strict_budget=False)[:, -1], expected[:, 0])


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_rows_do_not_affect_each_other(mechanism, family):
    """A short row keeps the per-query rule beside a long one."""
    model, lengths = by_name(mechanism, family), [2500, 2411, 90]
    mask = (torch.arange(2500, 0, -1) <= torch.tensor(lengths)[:, None]).long()
    together = generated(model, TOKENS.expand(3, -1), mask, cache=model.cache_class(model.config))
    for row, length in zip(together, lengths, strict=True):
        assert_close(row, generated(model, TOKENS[:, -length:], cache=model.cache_class(model.config))[0])
    assert_close(together[2, 0], logits(model, TOKENS[:, -90:])[0, -1])


def test_a_budget_that_covers_the_context_stays_exact(mechanism):
    model = by_name(mechanism, **{"nsa_select_topk" if mechanism == "nsa" else "sparse_topk": 2600})
    assert_close(generated(model), generated(tiny_model("llama", "sdpa", **SIZES)))


def test_a_cache_and_drafts_go_on_from_a_fast_reading(mechanism):
    model = by_name(mechanism)
    cache, expected = model.cache_class(model.config), generated(model)
    generate(model, TOKENS[:, :2230], cache=cache)  # its last tile ends at 2,176
    cache.crop(2176 - cache.get_seq_length())
    assert_close(generated(model, cache=cache), expected)
    assistant, expected = tiny_model("llama", "sdpa", **SIZES), generated(model, max_new_tokens=5, min_new_tokens=0)
    for drafts in {"prompt_lookup_num_tokens": 3}, {"assistant_model": assistant}:
        assert_close(generated(model, max_new_tokens=5, min_new_tokens=0, **drafts), expected)


def test_a_short_document_keeps_the_rule_before_a_long_one_in_chunks(mechanism):
    model, positions = by_name(mechanism), torch.cat([torch.arange(300), torch.arange(2200)])[None]
    caches = (
        generate(model, x, prefill_chunk_size=128, position_ids=positions[:, : x.shape[1]])[CACHE_NAME]
        for x in (TOKENS, TOKENS[:, :300])
    )
    assert_close(*(cache.layers[1].tensors["keys"][:, :, :300] for cache in caches))


def test_a_plain_forward_never_sees_a_later_token(mechanism):
    model, edited = by_name(mechanism), TOKENS.where(torch.arange(2500) < 2100, 5)
    assert_close(logits(model, edited)[:, :2100], logits(model, TOKENS)[:, :2100])
    assert_differs(*(1e3 * logits(model, x, strict_budget=False)[:, :2100] for x in (edited, TOKENS)))


@pytest.mark.parametrize("converted", [False, True])
def test_what_cannot_work_is_refused(mechanism, converted):
    model, tokens = fewkeys.convert(by_name(mechanism), mechanism) if converted else by_name(mechanism), TOKENS[:, :9]
    for inputs, cause in ({"labels": tokens}, "takes no labels"), ({"use_cache": False}, "fill one of our caches"):
        with pytest.raises(ValueError, match=cause):
            logits(model, tokens, strict_budget=False, **inputs)
    with pytest.raises(ValueError, match="no gradients"):
        model(tokens, strict_budget=False)
    with pytest.raises(ValueError, match="prefill_threshold must be"):
        logits(by_name(mechanism, prefill_threshold=-1), tokens)


def test_new_models_are_strict():
    assert fewkeys.NSAConfig().strict_budget and fewkeys.MemorySparseConfig().strict_budget
    with pytest.raises(ValueError, match="strict_budget must be True"):
        fewkeys.NSAConfig(strict_budget=False, gate="sigmoid")


def test_calibration_lowers_the_threshold_of_the_layer_that_matters(mechanism, monkeypatch):
    monkeypatch.setattr("fewkeys.conversion.calibration._N_PASSAGES", 1)
    source = tiny_model("llama", "sdpa", max_position_embeddings=4096)
    for layer in source.model.layers[:3]:
        layer.self_attn.o_proj.weight.data *= 1e-3
    data = [words(TOKENS[0].roll(n).tolist() * 2) for n in range(3)]
    model = fewkeys.convert(source, mechanism, **BUDGETS[mechanism], data=data, tokenizer=word_tokenizer(), length=2560)
    *idle, busy = model.config.prefill_threshold
    assert max(idle) > BUDGETS[mechanism]["prefill_threshold"] > busy


def test_prompt_tuning_keeps_its_virtual_tokens_on_a_long_prompt(mechanism):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = get_peft_model(fewkeys.convert(by_name(mechanism), mechanism), config).eval()
    tokens = TOKENS[:, :1100]
    output = model.generate(
        input_ids=tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=1,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert_close(output.logits[0], logits(model, tokens)[:, -1])


def test_a_gpu_samples_a_prompt_only_past_a_measured_break_even():
    sampling, q = Sampling(0.02, 2048, [0], 0), torch.empty(1, 16, 2**17, 64, dtype=torch.bfloat16, device="meta")
    triton, tiled = SimpleNamespace(backend="triton"), SimpleNamespace(backend="tiled")
    assert where_it_pays(sampling, triton, q, math.inf).threshold == 0
    assert where_it_pays(sampling, tiled, q, 0).threshold == 0
    assert where_it_pays(sampling, triton, q.float(), 0).threshold == 0
    assert where_it_pays(sampling, triton, q, 2**31) == sampling._replace(dense_below=8192, fewest_logits=2**27)
