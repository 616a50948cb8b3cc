"""The tiled prefill on plain tensors."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fewkeys.ops.backends import load_backend
from fewkeys.ops.cpu.support import llvm_obstacle
from fewkeys.ops.layout import Layout
from fewkeys.ops.prefill import Sampling, sampled_attention
from fewkeys.ops.primitives import Primitives
from fewkeys.ops.types import Probes
from tests.contract.harness import noise
from tests.reference.prefill import tiled_prefill

FIRST, THRESHOLD, SEED = 256, 0.9, 3
needs_kernels = pytest.mark.skipif(llvm_obstacle() is not None, reason=str(llvm_obstacle()))


def problem(length, heads=4, kv_heads=2, size=16, dtype=torch.float64):
    """Every second head attends sharply, so that it probes finely."""
    q, k, v = (
        noise(name, 1, n, length, size).to(dtype) for name, n in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
    )
    q[:, 1::2] *= 3
    return q, k, v


def attend(runtime, q, k, v, layout=None, threshold=THRESHOLD, following=0, fewest_logits=0):
    layout = layout or Layout.without_past(torch.ones(1, k.shape[2], dtype=torch.bool), None).last(q.shape[2])
    q, k, v, layout = (x.to(torch.device(runtime.device)) for x in (q, k, v, layout))
    sampling = Sampling(threshold, FIRST, [following], SEED, 0, fewest_logits)
    return [x.cpu() for x in sampled_attention(Primitives(runtime.backend, q), q, k, v, layout, sampling)]


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 2, 16), (2, 2, 48), (7, 1, 80)])
def test_it_follows_the_reference(fast, heads, kv_heads, size):
    q, k, v = problem(690, heads, kv_heads, size)
    expected, share = tiled_prefill(q[0], k[0], v[0], THRESHOLD, FIRST, SEED)
    assert 0.3 < share < 0.97
    fast.assert_close(attend(fast, *(x.to(fast.dtype) for x in (q, k, v)))[0][0], expected)


def test_a_low_threshold_is_dense_attention(fast):
    q, k, v = problem(690, dtype=fast.dtype)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    for threshold in 0, 1e-30:
        fast.assert_close(attend(fast, q, k, v, threshold=threshold)[0], expected)
    assert attend(fast, q, k, v, threshold=0)[1] == 690 * 691 / 2


def test_too_few_tiles_are_read_densely(fast):
    q, k, v = problem(690, dtype=fast.dtype)
    n_logits = (640**2 - FIRST**2) // 2
    assert attend(fast, q, k, v, fewest_logits=n_logits)[1] == attend(fast, q, k, v)[1] != 690 * 691 / 2
    assert attend(fast, q, k, v, fewest_logits=n_logits + 1)[1] == 690 * 691 / 2


def test_chunks_of_whole_tiles_change_nothing(fast):
    q, k, v = problem(780, dtype=fast.dtype)
    whole, n_read = attend(fast, q, k, v)
    chunks = [
        attend(fast, q[:, :, a:b], k[:, :, :b], v[:, :, :b], following=780 - b)
        for a, b in [(0, 128), (128, 512), (512, 768), (768, 780)]
    ]
    fast.assert_close(torch.cat([out for out, _ in chunks], 2), whole)
    assert abs(sum(n for _, n in chunks) - n_read) <= len(chunks)  # each count is rounded


@settings(max_examples=8)
@given(lengths=st.lists(st.sampled_from([5, 130, 416, 600]), min_size=1, max_size=3), seed=st.integers(0, 99))
def test_each_document_is_read_as_if_alone(fast, lengths, seed):
    """Packed into one row with padding anywhere, beside a row of padding."""
    q, k, v = problem(sum(lengths), dtype=fast.dtype)
    documents = zip(*(x.split(lengths, 2) for x in (q, k, v)), strict=True)
    alone = torch.cat([attend(fast, *document)[0] for document in documents], 2)
    live = torch.zeros(2, sum(lengths) + 9, dtype=torch.bool)
    live[1] = torch.randperm(live.shape[1], generator=torch.Generator().manual_seed(seed)) >= 9
    starts, padded = torch.zeros_like(live), q.new_ones(2, q.shape[1], live.shape[1], q.shape[3])
    starts[live] = torch.cat([torch.arange(n) == 0 for n in lengths])
    padded[1][:, live[1]] = q[0]
    out = attend(fast, padded, *(x.expand(2, -1, -1, -1) for x in (k, v)), Layout.without_past(live, starts))[0]
    fast.assert_close(out[1][:, live[1]], alone[0])
    assert out.isfinite().all()


def test_one_unusual_query_finds_its_key(fast):
    """No evenly spaced probe wants that key."""
    q, k, v = (x * 0.3 for x in problem(2100, 1, 1, dtype=fast.dtype))
    q[0, 0, 1925, 0], k[0, 0, 700, 0] = 8, 8
    q[0, 0, :1925, 0] = q[0, 0, 1926:, 0] = 0
    out, n_read = attend(fast, q, k, v, threshold=0.3)
    assert (out[0, 0, 1925] - v[0, 0, 700]).abs().max() < 0.01
    assert n_read < 0.5 * 2100**2 / 2


@needs_kernels
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 1e-3), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize("sharpness", [1, 100])
def test_the_kernel_s_probes_are_those_of_pytorch(dtype, tolerance, sharpness):
    """In bfloat16 its exponential is within 6%, and the probabilities are squared. Sharp logits overflow it."""
    q, k = (noise("q", 3, 12, 48) * sharpness).to(dtype), noise("k", 2, 333, 48).to(dtype)
    probes = Probes(q, torch.tensor([1, 0, 1]), 333 - 7 * torch.arange(36).view(3, 12), torch.tensor([[64, 128]] * 3))
    actual, expected = (load_backend(name).probe(probes, k, 48**-0.5) for name in ("llvm", "tiled"))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=1e-12)
