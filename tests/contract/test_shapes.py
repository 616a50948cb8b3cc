"""Only the paper's shapes work. Outputs and gradients are compared with the per-token reference."""

from dataclasses import replace

import pytest
import torch

from tests.contract.cases import BLOCK, cases, every_case, every_mechanism, main_cases, wide_cases
from tests.contract.harness import (
    assert_matches_reference,
    cached_logits,
    gradients,
    logits_of,
    model_gradients,
    new_cache,
    probe,
    random_model,
    random_tokens,
    run_reference,
)

# Query heads, KV heads, head size.
HEADS = [(3, 3, 48), (6, 2, 64), (7, 1, 80), (16, 1, 128)]


@every_case
def test_every_option_matches_the_reference(case, runtime):
    assert_matches_reference(random_model(case, runtime), runtime, random_tokens(runtime)[0])


@main_cases
def test_short_inputs_match_the_reference(case, runtime):
    model = random_model(case, runtime)
    for length in [1, 2, BLOCK - 1, BLOCK, BLOCK + 1]:
        assert_matches_reference(model, runtime, random_tokens(runtime, length=length)[0])


@wide_cases
def test_an_input_of_many_tiles_matches_the_reference(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime, length=507)
    assert_matches_reference(model, runtime, tokens[0])
    chunked = cached_logits(model, tokens, new_cache(model), [0, 201, 505, 506, 507])
    runtime.assert_close(chunked, logits_of(model, tokens))


@cases("nsa", "memory_sparse", "memory_sparse-layer", "growing_memory", "mosrah")
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), HEADS)
def test_unusual_heads_match_the_reference(case, runtime, heads, kv_heads, head_dim):
    case = case.but(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=head_dim)
    model = random_model(case.but(select_block_size=2) if case.mechanism == "nsa" else case, runtime)
    tokens = random_tokens(runtime, length=13)
    assert_matches_reference(model, runtime, tokens[0])
    runtime.assert_close(cached_logits(model, tokens, new_cache(model), [0, 12, 13]), logits_of(model, tokens))


@main_cases
def test_ties_go_to_the_earlier_key_or_head(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    for name, parameter in model.named_parameters():
        if name.endswith(("k_proj.weight", "router.weight")):
            parameter.data.zero_()
    with torch.no_grad():
        expected, _, _ = run_reference(model, tokens[0])
    runtime.assert_close(logits_of(model, tokens)[0], expected, "one pass")
    chunked = cached_logits(model, tokens, new_cache(model), [0, 28, 29, 30, tokens.shape[1]])
    runtime.assert_close(chunked[0], expected, "cached")


def relative_error(actual, expected, dim=None):
    return (actual.cpu().double() - expected).norm(dim=dim) / expected.norm(dim=dim)


@main_cases
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_narrow_types_stay_within_rounding_of_the_reference(case, runtime, dtype):
    """Rounding may turn a near tie in a top-k, so a few tokens may be further off. Gradients flow from the others."""
    if case.mechanism != "growing_memory":
        case = case.but(num_hidden_layers=1)  # A turned choice would spread through a second layer.
    model, tokens = random_model(case, replace(runtime, dtype=dtype)), random_tokens(runtime)
    bound = max(8 * torch.finfo(dtype).eps, 1e-5)
    expected, _, parameters = run_reference(model, tokens[0])
    logits = model(tokens, use_cache=False).logits[0]
    chunked = cached_logits(model, tokens, new_cache(model), [0, 17, 18, tokens.shape[1]])[0]
    assert logits.dtype == dtype and logits.isfinite().all() and chunked.isfinite().all()
    assert (relative_error(chunked, expected, -1) < bound).float().mean() > 0.8
    agreeing = relative_error(logits, expected, -1) < bound
    assert agreeing.float().mean() > 0.8

    actual = model_gradients(probe(logits[agreeing.to(runtime.device)]), model)
    for name, gradient in gradients(probe(expected[agreeing]), parameters).items():
        assert relative_error(actual[name], gradient) < 4 * bound, name


@every_mechanism
def test_autocast_trains_float32_weights(case, runtime):
    model = random_model(case, replace(runtime, dtype=torch.float32)).train()
    tokens = random_tokens(runtime, rows=2)
    expected = model(tokens, labels=tokens, use_cache=False).loss
    with torch.autocast(runtime.device, torch.bfloat16):
        loss = model(tokens, labels=tokens, use_cache=False).loss
    assert loss.item() == pytest.approx(expected.item(), rel=4 * torch.finfo(torch.bfloat16).eps)
    for name, gradient in model_gradients(loss, model).items():
        assert gradient.isfinite().all() and gradient.any(), name
