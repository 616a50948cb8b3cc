"""BottleneckedEnsembleAttention as a public module, in packed space."""

import math

import pytest
import torch

from fewkeys import BottleneckedEnsembleAttention, MoSRAHCache
from tests.contract.cases import MOSRAH, YARN
from tests.contract.harness import gradients, new_model, noise, probe, randomize
from tests.reference.mosrah import routed_head

ROWS, HEADS, SLOTS, HIDDEN = 2, 6, 11, 24


def ensemble(runtime, **fields):
    config = new_model(MOSRAH.but(**fields), runtime).config  # It names the back end.
    return randomize(BottleneckedEnsembleAttention(config, layer_idx=1).to(runtime.device, runtime.dtype)), config


def packed_inputs(runtime):
    """Active entries have gaps between them, one head has none and one is full. Positions are in no order."""
    active = noise("active", ROWS, HEADS, SLOTS) > -0.3
    active[0, 0], active[0, 1] = False, True
    positions = (40 * noise("positions", ROWS, HEADS, SLOTS).abs()).long()
    embeddings = noise("embeddings", ROWS, HEADS, SLOTS, HIDDEN).to(runtime.dtype)
    return [tensor.to(runtime.device) for tensor in (embeddings, positions, active)]


def reference(config, weights, embeddings, positions, active):
    result = torch.zeros_like(embeddings)
    for row, head in active.any(-1).nonzero().tolist():
        slots = active[row, head]
        outputs = routed_head(config, weights, head, embeddings[row, head, slots], positions[row, head, slots].tolist())
        result[row, head, slots] = torch.stack(outputs)
    return result


@pytest.mark.parametrize("fields", [{}, {"mosrah_rope_parameters": YARN}], ids=["plain", "yarn"])
def test_outputs_and_gradients_match_the_reference(runtime, fields):
    (module, config), (embeddings, positions, active) = ensemble(runtime, **fields), packed_inputs(runtime)
    leaves = dict(module.named_parameters(), embeddings=embeddings.requires_grad_())
    copies = {name: leaf.detach().cpu().double().requires_grad_() for name, leaf in leaves.items()}
    output = module(embeddings, positions, active)
    expected = reference(config, copies, copies["embeddings"], positions.cpu(), active.cpu())
    assert not output[~active].any()
    runtime.assert_close(output, expected)
    runtime.assert_all_close(gradients(probe(output), leaves), gradients(probe(expected), copies))


@torch.no_grad()
def test_cached_chunks_equal_one_pass(runtime):
    (module, config), inputs = ensemble(runtime), packed_inputs(runtime)
    cache = MoSRAHCache(config)
    pieces = zip(*(tensor.split([4, 1, 1, 5], 2) for tensor in inputs), strict=True)
    runtime.assert_close(torch.cat([module(*piece, cache=cache) for piece in pieces], 2), module(*inputs))
    assert torch.equal(cache.get_heads_lengths(1), inputs[2].sum(-1))


def test_nothing_active_gives_zero(runtime):
    embeddings, positions, active = packed_inputs(runtime)
    output = ensemble(runtime)[0](embeddings, positions, torch.zeros_like(active))
    assert torch.equal(output, torch.zeros_like(embeddings))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("packed_embeddings", [(2, 6, 5), (2, 6, 5), (2, 6, 5)]),
        ("packed_embeddings", [(2, 4, 5, 24), (2, 4, 5), (2, 4, 5)]),
        ("packed_embeddings", [(2, 6, 5, 23), (2, 6, 5), (2, 6, 5)]),
        ("position_ids", [(2, 6, 5, 24), (2, 1, 5), (2, 6, 5)]),
        ("active_mask", [(2, 6, 5, 24), (2, 6, 5), (2, 6, 1)]),
    ],
)
def test_wrong_shapes_raise(name, shapes):
    module = BottleneckedEnsembleAttention(MOSRAH.config())
    with pytest.raises(ValueError, match=name):
        module(torch.zeros(shapes[0]), torch.zeros(shapes[1]).long(), torch.ones(shapes[2]).bool())


def test_each_stack_is_xavier_initialised_alone_and_in_a_model(runtime):
    case = MOSRAH.but(hidden_size=128)
    in_model = new_model(case, runtime).model.layers[0].self_attn.ensemble
    for module in (in_model, BottleneckedEnsembleAttention(case.config())):
        for name, matrices in module.named_parameters():
            assert matrices.shape == ((6, 16, 128) if name == "o_proj" else (6, 128, 16))
            fans = (matrices.shape[0] + matrices.shape[1]) * matrices.shape[2]
            assert matrices.std((1, 2)).tolist() == pytest.approx([math.sqrt(2 / fans)] * 6, rel=0.08), name
