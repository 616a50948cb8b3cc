"""What only a real GPU can show."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import fewkeys
from fewkeys.ops.layout import Layout
from fewkeys.ops.primitives import Primitives
from fewkeys.ops.types import Ballot, Blocks, Voters

from .conftest import needs_triton

pytestmark = [*needs_triton, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
CONFIGS = [fewkeys.NSAConfig, fewkeys.MemorySparseConfig, fewkeys.GrowingMemoryConfig, fewkeys.MoSRAHConfig]


def random(*shape):
    return torch.randn(*shape, 128, device="cuda", dtype=torch.bfloat16).transpose(1, 2)


def relative_error(actual, expected):
    return (actual.double() - expected).norm() / expected.norm()


def sparse_results(backend, q, k, v, d_out, layout, picks=None):
    """Picks, then each kind of attention's output and gradients."""
    ops, inputs = Primitives(backend, q), [x.detach().requires_grad_() for x in (q, k, v)]
    own = ops.select([Voters(q, k, layout.span())], Ballot(layout.span(unit=64), 16, lists=k.shape[1], pool=64))
    picks, results = own if picks is None else picks, []
    for call in (
        lambda: ops.band(*inputs, layout.span(300)),
        lambda: ops.blocks(*inputs, layout.span(), Blocks(picks, 64)),
        lambda: ops.blocks(*inputs, layout.span(), Blocks(picks * 64, 1)),
    ):
        out = call().out
        results += [x[-1:].detach().clone() for x in (out, *torch.autograd.grad(out, inputs, d_out))]
    return own, results


def test_the_last_row_is_right_at_offsets_past_2_to_the_31():
    if torch.cuda.get_device_properties().total_memory < 70e9:
        pytest.skip("needs an 80 GB card")
    torch.manual_seed(0)
    rows, length = 257, 4096  # the last row's queries begin at element 2 ** 31
    q, d_out = random(rows, length, 16), random(rows, length, 16)
    far_apart = torch.empty(rows, 2**23, device="cuda", dtype=torch.bfloat16)  # and so do its keys
    k, v = far_apart[:, : 2 * 2 * length * 128].normal_().view(rows, 2, 2, length, 128).unbind(1)
    layout = Layout.without_past(torch.ones(1, length, dtype=torch.bool, device="cuda"), None)
    picks, ours = sparse_results("triton", q, k, v, d_out, layout)
    last = [x[-1:].double() for x in (q, k, v, d_out)]
    exact_picks, exact = sparse_results("eager", *last, layout, picks[-1:])
    assert (picks[-1:].sort().values == exact_picks.sort().values).all(3).float().mean() > 0.999
    for actual, expected in zip(ours, exact, strict=True):
        assert relative_error(actual, expected) < 2**-7  # bfloat16's spacing


@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_a_static_step_never_waits_for_the_device_and_replays_as_a_graph(kind):
    torch.manual_seed(0)
    config = kind(vocab_size=64, hidden_size=256, num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=2)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda().eval()
    tokens, caches = torch.randint(64, (2, 1600), device="cuda"), [model.cache_class(config, 1700) for _ in range(2)]
    for cache in caches:
        model(tokens[:, :1500], cache=cache)
        model(tokens[:, 1500:1501], cache=cache)
    token, graph = tokens[:, :1].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = model(token, cache=caches[0]).logits
    for n in range(1501, 1600):
        token.copy_(tokens[:, n, None])
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = model(token, cache=caches[1]).logits
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(replayed, expected)
    assert caches[0].get_seq_length() == 1600
