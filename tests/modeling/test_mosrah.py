import math

import pytest
import torch

from tests.contract.cases import LENGTH, MOSRAH, cases
from tests.contract.harness import (
    assert_matches_reference,
    cached_logits,
    new_cache,
    random_model,
    random_tokens,
    run_reference,
)


def loads(model, tokens, edges, mask=None):
    cache = new_cache(model)
    cached_logits(model, tokens, cache, edges, mask)
    return cache.get_heads_lengths(0)


def test_balanced_heads_get_equal_shares_of_the_live_tokens(runtime):
    model, tokens = random_model(MOSRAH, runtime), random_tokens(runtime, rows=3)
    tokens[1] = 7
    mask = torch.ones_like(tokens)
    mask[2, 4:10] = 0
    assert loads(model, tokens, [0, 11, 29, 30], mask).tolist() == [[10] * 6, [10] * 6, [8] * 6]
    assert loads(model, tokens, [0, 31]).sort().values.tolist() == [[10, 10, 10, 10, 11, 11]] * 3


def test_crowding_into_the_same_heads_drops_no_token(runtime):
    model = random_model(MOSRAH.but(routing="topk"), runtime)
    tokens = torch.full_like(random_tokens(runtime), 7)
    assert loads(model, tokens, [0, 20, 21, LENGTH]).sort().values.tolist() == [[0, 0, 0, 0, LENGTH, LENGTH]]
    assert_matches_reference(model, runtime, tokens[0])


@pytest.mark.parametrize("routing", ["balanced", "topk"])
def test_every_head_may_be_selected(runtime, routing):
    model = random_model(MOSRAH.but(routing=routing, num_selected_heads=6), runtime)
    assert_matches_reference(model, runtime, random_tokens(runtime, length=7)[0])


@pytest.mark.parametrize(("routing", "expected"), [("balanced", 0.0), ("topk", 1.0)])
def test_the_auxiliary_loss_of_an_indifferent_router(runtime, routing, expected):
    model = random_model(MOSRAH.but(routing=routing), runtime)
    for layer in model.model.layers:
        layer.self_attn.router.weight.data.zero_()
    runtime.assert_close(model(random_tokens(runtime)).aux_loss, torch.tensor(expected))


def test_regret_worked_by_hand(runtime):
    """Two tokens want heads 0 and 1. The first gets them, and the second finishes the round with 2 and 3."""
    model = random_model(MOSRAH.but(num_hidden_layers=1, num_mosrah_heads=4, rms_norm_eps=1e-30), runtime)
    layer = model.model.layers[0]
    probabilities = torch.tensor([[0.3, 0.3, 0.25, 0.15], [0.5, 0.35, 0.05, 0.1]], dtype=torch.float64)
    with torch.no_grad():
        model.model.embed_tokens.weight[:2] = torch.eye(2, 24)
        layer.input_layernorm.weight.fill_(1 / math.sqrt(24))
        layer.self_attn.router.weight[:, :2] = probabilities.log().T
    aux_loss = model(torch.tensor([[0, 1]], device=runtime.device)).aux_loss
    runtime.assert_close(aux_loss, torch.tensor((0.2 + 0.05 + 0.2 + 0.05) / 4, dtype=torch.float64))


@cases("mosrah", "mosrah-topk")
@torch.no_grad()
def test_without_labels_documents_weigh_by_their_live_tokens(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    documents = tokens[0].split([19, 2, 10])
    positions = torch.cat([torch.arange(len(document), device=runtime.device) for document in documents])
    expected = sum(run_reference(model, document)[1] * len(document) / LENGTH for document in documents)
    runtime.assert_close(model(tokens, position_ids=positions[None]).aux_loss, expected)
