"""Long prompts in 16 bits, which only a GPU reads with its large tiles."""

import pytest
import torch

from fewkeys.compat import CACHE_NAME
from fewkeys.ops.layout import Layout
from fewkeys.ops.prefill import Sampling, sampled_attention
from fewkeys.ops.primitives import Primitives
from tests.ops.test_on_gpu import pytestmark, relative_error  # noqa: F401
from tests.stock.families import tiny_model

from .test_rule import problem


@pytest.mark.parametrize("shape", [(8, 2, 128), (7, 1, 64), (16, 1, 128), (2, 2, 64)], ids=str)
@torch.no_grad()
def test_the_kernels_match_the_cpu_repeat_exactly_and_never_wait(shape):
    inputs, sampling = problem(4200, *shape, dtype=torch.bfloat16), Sampling(0.1, 512, [0], 3)
    layout = Layout.without_past(torch.ones(1, 4200, dtype=torch.bool), None)
    wide = [x.double() for x in inputs]
    expected, n_expected = sampled_attention(Primitives("tiled", wide[0]), *wide, layout, sampling)
    q, k, v = (x.cuda() for x in inputs)
    arguments = Primitives("triton", q), q, k, v, layout.to(q.device), sampling
    out, n_read = sampled_attention(*arguments)
    assert relative_error(out.cpu(), expected) < 2**-7  # bfloat16's spacing
    assert n_read.item() == pytest.approx(n_expected.item(), rel=1e-3) and n_read < 0.9 * 4200**2 / 2
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = sampled_attention(*arguments)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(again, out)


@pytest.mark.parametrize(("mechanism", "n_pads"), [("nsa", 0), ("memory_sparse", 77)])
def test_generate_samples_a_prompt_past_the_break_even_and_reads_a_shorter_one_densely(mechanism, n_pads, monkeypatch):
    monkeypatch.setattr("fewkeys.modeling.prefill.GPU_PROMPT_BREAK_EVEN", 2**31)
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64, "num_hidden_layers": 2}
    model = tiny_model("llama", mechanism, max_position_embeddings=2**15, **sizes).to("cuda", torch.bfloat16)

    def read(length, threshold):
        model.config.fewkeys = {"prefill_threshold": threshold}
        tokens = torch.randint(3, 97, (2, length), generator=torch.Generator().manual_seed(0)).cuda()
        mask = (torch.arange(length) >= torch.tensor([[n_pads], [0]])).long().cuda()
        options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(tokens, attention_mask=mask, **options)
        return output.logits[0], output[CACHE_NAME].prompt_keys_read / (length / 2)

    (sampled, share), (dense, whole) = read(30_000, 0.08), read(30_000, 0)
    assert share < 0.9 and whole > 0.99
    assert relative_error(sampled, dense) < 0.05
    assert read(9000, 0.08)[1] > 0.99
