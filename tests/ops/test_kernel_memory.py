"""On drawn problems, the Triton kernels match the eager back end, stay in bounds, have no races, and read no scratch
memory before writing it."""

import os
import random

import pytest
import torch

from fewkeys.ops.prefill import _scores
from fewkeys.ops.primitives import Primitives
from fewkeys.ops.tiles import SINKS, TILE, Draw, Tiles
from fewkeys.ops.types import EMPTY, Blocks, ScoringHeads, Span, TopK

from .conftest import KERNEL_DEVICE
from .problems import Shape, make_lists, make_tensors

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.triton,
    pytest.mark.outside,
    pytest.mark.skipif(KERNEL_DEVICE == "cuda", reason="hooks into the interpreter"),
]

from fewkeys.ops.triton import attention, launch, selection  # noqa: E402

from .interpreting import CONSUMER, HOPPER, MemoryCheck  # noqa: E402

SEEDS = range(int(os.environ.get("KERNEL_SEEDS", 4)))
# Only 16-bit tensors get a card's own tiles, and Hopper's descriptors.
MACHINES = [(HOPPER, torch.float16), (CONSUMER, torch.float32), (CONSUMER, torch.float16)]


@pytest.fixture(params=SEEDS)
def draw(request):
    return random.Random(request.node.name)


@pytest.fixture
def dtype(draw, monkeypatch):
    """Also sets the checks up, on a drawn card."""
    device, dtype = draw.choice(MACHINES)
    MemoryCheck(monkeypatch, device)
    monkeypatch.setattr(launch, "SCRATCH_BYTES", draw.choice([2**30, 2**30, 2**13]))
    torch.use_deterministic_algorithms(True)  # fills new tensors with NaN, or the largest integer
    yield dtype
    torch.use_deterministic_algorithms(False)


