"""Cached decoding computes something else than one pass."""

from copy import deepcopy

import pytest
import torch

from fewkeys.compat import CACHE_NAME
from tests.contract.cases import LENGTH, every_case, every_mechanism, main_cases
from tests.contract.harness import cached_logits, logits_of, new_cache, random_model, random_tokens

UNEVEN_EDGES = [0, 3, 4, 13, 14, 16, 29, LENGTH]


def ragged_mask(tokens):
    """Three rows: no pads, pads on the left, and pads in the middle."""
    mask = torch.ones_like(tokens)
    mask[1, :5] = 0
    mask[2, 9:15] = 0
    return mask


@every_case
def test_token_by_token_equals_one_pass(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    runtime.assert_close(cached_logits(model, tokens, new_cache(model), range(LENGTH + 1)), logits_of(model, tokens))


@every_case
@pytest.mark.parametrize("storage", [{}, {"max_cache_len": LENGTH}], ids=["growing", "fixed"])
def test_padded_chunks_equal_one_pass(case, runtime, storage):
    model, tokens = random_model(case, runtime), random_tokens(runtime, rows=3)
    mask = ragged_mask(tokens)
    logits = cached_logits(model, tokens, new_cache(model, **storage), UNEVEN_EDGES, mask)
    assert logits.isfinite().all()
    runtime.assert_close(logits[mask == 1], logits_of(model, tokens, attention_mask=mask)[mask == 1])


@every_case
def test_a_run_of_identical_tokens_decodes_like_one_pass(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    tokens[:, 3:27] = 7
    logits = cached_logits(model, tokens, new_cache(model), [0, 10, 21, *range(24, LENGTH + 1)])
    runtime.assert_close(logits, logits_of(model, tokens))


@every_case
def test_cropping_a_wrong_guess_equals_never_making_it(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime, rows=3)
    mask, guesses = ragged_mask(tokens), random_tokens(runtime, rows=3, seed=1)
    expected = logits_of(model, tokens, attention_mask=mask)
    cache = new_cache(model)
    cache.activate_past_recording()
    for start, stop, guessed in [(0, 2, 9), (2, 11, 1), (11, 12, 0), (12, 17, 14), (17, 24, 3), (24, LENGTH, 0)]:
        fed = torch.cat([tokens[:, :stop], guesses[:, stop:]], 1)
        logits = cached_logits(model, fed, cache, [start, stop + guessed], mask)[:, : stop - start]
        live = mask[:, start:stop] == 1
        runtime.assert_close(logits[live], expected[:, start:stop][live], f"columns {start} to {stop}")
        cache.crop(-guessed)
        assert cache.get_seq_length() == stop


@main_cases
def test_a_crop_may_reach_back_over_several_steps(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    expected, cache = logits_of(model, tokens), new_cache(model)
    cache.activate_past_recording()
    cached_logits(model, tokens, cache, [0, 12, 27, 28, 29, 30, LENGTH])
    for kept in [29, 26, 13, 1, 0]:
        cropped = deepcopy(cache)
        cropped.crop(kept - LENGTH)
        runtime.assert_close(cached_logits(model, tokens, cropped, [kept, LENGTH]), expected[:, kept:], f"kept {kept}")


@main_cases
@pytest.mark.parametrize(
    ("method", "argument", "rows"),
    [
        ("reorder_cache", [2, 1, 1], [2, 1, 1]),
        ("batch_select_indices", [2, 0], [2, 0]),
        ("batch_repeat_interleave", 2, [0, 0, 1, 1, 2, 2]),
    ],
    ids=["reorder", "select", "repeat"],
)
def test_rows_take_all_their_state_along(case, runtime, method, argument, rows):
    model, tokens = random_model(case, runtime), random_tokens(runtime, rows=3)
    mask, cache = ragged_mask(tokens), new_cache(model)
    cached_logits(model, tokens, cache, [0, 23], mask)
    getattr(cache, method)(torch.tensor(argument, device=runtime.device) if isinstance(argument, list) else argument)
    tokens, mask = tokens[rows], mask[rows]
    tokens[:, 23:] = random_tokens(runtime, rows=len(rows))[:, 23:]  # Copies of a row go separate ways.
    logits = cached_logits(model, tokens, cache, [23, 24, LENGTH], mask)
    runtime.assert_close(logits, logits_of(model, tokens, attention_mask=mask)[:, 23:])


@main_cases
def test_a_reset_cache_is_a_new_one(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime, rows=3)
    cache = new_cache(model)
    cached_logits(model, random_tokens(runtime, rows=3, seed=1), cache, [0, 23], ragged_mask(tokens))
    cache.reset()
    runtime.assert_close(cached_logits(model, tokens, cache, [0, 17, LENGTH]), logits_of(model, tokens))


@every_mechanism
@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
@torch.no_grad()
def test_the_returned_cache_continues_under_either_name(case, runtime, keyword):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    cache = model(tokens[:, :20], use_cache=True)[CACHE_NAME]
    assert type(cache) is type(new_cache(model))
    runtime.assert_close(model(tokens[:, 20:], **{keyword: cache}).logits, logits_of(model, tokens)[:, 20:])
