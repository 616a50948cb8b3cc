"""A window forgets old keys, and a cache says so."""

import pytest

from tests.contract.cases import GROWING_MEMORY, LENGTH, MEMORY_SPARSE, MOSRAH, NSA, cases, every_mechanism
from tests.contract.harness import cached_logits, logits_of, new_cache, random_model, random_tokens

# Each with the number of heads, over all layers, that keep every token.
WINDOWED = {
    "nsa": (NSA.but(dense_windows=[5, 5]), 0),
    "memory_sparse-all-local": (MEMORY_SPARSE.but(num_local_heads=2), 0),
    "memory_sparse-half-local": (MEMORY_SPARSE, 2),
    "growing_memory": (GROWING_MEMORY.but(sliding_window=5, n_sink=2), 0),
    "growing_memory-no-window": (GROWING_MEMORY, 6),
    "mosrah": (MOSRAH.but(n_sink=2), 6),
}


@pytest.mark.parametrize(("case", "whole_heads"), WINDOWED.values(), ids=WINDOWED)
def test_a_cache_grows_only_by_its_heads_without_a_window(case, whole_heads, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime, length=60)
    cache = new_cache(model)
    cached_logits(model, tokens, cache, [0, 23, 24])
    before = cache.nbytes
    cached_logits(model, tokens, cache, [24, 59, 60])
    per_token = whole_heads * 2 * model.config.head_dim * runtime.dtype.itemsize
    if case.mechanism == "mosrah":
        per_token += (
            2 * model.config.num_selected_heads
        )  # In both layers, one byte names each head that the token went to.
    assert before > 0
    assert cache.nbytes - before == 36 * per_token


@cases("nsa-per-layer", "memory_sparse", "growing_memory-window", "growing_memory-per-layer", "mosrah")
def test_a_crop_that_needs_forgotten_keys_raises_and_changes_nothing(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    cache = new_cache(model)
    cached_logits(model, tokens, cache, [0, 24, 25])
    before = cache.nbytes
    with pytest.raises((ValueError, RuntimeError), match="activate_past_recording"):
        cache.crop(-12)
    assert (cache.get_seq_length(), cache.nbytes) == (25, before)
    runtime.assert_close(cached_logits(model, tokens, cache, [25, LENGTH]), logits_of(model, tokens)[:, 25:])


@cases("nsa", "nsa-key", "memory_sparse-pretrained", "growing_memory")
def test_a_cache_with_no_window_crops_without_recording(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    cache = new_cache(model)
    cached_logits(model, tokens, cache, [0, 24, 25])
    cache.crop(-12)
    runtime.assert_close(cached_logits(model, tokens, cache, [13, LENGTH]), logits_of(model, tokens)[:, 13:])


@every_mechanism
def test_fixed_storage_refuses_to_overflow(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    cache = new_cache(model, max_cache_len=12)
    cached_logits(model, tokens, cache, [0, 12])
    with pytest.raises(ValueError, match="max_cache_len"):
        cached_logits(model, tokens, cache, [12, 13])
