"""`dense_prompt` lifts the budget for the prompt, and for nothing else."""

import copy

import pytest
import torch

import fewkeys
from fewkeys.compat import CACHE_NAME
from tests.contract.cases import CASES, cases
from tests.contract.harness import cached_logits, logits_of, new_cache, random_model, random_tokens, run_reference
from tests.generation.support import NEW, PROMPT, addresses_of, extended, filled_cache, generate, prompts, refused
from tests.stock import families

UNLIMITED = {"nsa": dict(nsa_select_topk=999), "memory_sparse": dict(recent_window_size=999)}
pretrained_cases = cases("nsa-pretrained", "memory_sparse-pretrained")
dense_cases = cases("nsa-mass", *(name for name in CASES if "pretrained" in name or "memory_sparse" in name))


def expected_logits(model, sequences, mask):
    """Of a twin that reads the prompt under a budget that covers it, and the rest under the model's own."""
    twin, fed = copy.deepcopy(model), sequences[:, :-1]
    cache, mask = new_cache(twin), extended(mask, fed)
    cache.is_temporary = True  # or it would refuse the change of budget
    twin.config.update(UNLIMITED[model.config.mechanism])
    first = cached_logits(twin, fed, cache, [0, PROMPT], mask)[:, -1:]
    twin.config.update({name: getattr(model.config, name) for name in UNLIMITED[model.config.mechanism]})
    return torch.cat([first, cached_logits(twin, fed, cache, [PROMPT, fed.shape[1]], mask)], 1)


@dense_cases
def test_a_dense_forward_is_the_reference_without_a_budget(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    expected = run_reference(random_model(case.but(**UNLIMITED[case.mechanism]), runtime), tokens[0])[0]
    runtime.assert_close(logits_of(model, tokens, dense_prompt=True)[0], expected)


@cases("nsa-mass", "nsa-pretrained", "memory_sparse", "memory_sparse-pretrained", "memory_sparse-per-layer")
@pytest.mark.parametrize("options", [{}, dict(prefill_chunk_size=7), dict(cache_implementation="static")], ids=str)
def test_new_tokens_keep_the_budget(case, fast, options):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 3)
    output = generate(model, tokens, mask, dense_prompt=True, disable_compile=True, **options)
    logits = torch.stack(output.logits, 1)
    fast.assert_close(logits, expected_logits(model, output.sequences, mask), dtype=torch.float32)
    fed = output.sequences[:, :-1]
    for dense in (False, True):
        other = logits_of(model, fed, attention_mask=extended(mask, fed), dense_prompt=dense)[:, PROMPT - 1 :]
        assert (logits - other).abs().max() > 0.1


@cases("memory_sparse", "memory_sparse-pretrained")
@torch.no_grad()
def test_a_dense_prompt_picks_nothing_and_a_static_step_finds_its_storage(case, fast):
    model, (tokens, _) = random_model(case, fast), prompts(fast, 0)
    cache = new_cache(model, max_cache_len=32)
    model(tokens, cache=cache, dense_prompt=True)
    addresses = addresses_of(cache)
    assert (cache.get_indices(1) == -1).all()
    model(tokens[:, :1], cache=cache)
    assert (cache.get_indices(1) >= 0).any()
    assert addresses_of(cache) == addresses


@pretrained_cases
def test_drafts_continue_a_cache_that_was_filled_densely(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    first = generate(model, tokens, mask, dense_prompt=True, max_new_tokens=1)
    drafting = dict(cache=first[CACHE_NAME], prompt_lookup_num_tokens=3, max_new_tokens=NEW - 1)
    with refused(first[CACHE_NAME], "First generate one token"):
        generate(model, first.sequences, **drafting, dense_prompt=True)
    logits = first.logits + generate(model, first.sequences, extended(mask, first.sequences), **drafting).logits
    expected = generate(model, tokens, mask, dense_prompt=True).logits
    fast.assert_close(torch.stack(logits), torch.stack(expected), dtype=torch.float32)


@pretrained_cases
def test_a_generation_config_can_make_it_the_default(case, fast):
    model, inputs = random_model(case, fast), prompts(fast, 0)

    def logits(**options):
        return torch.stack(generate(model, *inputs, **options).logits)

    sparse, dense = logits(), logits(dense_prompt=True)
    model.generation_config.dense_prompt = True
    assert torch.equal(logits(), dense) and torch.equal(logits(dense_prompt=True), dense)
    assert torch.equal(logits(dense_prompt=False), sparse) and not torch.equal(sparse, dense)


@pretrained_cases
def test_it_needs_a_cache(case, fast):
    with pytest.raises(ValueError, match="dense_prompt needs a cache"):
        generate(random_model(case, fast), *prompts(fast, 0), dense_prompt=True, use_cache=False)


@cases("nsa", "growing_memory", "mosrah")
def test_models_without_a_dense_form_refuse(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    cache = filled_cache(model, tokens)
    with refused(cache, "dense_prompt needs memory_sparse"):
        generate(model, tokens, mask, cache=cache, dense_prompt=True)
    with refused(cache, "dense_prompt needs memory_sparse"):
        model(tokens, cache=cache, dense_prompt=True)


@pytest.mark.parametrize("mechanism", families.MECHANISMS)
def test_a_converted_model_then_gives_the_source_s_logits(mechanism):
    source, live = families.tiny_model("qwen2"), families.LEFT_PADDED.flip(1)
    converted = fewkeys.convert(source, mechanism, **families.BUDGETS[mechanism])
    actual = families.logits(converted, dense_prompt=True, attention_mask=live)
    families.assert_close(actual[live], families.logits(source, attention_mask=live)[live])
    stock = families.logits(families.sparse_model("qwen2", mechanism), dense_prompt=True, attention_mask=live)
    families.assert_close(stock[live], actual[live])
