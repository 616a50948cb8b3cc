"""A cache that outlives one call to generate."""

import pickle
from copy import deepcopy

import pytest
import torch
from transformers.generation.utils import DeferredStopCheck

from fewkeys.compat import CACHE_NAME
from tests.contract.harness import new_cache, random_model, random_tokens
from tests.generation.support import (
    NEW,
    PROMPT,
    assert_matches_one_pass,
    every_mechanism,
    extended,
    filled_cache,
    generate,
    prompts,
    recorded_lengths,
)

pytestmark = every_mechanism


def with_reply(runtime, output, mask, seed=1):
    tokens = torch.cat([output.sequences, random_tokens(runtime, len(mask), 3, seed)], 1)
    return tokens, extended(mask, tokens)


@pytest.mark.parametrize(("keyword", "capacity"), [("cache", None), ("past_key_values", None), ("cache", 48)])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_each_turn_reads_only_what_is_new(case, fast, keyword, capacity):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 3)
    cache = new_cache(model, max_cache_len=capacity)
    for turn, unread in enumerate([PROMPT, 4, 4]):
        with recorded_lengths(model) as lengths:
            output = generate(model, tokens, mask, disable_compile=True, **{keyword: cache})
        assert output[CACHE_NAME] is cache
        assert lengths == [unread] + [1] * (NEW - 1)
        assert_matches_one_pass(model, fast, output, mask)
        tokens, mask = with_reply(fast, output, mask, seed=turn + 1)


@pytest.mark.parametrize("pads", [0, 3])
def test_a_turn_may_pass_only_its_new_tokens_with_the_whole_mask(case, fast, pads):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, pads)
    output = generate(model, tokens[:, 15:], mask, cache=filled_cache(model, tokens, mask, 15))
    assert_matches_one_pass(model, fast, output, mask, torch.cat([tokens[:, :15], output.sequences], 1))


def test_without_a_mask_a_cached_pad_id_stays_as_it_was_read(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 3)
    tokens = tokens.clamp(min=1) * mask
    tokens[:, 10] = 0  # as if the model had written it
    output = generate(model, tokens, cache=filled_cache(model, tokens, mask, 15))
    assert_matches_one_pass(model, fast, output, mask)


@pytest.mark.parametrize("capacity", [None, PROMPT + NEW])
def test_copies_of_a_whole_prompts_cache_go_their_own_ways(case, fast, capacity):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 3)
    cache = filled_cache(model, tokens, mask, max_cache_len=capacity)
    for copy in [deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache]:
        with recorded_lengths(model) as lengths:
            output = generate(model, tokens, mask, cache=copy, do_sample=True, disable_compile=True)
        assert lengths == [1] * NEW
        assert_matches_one_pass(model, fast, output, mask)


def test_a_repeated_cache_serves_several_sequences(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 3)
    cache = filled_cache(model, tokens, mask, 15)
    cache.batch_repeat_interleave(2)
    output = generate(model, tokens, mask, cache=cache, do_sample=True, num_return_sequences=2)
    assert_matches_one_pass(model, fast, output, mask.repeat_interleave(2, 0))


def test_an_answer_is_cropped_and_another_question_asked(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 3)
    cache = filled_cache(model, tokens, mask, 15)
    cache.activate_past_recording()
    for seed in [1, 2]:
        tokens[:, 15:] = random_tokens(fast, 2, PROMPT - 15, seed)
        assert_matches_one_pass(model, fast, generate(model, tokens, mask, cache=cache), mask)
        cache.crop(15 - cache.get_seq_length())


@pytest.mark.parametrize(("pads", "capacity"), [(0, None), (3, 48)])
def test_drafting_continues_a_cache_and_leaves_its_windows_small(case, fast, pads, capacity):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, pads)
    tokens[:, -2:] = tokens[:, 5:7]  # something to look up
    cache = filled_cache(model, tokens, mask, 15, max_cache_len=capacity)
    with recorded_lengths(model) as lengths:
        output = generate(model, tokens, mask, cache=cache, prompt_lookup_num_tokens=4)
    assert lengths[0] == PROMPT - 15 + 4
    assert_matches_one_pass(model, fast, output, mask)
    fed = output.sequences[:, :-1]
    assert not cache.is_recording
    assert cache.nbytes == filled_cache(model, fed, extended(mask, fed)).nbytes
    tokens, mask = with_reply(fast, output, mask)
    assert_matches_one_pass(model, fast, generate(model, tokens, mask, cache=cache, disable_compile=True), mask)


def test_drafting_keeps_the_recording_that_the_user_asked_for(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    cache = new_cache(model)
    cache.activate_past_recording()
    generate(model, tokens, mask, cache=cache, prompt_lookup_num_tokens=4)
    cache.crop(10 - cache.get_seq_length())
    assert_matches_one_pass(model, fast, generate(model, tokens, mask, cache=cache), mask)


def test_generate_never_runs_ahead_of_a_returned_window(case, fast):
    """On a GPU it would, and would turn recording on to undo the step. Apple's is the one on which both releases do."""
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0)
    cache = generate(model, tokens, mask)[CACHE_NAME]
    assert not cache.is_recording
    assert not DeferredStopCheck.is_supported(torch.device("mps"), cache, cache_is_returned=True, is_assistant=False)
    assert DeferredStopCheck.is_supported(torch.device("mps"), cache, cache_is_returned=False, is_assistant=False)
