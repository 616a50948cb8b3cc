"""The linear layers that `generate` runs on a CPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

from fewkeys.modeling import linear
from fewkeys.modeling.ternary import TernaryLinear
from tests.contract.cases import CASES
from tests.contract.harness import random_model
from tests.contract.runtimes import Runtime
from tests.generation.support import assert_matches_one_pass, generate, prompts
from tests.stock.families import TOKENS, sparse_model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("n_tokens", "width"), [(1, 256), (2, 256), (7, 256), (70, 256), (200, 256), (20, 250)])
@torch.no_grad()
def test_a_product_is_rounded_only_once(dtype, n_tokens, width, monkeypatch):
    monkeypatch.setattr(linear, "_WIDENED_AT_ONCE", 2**15)
    monkeypatch.setattr(linear, "_WIDENS", True)  # as with AVX2, where no product is left to PyTorch's 16-bit code
    monkeypatch.setattr(linear, "_MOST_TOKENS", 128)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(width, n_tokens).T[None], torch.randn(301, width), torch.randn(301)
    for arguments in [[y.to(dtype) for y in given] for given in ((x, weight, bias), (x, weight))]:
        exact = F.linear(*(y.double() for y in arguments))
        torch.testing.assert_close(
            linear.fast_linear(*arguments).double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-4
        )


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("n_tokens", [0, 1, 200])
@torch.no_grad()
def test_float32_products_by_onednn_keep_their_precision(n_tokens, monkeypatch):
    monkeypatch.setattr(linear, "_PREFERS_ONEDNN", True)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(250, n_tokens, 2).permute(2, 1, 0), torch.randn(301, 250), torch.randn(301)
    for arguments in (x, weight, bias), (x, weight):
        exact = F.linear(*(y.double() for y in arguments))
        torch.testing.assert_close(linear.fast_linear(*arguments).double(), exact, rtol=1e-5, atol=1e-4)


@torch.no_grad()
def test_wrong_arguments_raise_as_in_pytorch():
    x, weight = torch.ones(1, 256).bfloat16(), torch.ones(256, 256).bfloat16()
    for arguments in (x[:, :128], weight), (x.float(), weight), (x, weight, x[0, :9]), (x, weight, x[0].float()):
        with pytest.raises(RuntimeError):
            linear.fast_linear(*arguments)


def test_generate_uses_them_and_leaves_plain_layers_even_after_an_error():
    model, kinds = sparse_model("llama", "nsa", vocab_size=2048).bfloat16(), []

    def fail(*_):
        kinds.append(type(model.lm_head))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.generate(TOKENS, max_new_tokens=2, logits_processor=[fail])
    assert kinds == [linear.FastLinear] and type(model.lm_head) is nn.Linear


def test_a_layer_whose_weight_a_quantiser_has_packed_away_is_left_alone():
    model = sparse_model("llama", "nsa")
    layer, expected = model.model.layers[0].mlp.up_proj, model.generate(TOKENS, max_new_tokens=2)
    layer.forward = partial(F.linear, weight=layer.weight)
    del layer.weight
    assert torch.equal(model.generate(TOKENS, max_new_tokens=2), expected)


def test_a_step_of_routed_heads_on_the_kernel_matches_one_pass(monkeypatch):
    monkeypatch.setattr(linear, "_FEWEST_WEIGHTS", 1)
    case = CASES["mosrah"].but(head_dim=20, rope_mode="semantic_sequence")  # which has no fused step
    model = random_model(case, runtime := Runtime("auto", torch.float32, "cpu"))
    tokens, mask = prompts(runtime, 0, 3)
    assert_matches_one_pass(model, runtime, generate(model, tokens, mask), mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_the_kernel_rounds_a_ternary_layers_inputs_alike(dtype):
    torch.manual_seed(0)
    layer, x = TernaryLinear(256, 256, bias=False).to(dtype).eval(), torch.randn(3, 40, 256).to(dtype)
    layer.weight.copy_(torch.eye(256))  # so that no sum is rounded
    x *= torch.tensor([0, 1e-6, 9])[:, None, None]
    expected = layer(x)
    with linear.fast_linear_layers(layer):
        assert torch.equal(layer(x), expected)


@torch.no_grad()
def test_outside_generate_a_ternary_layer_keeps_its_tangent():
    layer, x = TernaryLinear(256, 256).bfloat16().eval(), torch.randn(1, 256).bfloat16()
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.clone()))).tangent.any()
