"""Cross-layer state is lost in training."""

import pytest
import torch

from tests.contract.cases import every_case, every_mechanism
from tests.contract.harness import model_gradients, probe, random_model, random_tokens


def loss_of(model, tokens, **inputs):
    output = model(tokens, use_cache=False, **inputs)
    return probe(output.logits, output.get("aux_loss"))


@every_case
def test_logits_and_gradients_match_with_the_cache_on_and_off(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    on, off = (model(tokens, use_cache=use_cache) for use_cache in (True, False))
    runtime.assert_close(on.logits, off.logits)
    runtime.assert_all_close(model_gradients(probe(on.logits), model), model_gradients(probe(off.logits), model))


@every_case
def test_gradients_survive_checkpointing_and_a_second_forward(case, runtime):
    model, tokens = random_model(case, runtime).train(), random_tokens(runtime, rows=2)
    batches = [tokens[:1], tokens[1:, :26]]
    first, second = (model_gradients(loss_of(model, batch), model) for batch in batches)
    expected = {name: first[name] + second[name] for name in first}
    for reentrant in [None, False, True]:
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        runtime.assert_all_close(model_gradients(sum(loss_of(model, batch) for batch in batches), model), expected)


@every_mechanism
@pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
def test_checkpointing_runs_each_layer_again_with_the_same_dropout(case, runtime, reentrant):
    model = random_model(case.but(attention_dropout=0.2, residual_dropout=0.2), runtime).train()
    tokens, calls = random_tokens(runtime), []
    torch.manual_seed(1)
    expected = model_gradients(loss_of(model, tokens), model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(lambda module, _: calls.append(module))
    torch.manual_seed(1)
    runtime.assert_all_close(model_gradients(loss_of(model, tokens), model), expected)
    assert len(calls) == 2 * model.config.num_hidden_layers
