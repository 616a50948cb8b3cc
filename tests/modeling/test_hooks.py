"""A hook on a submodule sees what it would see in a Llama, however many tokens there are."""

import pytest
import torch

from tests.contract.cases import BACKBONE, cases
from tests.contract.harness import logits_of, random_model, random_tokens
from tests.generation.models import EXACT

TOKENS = random_tokens(EXACT, rows=4, length=300)
WIDTH, INNER = BACKBONE["hidden_size"], BACKBONE["intermediate_size"]
OUTPUT_WIDTHS = {
    "layers.0": WIDTH,
    "layers.0.input_layernorm": WIDTH,
    "layers.0.self_attn.o_proj": WIDTH,
    "layers.0.post_attention_layernorm": WIDTH,
    "layers.0.mlp": WIDTH,
    "layers.0.mlp.act_fn": INNER,
    "layers.0.mlp.down_proj": WIDTH,
    "norm": WIDTH,
}


def one_layer(case):
    return random_model(case.but(num_hidden_layers=1), EXACT)


@pytest.mark.parametrize("name", OUTPUT_WIDTHS)
@cases("nsa-pretrained", "memory_sparse-pretrained")
def test_one_call_on_the_whole_batch(case, name):
    model, shapes = one_layer(case), []
    model.model.get_submodule(name).register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    logits_of(model, TOKENS)
    assert shapes == [(4, 300, OUTPUT_WIDTHS[name])]


@cases("nsa", "memory_sparse-ternary", "growing_memory", "mosrah")
@pytest.mark.parametrize("how", ["hook", "patch"])
def test_steering_the_last_token_moves_only_that(case, how):
    model = one_layer(case.but(kv_share_group=1) if case.mechanism == "growing_memory" else case)
    before, mlp = logits_of(model, TOKENS), model.model.layers[0].mlp

    def steered(output):
        return torch.cat([output[:, :-1], output[:, -1:] + 1], 1)

    if how == "hook":
        mlp.register_forward_hook(lambda _, __, output: steered(output))
    else:
        mlp.forward = lambda x, forward=mlp.forward: steered(forward(x))
    after = logits_of(model, TOKENS)
    EXACT.assert_close(after[:, :-1], before[:, :-1])
    assert (after - before)[:, -1].abs().amax(1).min() > 0.01
