"""No index in a Triton kernel overflows, and no grid outgrows CUDA's, on tensors of far more than 2 ** 31 elements."""

import re
from pathlib import Path

import pytest
import torch

from fewkeys.ops.prefill import _scores
from fewkeys.ops.primitives import Primitives
from fewkeys.ops.tiles import TILE, Draw, Tiles
from fewkeys.ops.types import AttentionParams, Blocks, ScoringHeads, Span, TopK

from .conftest import KERNEL_DEVICE

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.triton,
    pytest.mark.outside,
    pytest.mark.skipif(KERNEL_DEVICE == "cuda", reason="hooks into the interpreter"),
]

from fewkeys.ops.triton import attention, band_tiles, by_block, launch, mix, rotary, selection  # noqa: E402

from .interpreting import CONSUMER, HOPPER, OverflowCheck  # noqa: E402

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
SIZES = {  # rows, queries, keys
    "long rows": (2, 2**23, 2**23),
    "many rows": (70_000, 512, 512),
    "long step": (1, 1, 2**24),
    "wide step": (128, 1, 2**20),
}


def vectors(rows, heads, length, token_major=False):
    x = torch.empty(rows, heads, length, HEAD_SIZE, dtype=torch.float16, device="meta")
    return launch.token_major(x).transpose(1, 2) if token_major else x


def indices(*shape):
    return torch.empty(shape, dtype=torch.int32, device="meta")


def last_chunk(batch, length, bytes_per_query):
    """One of the largest size, at the far end."""
    rows, queries = next(launch.query_chunks(batch, length, bytes_per_query))
    yield slice(batch - rows.stop, batch), slice(length - queries.stop, length)


def call_every_kernel(q, k, v, patch):
    (rows, _, length, _), n_keys = q.shape, k.shape[2]
    span = Span(indices(rows, length), indices(rows, length), width=n_keys)
    blocks, keys = (Blocks(indices(rows, KV_HEADS, length, n), size) for n, size in ((64, 64), (2048, 1)))
    for only, masked in ((None, False), (keys, True), (keys, False), (blocks, False)):
        patch(attention, "_masking_is_cheaper", lambda *_, masked=masked: masked)
        params = AttentionParams(span, 1.0, only)
        result = attention.attend_triton(q, k, v, params)
        attention.attend_triton_backward(q, k, v, params, result, result)
    scorers = ScoringHeads(q, k, span)
    selection.select_triton([scorers], TopK(span, 16, KV_HEADS, pool=3), 1.0)
    selection.select_triton([scorers._replace(offset=indices(rows, 1)), scorers], TopK(span, 256, lists=1), 1.0)
    selection.select_triton([scorers], TopK(span, 256, lists=None), 1.0)
    rotary.rotate_triton(q, *[vectors(rows, 1, length)] * 2)
    weights = torch.empty(2, 1, 1, 1, device="meta", requires_grad=True)
    torch.autograd.grad(mix.mix_triton([q, q], weights), weights, q)
    if length >= 4 * TILE:
        tiles, ops = Tiles(q[0, :, length // 2 :], k[0], v[0]), Primitives("triton", torch.empty(HEAD_SIZE), 1.0)
        ops.sampled(tiles, _scores(ops, tiles)[0], Draw(0.02, 0), tiles.q)


@pytest.mark.parametrize(("device", "token_major"), [(HOPPER, True), (CONSUMER, False)], ids=["hopper", "consumer"])
@pytest.mark.parametrize("sizes", SIZES)
def test_no_index_overflows(sizes, device, token_major, monkeypatch):
    for module in (band_tiles, by_block, selection):
        monkeypatch.setattr(module, "query_chunks", last_chunk)
    monkeypatch.setattr(selection, "_any", lambda flags: flags.ndim > 0)  # redoes sums as logarithms
    rows, length, n_keys = SIZES[sizes]
    check = OverflowCheck(monkeypatch, device, n_keys)
    k, v = (vectors(rows, KV_HEADS, n_keys, major) for major in (token_major, not token_major))
    call_every_kernel(vectors(rows, HEADS, length, token_major), k, v, monkeypatch.setattr)
    if sizes == "long rows":
        sources = "".join(path.read_text() for path in Path(launch.__file__).parent.glob("*.py"))
        assert check.launched == set(re.findall(r"def (_\w+_kernel)\(", sources))


def test_tokens_that_lie_far_apart(monkeypatch):
    OverflowCheck(monkeypatch, CONSUMER, 128)
    x = torch.empty(128, 8400, HEADS, HEAD_SIZE, dtype=torch.float16, device="meta").permute(1, 2, 0, 3)
    params = AttentionParams(Span(indices(1, 128), indices(1, 128)), 1.0)
    result = attention.attend_triton(x, x, x, params)
    assert attention.attend_triton_backward(x, x, x, params, result, result)[1].shape == x.shape
