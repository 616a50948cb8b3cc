"""What cannot work raises, says why, and leaves the cache as it was."""

import gc

import pytest
import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM, StaticCache

from tests.contract.cases import BACKBONE
from tests.contract.harness import new_cache, random_model
from tests.generation.support import (
    MECHANISMS,
    NEW,
    PROMPT,
    assert_matches_one_pass,
    every_mechanism,
    filled_cache,
    generate,
    prompts,
    refused,
)

pytestmark = every_mechanism
CACHED = 15


def assert_both_refuse(model, tokens, mask, cache, match):
    with refused(cache, match):
        generate(model, tokens, mask, cache=cache)
    with refused(cache, match):
        model(tokens[:, CACHED:], attention_mask=mask, cache=cache)


def test_one_of_transformers_caches(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    way_out = rf"Pass {type(new_cache(model)).__name__}\(model.config\)"
    for cache in [DynamicCache(), StaticCache(LlamaConfig(**BACKBONE), 40)]:
        with pytest.raises(ValueError, match=way_out):
            generate(model, tokens, cache=cache)
        with pytest.raises(ValueError, match=way_out):
            model(tokens, attention_mask=mask, past_key_values=cache)
        assert cache.get_seq_length() == 0


def test_a_cache_given_to_a_model_of_another_kind(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    cache = filled_cache(model, tokens, mask, CACHED)
    for other in MECHANISMS.values():
        if other != case:
            assert_both_refuse(random_model(other, fast), tokens, mask, cache, f"cannot use a {type(cache).__name__}")
    with refused(cache, f'serves only models that attend by "{case.mechanism}"'):
        LlamaForCausalLM(LlamaConfig(**BACKBONE)).to(fast.device)(tokens, past_key_values=cache)


def test_another_models_cache(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    cache = filled_cache(model, tokens, mask, CACHED)
    assert_both_refuse(random_model(case.but(head_dim=8), fast), tokens, mask, cache, "its head_dim is 16")
    rotated = random_model(case.but(rope_parameters=dict(rope_type="default", rope_theta=50.0)), fast)
    assert_both_refuse(rotated, tokens, mask, cache, "its rope_parameters")
    tuned = random_model(case, fast)
    tuned.model.layers[0].mlp.up_proj.weight.data *= 1.01
    assert_both_refuse(tuned, tokens, mask, cache, "layers.0.mlp.up_proj.weight differs")
    twin = random_model(case, fast)
    assert_matches_one_pass(twin, fast, generate(twin, tokens, mask, cache=cache), mask)


def test_a_cache_whose_model_was_replaced(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    cache = filled_cache(model, tokens, mask, CACHED)
    model = random_model(case.but(rms_norm_eps=0.1), fast)
    gc.collect()
    assert_both_refuse(model, tokens, mask, cache, "its rms_norm_eps is 1e-06")
    cache.reset()
    assert_matches_one_pass(model, fast, generate(model, tokens, mask, cache=cache), mask)


def test_a_cache_from_another_precision(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    cache = filled_cache(model, tokens, mask, CACHED)
    with torch.autocast(fast.device, torch.bfloat16):
        assert_both_refuse(model, tokens, mask, cache, "its autocast is False")
    assert_both_refuse(model.bfloat16(), tokens, mask, cache, "the model's is 'torch.bfloat16'")


def test_another_batch_size(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 3)
    cache = filled_cache(model, tokens, mask, CACHED)
    with refused(cache, "holds 2 rows, but the input has 1"):
        model(tokens[:1, CACHED:], attention_mask=mask[:1], cache=cache)
    with refused(cache, "holds 2 rows, but the input has 1"):  # without its tokens, a row cannot be recognised
        generate(model, tokens[:1, CACHED:], mask[:1], cache=cache)


@pytest.mark.parametrize("capacity", [None, 40])
def test_a_prompt_that_does_not_continue_the_cache(case, fast, capacity):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 3)
    cache = filled_cache(model, tokens, mask, CACHED, max_cache_len=capacity)
    with refused(cache, "differs from the mask"):
        model(tokens[:, CACHED:], attention_mask=torch.ones_like(mask), cache=cache)
    with refused(cache, "differs from the mask"):
        generate(model, tokens[:, CACHED:], torch.ones_like(mask), cache=cache)
    with refused(cache, "has seen 15 tokens, but the prompt has only 7"):
        generate(model, tokens[:, CACHED:], cache=cache)


def test_a_static_cache_that_would_fill_up(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    cache = filled_cache(model, tokens, mask, CACHED, max_cache_len=36)
    room = 36 - PROMPT + 1  # the last token is not fed back
    with refused(cache, "holds 36 tokens and needs 37"):
        generate(model, tokens, mask, cache=cache, max_new_tokens=room + 1)
    with refused(cache, "holds 36 tokens and needs 37"):
        generate(model, tokens[:, CACHED:], mask, cache=cache, max_new_tokens=room + 1)
    with refused(cache, "holds 36 tokens and needs 40"):
        generate(model, tokens, mask, cache=cache, max_new_tokens=room, prompt_lookup_num_tokens=4)
    with refused(cache, "holds 36 tokens and needs 37"):
        model(tokens, cache=cache)
    output = generate(model, tokens, mask, cache=cache, max_new_tokens=room, disable_compile=True)
    assert_matches_one_pass(model, fast, output, mask)
    with refused(cache, "holds 36 tokens and needs 37"):
        model(tokens[:, :1], cache=cache)


def test_other_cache_implementations(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    for kind in ["quantized", "offloaded", "offloaded_static", "paged"]:
        with pytest.raises(ValueError, match=f'"{kind}" (is|are) not supported'):
            model.generate(tokens, attention_mask=mask, max_new_tokens=NEW, cache_implementation=kind)
    model.set_attn_implementation("sdpa")  # a name that continuous batching would accept
    with pytest.raises(ValueError, match="Continuous batching"):
        model.generate_batch(tokens.tolist())


def test_unsupported_options(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    cache = filled_cache(model, tokens, mask, CACHED)
    for options, match in [
        (dict(output_attentions=True), "never form a length x length matrix"),
        (dict(use_cache=False), "use_cache is False"),
        (dict(assistant_early_exit=1), "assistant_early_exit is not supported"),
        (dict(cache_implementation="static"), "Passing both"),
    ]:
        for prompt in [PROMPT, CACHED]:
            with refused(cache, match):
                generate(model, tokens[:, :prompt], mask[:, :prompt], cache=cache, **options)
    with refused(cache, "4-D masks are not supported"):
        model(tokens[:, CACHED:], attention_mask=mask.new_ones(1, 1, PROMPT - CACHED, PROMPT), cache=cache)
    for method in [cache.offload, cache.prefetch]:
        with refused(cache, "cannot be offloaded"):
            method(0)


def test_a_cache_that_a_forward_left_half_written(case, fast, tmp_path):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    cache = filled_cache(model, tokens, mask, CACHED)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        generate(model, tokens, mask, cache=cache, prompt_lookup_num_tokens=3)
    for use in [lambda: model(tokens, cache=cache), lambda: cache.crop(-1), lambda: cache.save(tmp_path / "cache")]:
        with refused(cache, "interrupted"):
            use()
    cache.reset()
    assert_matches_one_pass(model, fast, generate(model, tokens, mask, cache=cache), mask)
