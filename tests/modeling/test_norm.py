"""The fused norms that `generate` runs."""

import pytest
import torch
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.granite.modeling_granite import GraniteRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm

from fewkeys.modeling.layers import RMSNorm
from fewkeys.modeling.linear import fast_linear_layers
from fewkeys.modeling.norm import fused_rms_norm
from fewkeys.ops.cpu.support import llvm_obstacle


@pytest.mark.skipif(llvm_obstacle() is not None, reason="the CPU kernels cannot run here")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cls", [GraniteRMSNorm, RMSNorm])
@torch.no_grad()
def test_a_fused_norm_rounds_as_the_plain_one(cls, dtype):
    torch.manual_seed(0)
    norm, x = cls(272, 0.1).to(dtype), (torch.randn(272, 5, 3) * torch.tensor([0, 1, 300])).permute(2, 1, 0).to(dtype)
    norm.weight.normal_()
    expected = norm(x)
    with fast_linear_layers(norm):
        with fast_linear_layers(norm):
            pass
        actual = norm(x)
        assert type(norm) is not cls or norm.in_generate
    assert type(norm) is cls and torch.equal(actual, fused_rms_norm(x, norm.weight, 0.1))
    assert (actual == expected).float().mean() > 0.99
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("cls", [GemmaRMSNorm, Olmo2RMSNorm])
def test_a_norm_with_another_formula_is_left_alone(cls):
    with fast_linear_layers(norm := cls(256).bfloat16()):
        assert type(norm) is cls


@pytest.mark.parametrize("cls", [LlamaRMSNorm, GraniteRMSNorm])
@torch.no_grad()
def test_a_patched_class_keeps_its_forward(cls, monkeypatch):
    norm, x = cls(256).bfloat16(), torch.ones(1, 256).bfloat16()
    with fast_linear_layers(norm):
        assert type(norm) is not cls
    monkeypatch.setattr(cls, "forward", lambda self, x: 3 * x)
    with fast_linear_layers(norm):
        assert torch.equal(norm(x), 3 * x)


def test_what_the_kernel_cannot_take_goes_the_plain_way():
    norm, x = GraniteRMSNorm(256).bfloat16(), torch.ones(2, 256).bfloat16()
    with fast_linear_layers(norm):
        assert norm(x).requires_grad
        with torch.no_grad():
            assert norm(x.float()).dtype == torch.float32 and norm(x[:, :1]).shape == (2, 256)
