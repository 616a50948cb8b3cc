import pytest
import torch

from tests.contract.cases import CASES, LENGTH, MEMORY_SPARSE, cases
from tests.contract.harness import (
    assert_matches_reference,
    cached_logits,
    logits_of,
    new_cache,
    new_model,
    random_model,
    random_tokens,
    run_reference,
)


def newest_lists(model, tokens, edges, mask=None, layer=0):
    cache = new_cache(model)
    cached_logits(model, tokens, cache, edges, mask)
    return cache.get_indices(layer).sort().values


def test_slots_start_small_and_draw_little_attention(runtime):
    attention = new_model(MEMORY_SPARSE.but(n_memory_tokens=256), runtime).model.layers[0].self_attn
    for slots in (attention.memory_keys.weight, attention.memory_values.weight):
        assert slots.shape == (2, 256, 16)
        assert slots.std().item() == pytest.approx(0.02, rel=0.05)
    assert attention.memory_bias.weight.tolist() == [-3.5] * 4


def test_the_slots_bias_may_start_elsewhere(runtime):
    attention = new_model(MEMORY_SPARSE.but(memory_bias_init=-12.0), runtime).model.layers[0].self_attn
    assert attention.memory_bias.weight.tolist() == [-12] * 4


def test_no_slots_means_no_slot_parameters(runtime):
    model = new_model(MEMORY_SPARSE.but(n_memory_tokens=0), runtime)
    assert not [name for name, _ in model.named_parameters() if "memory" in name]


def test_slots_with_a_low_bias_change_nothing(runtime):
    model, tokens = random_model(MEMORY_SPARSE, runtime), random_tokens(runtime)
    for layer in model.model.layers:
        layer.self_attn.memory_bias.weight.data.fill_(-100)
    without = random_model(MEMORY_SPARSE.but(n_memory_tokens=0), runtime)
    runtime.assert_close(logits_of(model, tokens), logits_of(without, tokens))


def test_lists_hold_older_keys_that_the_head_may_see(runtime):
    model = random_model(MEMORY_SPARSE.but(recent_window_size=2), runtime)
    lists = newest_lists(model, random_tokens(runtime), [0, LENGTH - 1, LENGTH])
    assert lists.shape == (1, 4, 4)
    distances = LENGTH - 1 - lists[0]
    assert (lists >= 0).all() and (lists.diff() > 0).all() and (distances >= 2).all()
    assert distances[:2].max() < 7 <= distances[2:].max()


@cases("memory_sparse", "memory_sparse-layer")
def test_lists_count_in_the_document_and_reach_the_shared_layer(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    expected = newest_lists(model, tokens, [0, LENGTH])
    assert expected.shape[1] == (1 if model.config.index_scope == "layer" else 4)
    assert torch.equal(newest_lists(model, tokens, [0, LENGTH - 1, LENGTH], layer=1), expected)
    padded, mask = (torch.nn.functional.pad(x, (3, 0)) for x in (tokens, torch.ones_like(tokens)))
    assert torch.equal(newest_lists(model, padded, [0, LENGTH + 3], mask), expected)


@pytest.mark.parametrize("scope", ["head", "layer"])
def test_a_wider_shared_layer_reads_only_what_was_listed_even_under_a_covering_budget(runtime, scope):
    case = MEMORY_SPARSE.but(index_scope=scope, num_local_heads=2, local_window_size=[3, 9], sparse_topk=LENGTH)
    assert_matches_reference(random_model(case, runtime), runtime, random_tokens(runtime, length=12)[0])


def test_a_short_past_leaves_entries_unused(runtime):
    lists = newest_lists(random_model(MEMORY_SPARSE, runtime), random_tokens(runtime), [0, 2])
    assert [[position for position in entries if position != -1] for entries in lists[0].tolist()] == [[0, 1]] * 4


@pytest.mark.parametrize("update", ["optimizer", "load_state_dict"])
def test_ternary_inference_follows_updated_weights(runtime, update):
    case = CASES["memory_sparse-ternary"]
    model, tokens = random_model(case, runtime), random_tokens(runtime, length=9)
    before = logits_of(model, tokens)
    if update == "optimizer":
        model.train()(tokens, labels=tokens).loss.backward()
        torch.optim.Adam(model.eval().parameters(), lr=0.1, fused=True).step()
    else:
        model.load_state_dict(new_model(case, runtime).state_dict())
    after = logits_of(model, tokens)
    assert (after - before).abs().max() > 0.01
    runtime.assert_close(after[0], run_reference(model, tokens[0])[0])
