"""The 16-bit linear layers that `generate` runs on a CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fewkeys.modeling import linear
from tests.stock.families import TOKENS, sparse_model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("n_tokens", "width"), [(1, 256), (2, 256), (7, 256), (70, 256), (200, 256), (20, 250)])
@torch.no_grad()
def test_a_product_is_rounded_only_once(dtype, n_tokens, width, monkeypatch):
    monkeypatch.setattr(linear, "_WIDENED_AT_ONCE", 2**15)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(width, n_tokens).T[None], torch.randn(301, width), torch.randn(301)
    for arguments in [[y.to(dtype) for y in given] for given in ((x, weight, bias), (x, weight))]:
        exact = F.linear(*(y.double() for y in arguments))
        torch.testing.assert_close(
            linear.fast_linear(*arguments).double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-4
        )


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
