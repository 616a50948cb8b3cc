"""Picks by 4-bit and 8-bit keys, against keys that are rounded one channel at a time here."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fewkeys.ops.backends import load_backend
from fewkeys.ops.cpu.support import llvm_obstacle
from fewkeys.ops.key_codes import BLOCK, forget_after, no_codes
from fewkeys.ops.primitives import Primitives
from fewkeys.ops.quantization import dequantize, quantize
from fewkeys.ops.types import EMPTY, Picks, ScoringHeads, Span, TopK

pytestmark = pytest.mark.skipif(llvm_obstacle() is not None, reason="the CPU kernels cannot run here")
RECENT = 5


def four_bits(k):
    blocks = []
    for block in k.double().split(BLOCK):
        low, step = block.amin(0), (block.amax(0) - block.amin(0)).clamp(min=1e-30) / 15
        blocks.append(low + ((block - low) / step).round() * step)
    return torch.cat(blocks)


def room_for(k):
    return no_codes(k).new_zeros(*k.shape[:2], k.shape[2] // BLOCK, no_codes(k).shape[3])


def pick(q, k, codes, lo, hi, count, lists, sample=None):
    best = TopK(Span(lo, hi - RECENT), count, lists)
    sample = torch.empty(1, 1, q.shape[2], 0, dtype=torch.int32) if sample is None else sample
    return Primitives("llvm", q).approximate_select(ScoringHeads(q, k, Span(lo, hi)), codes, best, sample)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 2**16),
    shape=st.sampled_from([(6, 1, 40), (10, 2, 40)]),
    n_keys=st.integers(60, 2300),
    length=st.sampled_from([1, 3, 11]),
    is_int8=st.booleans(),
    one_list=st.booleans(),
)
def test_the_picks_are_the_best_of_the_rounded_keys(seed, shape, n_keys, length, is_int8, one_list):
    torch.manual_seed(seed)
    (heads, kv_heads, size), count = shape, 48
    q = torch.randn(2, heads, length, size) * 2
    k = torch.randn(2, kv_heads, n_keys, size) * (0.2 + torch.rand(size)) + torch.randn(size)
    k, lists = quantize(k) if is_int8 else k, 1 if one_list else kv_heads
    lo, hi = torch.tensor([[0], [17]]), torch.tensor([[n_keys], [n_keys - 9]]) - torch.arange(length).flip(0)
    picks = pick(q, k, room_for(k), lo, hi, count, lists)
    for row in range(2):
        for query in range(length):
            first, stop = int(lo[row]), int(hi[row, query])
            keys = [dequantize(x, torch.float64) if is_int8 else four_bits(x) for x in k[row, :, first:stop]]
            by_head = [keys[n * kv_heads // heads] @ q[row, n, query].double() / size**0.5 for n in range(heads)]
            scores = torch.stack(by_head).softmax(1).unflatten(0, (lists, -1)).sum(1)[:, :-RECENT]
            for own, ids in zip(scores, picks[row, :, query], strict=True):
                used = ids[ids >= 0].long() - first
                assert len(used.unique()) == len(used) == min(count, len(own))
                assert used.min() >= 0
                # Queries have 7 bits and exponentials are rough, which may swap keys near the last place.
                assert own[used].sum() > 0.97 * own.topk(len(used)).values.sum()


def test_kept_codes_change_no_pick_and_follow_a_crop_or_a_new_document():
    torch.manual_seed(0)
    q, k = torch.randn(1, 6, 1, 40), torch.randn(1, 1, 1500, 40)
    codes = room_for(k)

    def check(first, stop):
        bounds = torch.tensor([[first]]), torch.tensor([[stop]])
        assert torch.equal(pick(q, k, codes, *bounds, 64, 1), pick(q, k, no_codes(k), *bounds, 64, 1))

    check(0, 1400)
    assert codes[0, 0, :, 0].count_nonzero() == 1400 // BLOCK
    forget_after(codes, torch.tensor([[767]]))
    assert codes[0, 0, :, 0].count_nonzero() == 767 // BLOCK
    k[:, :, 767:] = torch.randn(733, 40) * 3
    check(0, 1500)
    check(260, 1500)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 3e38, 0.0])
def test_extreme_keys_give_picks_inside_the_span(value):
    q, k = torch.randn(1, 6, 1, 40), torch.randn(1, 1, 1500, 40)
    k[:, :, 300:900] = value
    picks = pick(q, k, room_for(k), torch.tensor([[7]]), torch.tensor([[1500]]), 64, 1)
    assert len(picks.unique()) == 64
    assert 7 <= picks.min() <= picks.max() < 1500 - RECENT


def test_a_sample_follows_the_picks_without_those_among_them():
    torch.manual_seed(0)
    q, k, bounds = torch.randn(2, 6, 1, 40), torch.randn(2, 1, 300, 40), (torch.tensor([[7]]), torch.tensor([[300]]))
    sample = torch.cat([torch.arange(7, 295, 3), torch.tensor([-1])]).int().view(1, 1, 1, -1)
    best, rest = pick(q, k, room_for(k), *bounds, 64, 1, sample).split([64, sample.shape[3]], 3)
    assert torch.equal(best, pick(q, k, room_for(k), *bounds, 64, 1))
    for own_best, own_rest in zip(best.flatten(1).tolist(), rest.flatten(1).tolist(), strict=True):
        assert own_rest == [-1 if key in own_best else key for key in sample.flatten().tolist()]


@pytest.mark.parametrize(("heads", "lists", "is_int8"), [(6, 2, False), (6, 1, True), (20, 2, False)])
def test_picks_a_weighted_sample_and_a_span_share_one_softmax(heads, lists, is_int8):
    torch.manual_seed(0)
    q, both = torch.randn(2, heads, 3, 40), torch.randn(2, 2, 2, 400, 40)
    k, v = quantize(both) if is_int8 else both
    lo, hi = torch.tensor([[250, 0, 399], [200, 300, 0]]), torch.tensor([[400, 333, 400], [200, 364, 0]])
    ids, log_weight = torch.rand(2, lists, 3, 420).argsort(3)[..., :150].int() - 20, torch.randn(2, 1, 3)
    out, lse = Primitives("llvm", q).picked(q, k, v, Span(lo, hi), Picks(ids, 100, log_weight))
    k, v = (dequantize(x, torch.float64).double() for x in (k, v))
    for row, head, query in itertools.product(range(2), range(heads), range(3)):
        bias = torch.full((400,), -torch.inf, dtype=torch.float64)
        for place, key in enumerate(ids[row, head * lists // heads, query].tolist()):
            if 0 <= key < lo[row, query]:
                bias[key] = 0 if place < 100 else log_weight[row, 0, query]
        bias[lo[row, query] : hi[row, query]] = 0
        scores = k[row, head * 2 // heads] @ q[row, head, query].double() / 40**0.5 + bias
        expected = scores.softmax(0).nan_to_num() @ v[row, head * 2 // heads]
        torch.testing.assert_close(out[row, head, query], expected.float())
        torch.testing.assert_close(lse[row, head, query], scores.logsumexp(0).clamp(min=EMPTY).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernel_rounds_a_step_to_the_same_bytes(dtype):
    torch.manual_seed(0)
    k, v = (torch.randn(2, 500, 1, 3, 40) * torch.tensor([0, 1e-3, 50])[:, None]).to(dtype).transpose(2, 3)
    for actual, x in zip(load_backend("llvm").quantize_step(k, v), (k, v), strict=True):
        assert torch.equal(actual, quantize(x))
    k[0, 0, 0, 9] = torch.nan
    assert dequantize(load_backend("llvm").quantize_step(k, v)[0], dtype)[0, 0].isnan().all()
