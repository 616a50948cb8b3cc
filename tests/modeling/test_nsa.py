import torch

from tests.contract.cases import NSA
from tests.contract.harness import logits_of, new_model, random_model, random_tokens


def attention_parameters(case, runtime, layer=0):
    return dict(new_model(case, runtime).model.layers[layer].self_attn.named_parameters())


def test_compression_starts_as_the_identity_and_the_softmax_gate_at_zero(runtime):
    parameters = attention_parameters(NSA.but(gate="softmax"), runtime)
    runtime.assert_close(parameters["compress_proj.weight"], torch.eye(16))
    assert parameters["branch_gate.weight"].tolist() == [0, 0, 0]


def test_the_mass_gate_and_dense_layers_add_no_parameters(runtime):
    case, projections = NSA.but(gate="mass", dense_windows=[None, 5]), {f"{which}_proj.weight" for which in "qkvo"}
    assert attention_parameters(case, runtime).keys() == projections | {"compress_proj.weight"}
    assert attention_parameters(case, runtime, layer=1).keys() == projections


def test_the_mass_gate_is_dense_exactly_as_far_as_the_budget_reaches(runtime):
    tokens, reach = random_tokens(runtime), 5 + 4 * 4  # The window, and four blocks of four.
    sparse = logits_of(random_model(NSA.but(gate="mass"), runtime), tokens)[0]
    dense = logits_of(random_model(NSA.but(dense_windows=[100, 100]), runtime), tokens)[0]
    runtime.assert_close(sparse[:reach], dense[:reach])
    assert (sparse[reach] - dense[reach]).abs().max() > 1e-3
