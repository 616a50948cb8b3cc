"""What a cache keeps, and where."""

import gc
import weakref

import pytest
import torch

from tests.contract.cases import LENGTH, every_case
from tests.contract.harness import cached_logits, logits_of, new_cache, random_model, random_tokens
from tests.generation.support import addresses_of, every_mechanism, filled_cache, prompts, refused


@every_case
def test_recording_can_stop_at_any_point(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 9, length=LENGTH)
    cache, logits = new_cache(model), []
    for start, stop in [(0, 3), (4, 12), (13, 24)]:
        cache.activate_past_recording()
        guessed = torch.cat([tokens[:, :stop], random_tokens(fast, 2, seed=1)[:, stop:]], 1)
        logits.append(cached_logits(model, guessed, cache, [start, stop + 5], mask)[:, :-5])
        cache.crop(-5)
        cache.deactivate_past_recording()
        logits.append(cached_logits(model, tokens, cache, [stop, stop + 1], mask))
    assert cache.nbytes == filled_cache(model, tokens, mask, 25).nbytes
    logits.append(cached_logits(model, tokens, cache, [25, LENGTH], mask))
    fast.assert_close(torch.cat(logits, 1)[mask == 1], logits_of(model, tokens, attention_mask=mask)[mask == 1])


@every_mechanism
def test_a_crop_that_needs_forgotten_keys_changes_nothing(case, fast):
    model, tokens = random_model(case, fast), random_tokens(fast)
    recorded = new_cache(model)
    recorded.activate_past_recording()
    cached_logits(model, tokens, recorded, [0, LENGTH])
    recorded.deactivate_past_recording()
    for cache in [filled_cache(model, tokens), recorded]:
        with refused(cache, "activate_past_recording"):
            cache.crop(-2)
        with refused(cache, "minus the number of tokens"):
            cache.crop(5)
        cache.crop(-1)
        fast.assert_close(cached_logits(model, tokens, cache, [LENGTH - 1, LENGTH]), logits_of(model, tokens)[:, -1:])


@every_mechanism
def test_a_static_cache_never_moves(case, fast):
    model, (tokens, mask) = random_model(case, fast), prompts(fast, 0, 1, length=LENGTH)
    cache = filled_cache(model, tokens, mask, 2, max_cache_len=LENGTH)
    addresses = addresses_of(cache)
    cached_logits(model, tokens, cache, [2, 3, 20, 21], mask)
    cache.reorder_cache(torch.tensor([1, 0]))
    cache.crop(-1)
    assert addresses_of(cache) == addresses
    cache.reset()
    tokens = random_tokens(fast, 2, seed=1)
    fast.assert_close(cached_logits(model, tokens, cache, [0, 12, 13, LENGTH]), logits_of(model, tokens))
    assert addresses_of(cache) == addresses


@every_mechanism
def test_a_growing_cache_seldom_copies_its_history(case, fast):
    model, tokens = random_model(case, fast), random_tokens(fast, length=112)
    cache = filled_cache(model, tokens, length=100)
    keys = {name: address for name, address in addresses_of(cache).items() if name[1].endswith(("keys", "values"))}
    cached_logits(model, tokens, cache, range(100, 113))
    assert keys
    assert keys.items() <= addresses_of(cache).items()


@every_mechanism
@pytest.mark.parametrize("capacity", [None, LENGTH])
def test_a_cache_filled_in_inference_mode_continues_outside_it(case, fast, capacity):
    model, tokens = random_model(case, fast), random_tokens(fast)
    with torch.inference_mode():
        cache = filled_cache(model, tokens, length=20, max_cache_len=capacity)
    cache.crop(-1)
    fast.assert_close(cached_logits(model, tokens, cache, [19, 20, LENGTH]), logits_of(model, tokens)[:, 19:])


@every_mechanism
@torch.no_grad()
def test_a_dropped_cache_frees_its_memory_at_once(case, fast):
    model = random_model(case, fast)
    gc.disable()
    try:
        cache = filled_cache(model, random_tokens(fast))
        held = [weakref.ref(tensor) for layer in cache.layers for tensor in layer.tensors.values()]
        del cache
        assert held and not any(reference() is not None for reference in held)
    finally:
        gc.enable()
