"""The rounded weights that ternary layers keep between inference steps."""

import copy
import weakref

import pytest
import torch

from fewkeys.modeling import ternary
from tests.contract.harness import cached_logits, logits_of, new_cache, noise, random_tokens
from tests.training.common import EXACT, MECHANISMS, adapted, model_of

CASE = MECHANISMS["memory_sparse"]
TOKENS = random_tokens(EXACT, length=9)

# Each gives a layer the weight `new`, and all but the last show in a version counter or in an address.
EDITS = {
    "in place": lambda layer, new: layer.weight.copy_(new),
    "new data": lambda layer, new: setattr(layer.weight, "data", new),
    "new parameter": lambda layer, new: setattr(layer, "weight", torch.nn.Parameter(new)),
    "state dict": lambda layer, new: layer.load_state_dict({"weight": new}, strict=False),
    "through data": lambda layer, new: layer.weight.data.copy_(new),
}


def edit_last_output(model, edit):
    """No cached key or value depends on this layer."""
    layer = model.model.layers[-1].self_attn.o_proj
    with torch.no_grad():
        EDITS[edit](layer, noise("edit", *layer.weight.shape).double())
    return model


def unchecked_cache(model):
    """Like the one that generate keeps to itself. A user's would refuse a model that has changed."""
    cache = new_cache(model)
    cache.is_temporary = True
    return cache


def test_decoding_rounds_no_weight_again(monkeypatch):
    model, rounded, original = model_of(CASE), [], ternary._ternary
    monkeypatch.setattr(ternary, "_ternary", lambda weight: rounded.append(weight) or original(weight))
    model.generate(TOKENS, max_new_tokens=4)
    assert len(rounded) == 4 * model.config.num_hidden_layers


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("edges", [[0, 1, 2], [0, 8, 9]], ids=["one token", "several"])
@pytest.mark.parametrize("capacity", [None, 16], ids=["growing", "static"])
def test_a_prompt_sees_edited_weights(edit, edges, capacity):
    model = model_of(CASE)
    logits_of(model, TOKENS)
    logits = cached_logits(edit_last_output(model, edit), TOKENS, type(new_cache(model))(model.config, capacity), edges)
    EXACT.assert_close(logits, logits_of(edit_last_output(model_of(CASE), edit), TOKENS)[:, : edges[-1]])


@pytest.mark.parametrize("edit", list(EDITS)[:-1])
def test_a_decode_step_sees_edited_weights(edit):
    model = model_of(CASE)
    cached_logits(model, TOKENS, cache := unchecked_cache(model), [0, 7, 8])
    logits = cached_logits(edit_last_output(model, edit), TOKENS, cache, [8, 9])
    EXACT.assert_close(logits, logits_of(edit_last_output(model_of(CASE), edit), TOKENS)[:, 8:])


def test_a_decode_step_sees_an_adapter_switched_or_merged():
    model = adapted(CASE)
    cached_logits(model, TOKENS, cache := unchecked_cache(model), [0, 8])

    def step():
        return cached_logits(model, TOKENS, copy.deepcopy(cache), [8, 9])

    def step_without_adapter():
        with model.disable_adapter():
            return step()

    with_adapter, without = step(), step_without_adapter()
    assert (with_adapter - without).abs().max() > 0.01
    model.merge_adapter()
    EXACT.assert_close(step(), with_adapter)
    model.unmerge_adapter()
    EXACT.assert_close(step_without_adapter(), without)


@pytest.mark.parametrize("action", ["train", "float"])
def test_training_or_moving_frees_them(action):
    model = model_of(CASE)
    logits_of(model, TOKENS)
    kept = weakref.ref(model.model.layers[0].self_attn.q_proj.weight.rounded)
    getattr(model, action)()
    assert kept() is None


def test_a_compiled_layer_uses_them_and_follows_a_new_prompt():
    layer, x, graphs = ternary.TernaryLinear(4, 3).eval(), noise("x", 2, 4), []
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        for seed in "ab":
            layer.weight.data.copy_(noise(seed, 3, 4))
            layer.forget()
            expected = layer(x)
            torch.testing.assert_close(compiled(x), expected)
    assert len(graphs) == 1 and "mean" not in graphs[0].code