def draw_problem(draw, most_queries):
    """A shape, its number of keys, and a span whose bounds rise by leaps. Some queries see nothing."""
    length, n_keys = draw.choice([1, 3, most_queries]), draw.randint(30, 600)
    shape = Shape(length, 0, draw.randint(1, 2), draw.choice([1, 2, 3, 5]), draw.choice([6, 16, 24]))
    torch.manual_seed(draw.getrandbits(32))
    size, width = (draw.randint(1, 2), length), draw.choice([n_keys, draw.randint(1, n_keys), draw.randint(1, 30)])
    lo, hi = (bound.sort().values for bound in torch.randint(n_keys + 20, (3, *size)).clamp(max=n_keys).aminmax(dim=0))
    lo = (lo // draw.choice([1, 9])).maximum(hi - width)
    return shape, n_keys, Span(lo, hi * (torch.rand(size) < 0.85), width=width)


@pytest.mark.parametrize("way", ["band", "skipping", "masked", "by block", "by query"])
def test_attention(way, draw, dtype, monkeypatch):
    shape, n_keys, span = draw_problem(draw, 3 if way == "by query" else 14)
    size = draw.choice([12, 16, 33, 128] if way == "by block" else [1, 2, 3, 12, 64, 96])
    heads = shape.kv_heads * shape.group
    lists = shape.kv_heads if way == "skipping" else draw.choice([shape.kv_heads, 1, heads])
    blocks = Blocks(make_lists(shape, lists, draw.randint(1, 40 if size <= 3 else 3), -(-n_keys // size), "cpu"), size)

    def results(backend, dtype):
        inputs = [x.to(dtype).requires_grad_() for x in make_tensors(shape, n_keys, "cpu")]
        ops, d_out = Primitives(backend, inputs[0]), make_tensors(shape, 1, "cpu", seed=2)[0].to(dtype)
        attend = ops.band if way in ("band", "skipping") else ops.blocks
        out, lse = attend(*inputs, span, None if way == "band" else blocks)
        lse = lse.where(lse > EMPTY / 2, -100.0)
        grads = torch.autograd.grad((out * d_out).sum() + (lse * d_out[..., 0]).sum(), inputs)
        return [x.double() for x in (out, lse, *grads)]

    monkeypatch.setattr(attention, "_masking_is_cheaper", lambda *_: way == "masked")
    monkeypatch.setattr(Blocks, "are_shared", lambda *_: way == "by block")
    ours = results("triton", dtype)
    for actual, expected in zip(ours, results("eager", torch.float64), strict=True):
        tolerance = 32 * torch.finfo(dtype).eps if dtype == torch.float16 else 5e-5
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("way", ["logits", "thresholded", "pooled", "two scorers"])
def test_selection(way, draw, dtype, monkeypatch):
    """Dot products are exact here, so their ties are. Summed probabilities are only close, so those keys differ."""
    by_head, pool = way in ("logits", "thresholded"), draw.randint(1, 5) if way == "pooled" else 1
    shape, n_keys, span = draw_problem(draw, 3 if by_head else 18)
    q, k, v = make_tensors(shape, n_keys, "cpu")
    if by_head:
        k = k[:, :, torch.arange(n_keys) % draw.choice([n_keys, 64, 29, 1])]
    candidates = Span(-(-span.lo // pool), span.hi // pool, width=span.width // pool + 1)
    lists = None if by_head else 1 if way == "two scorers" else draw.choice([shape.kv_heads, 1])
    topk, offset = TopK(candidates, draw.randint(1, 20), lists, pool), torch.tensor([[20], [7]])
    window = Span((span.lo - offset).clamp(min=0), (span.hi - offset).clamp(max=n_keys - 20))

    @torch.no_grad()
    def picks(backend, dtype):
        ops, inputs = Primitives(backend, q.to(dtype)), [x.to(dtype) for x in (q, k, v)]
        scorers = [ops.scoring_band(*inputs, span)[1] if way == "pooled" else ScoringHeads(*inputs[:2], span)]
        if way == "two scorers":
            scorers.insert(0, ScoringHeads(inputs[0], inputs[2][:, :, 20:], window, offset))
        return ops.select(scorers, topk).sort().values

    monkeypatch.setattr(selection, "_threshold_is_cheaper", lambda *_: way == "thresholded")
    run = draw.choice([4, 1])
    monkeypatch.setattr(selection, "_segment_length", lambda width, count, step, length: min(run, step))
    ours = picks("triton", dtype)
    assert torch.equal(ours, picks("eager", torch.float64))


@pytest.mark.parametrize("draw", SEEDS[: len(SEEDS) // 4], indirect=True)
def test_a_long_prompt(draw, dtype):
    """One head attends sharply, and probes finely. Both back ends draw by the same scores, as rounding would matter."""
    n_tiles, first, group, size = (
        draw.randint(1, 2),
        draw.choice([256, 384]),
        draw.choice([2, 3]),
        draw.choice([16, 24]),
    )
    torch.manual_seed(draw.getrandbits(32))
    q, (k, v) = torch.randn(2 * group, n_tiles * TILE, size), torch.randn(2, 2, first + n_tiles * TILE, size)
    tiles = Tiles(*(x.to(dtype) for x in (q * torch.tensor([4, *[1] * (2 * group - 1)])[:, None, None], k, v)))
    wide, ours, theirs = Tiles(*(x.float() for x in tiles)), Primitives("triton", tiles.q), Primitives("tiled", q)
    scores, expected = _scores(ours, tiles)[0], _scores(theirs, wide)[0]
    is_earlier = torch.arange(k.shape[1]) < first + TILE * torch.arange(n_tiles)[:, None]
    torch.testing.assert_close(scores * is_earlier, expected * is_earlier, rtol=1e-4, atol=1e-7)
    out, expected = torch.empty_like(tiles.q), torch.empty_like(q)
    n_drawn = ours.sampled(tiles, scores, Draw(0.5, 7), out)
    assert 2 * n_tiles * SINKS < n_drawn == theirs.sampled(wide, scores, Draw(0.5, 7), expected)
    torch.testing.assert_close(out.float(), expected, atol=32 * torch.finfo(dtype).eps, rtol=5e-5)
