"""Outputs, log-sum-exps and gradients of the sparse back ends, against the eager one in float64."""

import pytest
import torch

from fewkeys.ops.primitives import Primitives
from fewkeys.ops.rotary import rotate
from fewkeys.ops.types import EMPTY, Blocks

from .conftest import HAS_TRITON, needs_triton
from .problems import Shape, make_layout, make_lists, make_tensors

SHAPES = {
    "prefill": Shape(),
    "ragged": Shape(ragged=True, group=1, head_size=48),
    "continued": Shape(queries=37, past=130, kv_heads=1, group=7, ragged=True),
    "step": Shape(queries=1, past=300, group=4, ragged=True),
}


def band(window=None, unit=1):
    return lambda ops, q, k, v, layout, shape: ops.band(q, k, v, layout.span(window, unit=unit))


def skipping(size):
    def call(ops, q, k, v, layout, shape):
        ids = make_lists(shape, shape.kv_heads, 5, k.shape[2] // size, q.device)
        return ops.band(q, k, v, layout.span(), Blocks(ids, size))

    return call


def listed(size, count, lists, window=None):
    def call(ops, q, k, v, layout, shape):
        n_lists = {"layer": 1, "group": shape.kv_heads, "head": q.shape[1]}[lists]
        ids = make_lists(shape, n_lists, count, -(-k.shape[2] // size), q.device)
        return ops.blocks(q, k, v, layout.span(window, skip=2), Blocks(ids, size))

    return call


CALLS = {
    "causal": band(),
    "window": band(window=9),
    "summaries": band(unit=4),
    "skip 1": skipping(1),
    "skip 3": skipping(3),
    "blocks of 16": listed(16, 2, "group"),
    "blocks of 12, one list": listed(12, 2, "layer", window=60),
    "blocks of 3": listed(3, 9, "group", window=60),
    "most of a window": listed(1, 40, "head", window=30),
    "tokens by head": listed(1, 20, "head"),
}


def results(backend, call, shape, dtype, device):
    layout = make_layout(shape, device)
    inputs = [x.to(dtype).requires_grad_() for x in make_tensors(shape, layout.n_slots, device)]
    out, lse = call(Primitives(backend, inputs[0]), *inputs, layout, shape)
    saw = lse > EMPTY / 2
    d_out = make_tensors(shape, 1, device, seed=2)[0].to(dtype)
    grads = torch.autograd.grad((out * d_out).sum() + (lse * d_out[..., 0])[saw].sum(), inputs)
    return [x.double() for x in (out, lse.where(saw, -100.0), *grads)]


@pytest.fixture(autouse=True)
def small_lists_are_gathered(monkeypatch):
    """At these sizes the Triton back end would read every list under a mask. Now it does so for "most of a window"."""
    if HAS_TRITON:
        rule = "fewkeys.ops.triton.attention._masking_is_cheaper"
        monkeypatch.setattr(rule, lambda q, k, span, blocks, _: q.shape[2] >= 16 and span.width <= blocks.ids.shape[3])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("call", CALLS)
def test_matches_eager(backend, where, call, shape):
    shape = SHAPES[shape]
    if backend == "triton" and where == "cpu" and call in ("blocks of 3", "tokens by head"):
        shape = shape._replace(queries=min(shape.queries, 5), past=shape.past + 60)  # each query is a slow program
    dtype, tolerance = (torch.float64, 1e-12) if backend == "tiled" else (torch.float32, 2e-5)
    expected = results("eager", CALLS[call], shape, torch.float64, where)
    torch.testing.assert_close(
        results(backend, CALLS[call], shape, dtype, where), expected, atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("backend", [pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize(("call", "masked"), [("blocks of 12, one list", True), ("blocks of 16", False)])
def test_chunks_of_queries_match_eager(backend, where, call, masked, monkeypatch):
    monkeypatch.setattr("fewkeys.ops.triton.attention._masking_is_cheaper", lambda *_: masked)
    monkeypatch.setattr("fewkeys.ops.triton.launch.SCRATCH_BYTES", 400 if masked else 2**14)
    shape = Shape(queries=40, past=45, kv_heads=1, ragged=True)
    expected = results("eager", CALLS[call], shape, torch.float64, where)
    torch.testing.assert_close(
        results(backend, CALLS[call], shape, torch.float32, where), expected, atol=2e-5, rtol=2e-5
    )


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float16, marks=pytest.mark.outside), torch.bfloat16], ids=["float16", "bfloat16"]
)
@pytest.mark.parametrize("call", ["causal", "skip 3", "blocks of 16", "blocks of 3"])
@pytest.mark.parametrize(("group", "head_size"), [(1, 32), (3, 80), (4, 128), (16, 64), (2, 256)])
def test_half_precision_is_about_as_close_as_eager(backend, where, call, dtype, group, head_size, monkeypatch):
    shape = Shape(queries=700, kv_heads=2, group=group, head_size=head_size, ragged=True)
    if backend == "llvm":
        shape = shape._replace(queries=90, past=100)
    elif where == "cpu":
        if (backend == "triton" and dtype == torch.bfloat16) or group != 3:
            pytest.skip("the interpreter has no bfloat16, and only a GPU tiles by head size")
        shape = shape._replace(queries=4 if call == "blocks of 3" else 40, past=100)
    exact = results("eager", CALLS[call], shape, torch.float64, where)

    def rounded_logits(q, k, scale):  # as in transformers' eager attention
        return (q @ k.repeat_interleave(group, 1).mT).float() * scale

    monkeypatch.setattr("fewkeys.ops.eager._logits", rounded_logits)
    plain, ours = (results(name, CALLS[call], shape, dtype, where) for name in ("eager", backend))
    for n in (0, 2, 3, 4):
        assert (ours[n] - exact[n]).norm() <= 2 * (plain[n] - exact[n]).norm()


def test_long_spans_are_merged_across_tiles(backend, where):
    shape = Shape(queries=2 if backend == "triton" else 130, past=2300, kv_heads=1, group=2, ragged=True)
    expected = results("eager", CALLS["causal"], shape, torch.float64, where)
    torch.testing.assert_close(
        results(backend, CALLS["causal"], shape, torch.float32, where), expected, atol=2e-5, rtol=2e-5
    )


def test_rotation(backend, where):
    def rotated(name, dtype):
        x, angles, _ = make_tensors(Shape(queries=9, kv_heads=1, head_size=48), 9, where)
        x, cos, sin = x.to(dtype).requires_grad_(), angles[..., :24].cos().to(dtype), angles[..., :24].sin().to(dtype)
        out = rotate(x, torch.cat([cos, cos], 3), torch.cat([-sin, sin], 3), name)
        return [out.double(), torch.autograd.grad(out.sin().sum(), x)[0].double()]

    torch.testing.assert_close(rotated(backend, torch.float32), rotated("eager", torch.float64), atol=1e-5, rtol=1e-5)


def test_mix(backend, where):
    def mixed(name, dtype):
        outputs = [make_tensors(Shape(head_size=48), 1, where, seed)[0].to(dtype).requires_grad_() for seed in range(3)]
        weights = torch.linspace(-1, 2, 3 * 70, device=where).view(3, 1, 1, 70).to(dtype).requires_grad_()
        out = Primitives(name, outputs[0]).mix(outputs, weights)
        return [x.double() for x in (out, *torch.autograd.grad(out.sin().sum(), [weights, *outputs]))]

    torch.testing.assert_close(mixed(backend, torch.float32), mixed("eager", torch.float64), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("call", ["window", "blocks of 16", "blocks of 3"])
def test_dropout_is_the_same_in_the_backward(call):
    shape = Shape(queries=40, kv_heads=1, group=2, head_size=4)
    layout = make_layout(shape, "cpu")

    def dropped(*inputs):
        torch.manual_seed(0)
        return CALLS[call](Primitives("tiled", inputs[0], dropout=0.3), *inputs, layout, shape).out

    inputs = [x.requires_grad_() for x in make_tensors(shape, layout.n_slots, "cpu")]
    assert not torch.allclose(dropped(*inputs), CALLS[call](Primitives("tiled", inputs[0]), *inputs, layout, shape).out)
    assert torch.autograd.gradcheck(dropped, inputs, fast_mode=True)
