import pytest

from tests.contract.cases import GROWING_MEMORY
from tests.contract.harness import (
    assert_matches_reference,
    logits_of,
    new_model,
    random_model,
    random_tokens,
)


def layers_with(model, module):
    return [
        index for index, layer in enumerate(model.model.layers) if f"{module}.weight" in layer.self_attn.state_dict()
    ]


def test_a_new_model_equals_plain_cross_layer_attention(runtime):
    model, plain = new_model(GROWING_MEMORY, runtime), random_model(GROWING_MEMORY.but(use_memory=False), runtime)
    assert not model.load_state_dict(plain.state_dict(), strict=False).unexpected_keys
    runtime.assert_close(logits_of(model, random_tokens(runtime)), logits_of(plain, random_tokens(runtime)))


@pytest.mark.parametrize(
    ("fields", "first_layers", "key_maps", "gates"),
    [
        (dict(kv_share_group=4), [0], [], []),
        (dict(kv_share_group=2), [0, 2], [], [2, 3]),
        (dict(kv_share_group=3), [0, 3], [], [3]),
        (dict(kv_share_group=[1, 2, 1]), [0, 1, 3], [0, 1], [1, 2, 3]),
        (dict(kv_share_group=1), [0, 1, 2, 3], [0, 1, 2], [1, 2, 3]),
        (dict(kv_share_group=1, use_memory=False), [0, 1, 2, 3], [], []),
    ],
)
def test_only_parameters_that_can_learn_exist(runtime, fields, first_layers, key_maps, gates):
    model = random_model(GROWING_MEMORY.but(qk_norm=True, **fields), runtime)
    assert layers_with(model, "k_proj") == layers_with(model, "v_proj") == layers_with(model, "k_norm") == first_layers
    assert layers_with(model, "memory_key_proj") == key_maps
    assert layers_with(model, "memory_gate") == gates
    assert_matches_reference(model, runtime, random_tokens(runtime, length=5)[0])


def test_output_projections_start_scaled_by_depth(runtime):
    model = new_model(GROWING_MEMORY.but(hidden_size=128), runtime)
    for layer in model.model.layers:
        ratio = layer.self_attn.o_proj.weight.std() / layer.self_attn.q_proj.weight.std()
        assert ratio.item() == pytest.approx((2 * 4) ** -0.5, rel=0.05)
