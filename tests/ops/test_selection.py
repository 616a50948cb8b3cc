"""The sparse back ends pick what the eager one picks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fewkeys.ops.primitives import Primitives
from fewkeys.ops.tiled.selection import top_positions
from fewkeys.ops.types import ScoringHeads, Span, TopK

from .conftest import needs_triton
from .problems import Shape, make_layout, make_tensors

SHAPES = {
    "ragged": Shape(queries=9, past=60, ragged=True),
    "step": Shape(queries=1, past=200, group=4, ragged=True),
    "long": Shape(queries=2, past=2400, kv_heads=1, group=2),
}


def picked(backend, scorers, topk, dtype=torch.float32):
    dtype = dtype if backend in ("triton", "llvm") else torch.float64
    scorers = [scorer._replace(q=scorer.q.to(dtype), k=scorer.k.to(dtype)) for scorer in scorers]
    return Primitives(backend, scorers[0].q).select(scorers, topk).sort().values


def assert_same_picks(backend, scorers, topk, dtype=torch.float32):
    expected = picked("eager", scorers, topk)
    assert expected.max() >= 0
    assert torch.equal(picked(backend, scorers, topk, dtype), expected)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("lists", "pool"), [("head", 1), ("layer", 1), ("group", 4), ("group", 3)])
def test_matches_eager(backend, where, shape, lists, pool):
    shape = SHAPES[shape]
    layout = make_layout(shape, where, alignment=pool)
    q, k, _ = make_tensors(shape, layout.n_slots, where)
    topk = TopK(layout.span(skip=3, unit=pool), 6, {"head": None, "layer": 1, "group": shape.kv_heads}[lists], pool)
    assert_same_picks(backend, [ScoringHeads(q, k, layout.span())], topk)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("lists", [None, 1])
def test_ties_go_to_the_earlier_key(backend, where, shape, lists):
    layout = make_layout(SHAPES[shape], where)
    q, k, _ = make_tensors(SHAPES[shape], layout.n_slots, where)
    three_kinds = k[:, :, torch.arange(k.shape[2]) % 3]
    for keys in (three_kinds if lists is None else k * 0, k * 0):
        assert_same_picks(backend, [ScoringHeads(q, keys, layout.span())], TopK(layout.span(), 7, lists))


@pytest.mark.parametrize("shape", SHAPES)
def test_windowed_heads_score_from_their_own_storage(backend, where, shape):
    layout = make_layout(SHAPES[shape], where)
    q, k, _ = make_tensors(SHAPES[shape], layout.n_slots, where)
    local_q, local_k, _ = make_tensors(SHAPES[shape], 40, where, seed=1)
    offset, window = layout.stop[:, -1:] - 40, layout.span(20)
    local = ScoringHeads(local_q, local_k, Span((window.lo - offset).clamp(min=0), window.hi - offset), offset)
    assert_same_picks(backend, [local, ScoringHeads(q, k, layout.span())], TopK(layout.span(skip=2), 9, lists=1))


@pytest.mark.parametrize("shape", SHAPES)
def test_candidates_in_a_window(backend, where, shape):
    layout = make_layout(SHAPES[shape], where)
    q, k, _ = make_tensors(SHAPES[shape], layout.n_slots, where)
    assert_same_picks(backend, [ScoringHeads(q, k, layout.span(25))], TopK(layout.span(25, skip=2), 5, lists=None))


@pytest.mark.parametrize("backend", [pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("keys", ["distinct", "in pairs", "all equal"])
def test_long_spans_are_selected_by_threshold(backend, where, keys, monkeypatch):
    """Only where too many ties reach the threshold are the scores stored after all."""
    from fewkeys.ops.triton import selection

    if where == "cpu":
        shape, count, dtype = Shape(queries=3, past=330, kv_heads=1, group=2, ragged=True), 5, torch.float32
    else:
        shape, count, dtype = Shape(queries=700, past=9000, head_size=128, ragged=True), 100, torch.bfloat16
        monkeypatch.setattr("fewkeys.ops.triton.launch.SCRATCH_BYTES", 2**23)
    monkeypatch.setattr(selection, "_threshold_is_cheaper", lambda *_: True)
    if keys != "all equal":
        monkeypatch.delattr(selection, "_select_by_scores")
    layout = make_layout(shape, where)
    q, k, _ = make_tensors(shape, layout.n_slots, where)
    k = {"distinct": k, "in pairs": k[:, :, torch.arange(k.shape[2]) // 2], "all equal": k * 0}[keys]
    for span in (layout.span(skip=2), layout.span(count + 2, skip=3))[: 2 if keys == "distinct" else 1]:
        assert_same_picks(backend, [ScoringHeads(q, k, layout.span())], TopK(span, count, lists=None), dtype)


@pytest.mark.parametrize("backend", [pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("keys", ["distinct", "all equal"])
@pytest.mark.parametrize(("queries", "lists", "count"), [(1, 1, 64), (3, 1, 40), (1, None, 50)])
def test_rows_too_wide_for_one_program_are_selected_inside_a_graph(
    backend, where, keys, queries, lists, count, monkeypatch
):
    monkeypatch.setattr("fewkeys.ops.triton.selection._is_captured", lambda _: True)
    for module in ("selection", "row_topk"):
        monkeypatch.setattr(f"fewkeys.ops.triton.{module}.MAX_WIDTH", 128)
    shape = Shape(queries=queries, past=520, kv_heads=1, group=2, ragged=True)
    layout = make_layout(shape, where)
    q, k, _ = make_tensors(shape, layout.n_slots, where)
    scorers = [ScoringHeads(q, k * (keys == "distinct"), layout.span())]
    whole = layout.span(skip=2)
    too_few = Span(whole.lo.maximum(whole.hi - count // 2), whole.hi)
    for span in (whole, layout.span(300, skip=2), too_few)[: 3 if keys == "distinct" else 1]:
        assert_same_picks(backend, scorers, TopK(span, count, lists))


@pytest.mark.parametrize("shape", SHAPES)
@torch.no_grad()
def test_selection_reuses_a_bands_statistics(backend, where, shape):
    layout = make_layout(SHAPES[shape], where, alignment=4)
    q, k, v = (x.float() for x in make_tensors(SHAPES[shape], layout.n_slots, where))
    ops, span, topk = Primitives(backend, q), layout.span(), TopK(layout.span(unit=4), 6, k.shape[1], pool=4)
    result, scorers = ops.scoring_band(q, k, v, span)
    torch.testing.assert_close(result, Primitives("eager", q).band(q, k, v, span))
    assert torch.equal(ops.select([scorers], topk).sort().values, picked("eager", [ScoringHeads(q, k, span)], topk))


@settings(max_examples=60)
@given(st.integers(1, 400), st.integers(1, 12), st.integers(1, 500), st.integers(0, 2**16))
def test_top_positions_equals_a_stable_sort(width, count, n_values, seed):
    count = min(count, width)
    scores = torch.randint(n_values, (5, width), generator=torch.Generator().manual_seed(seed)).float()
    expected = scores.sort(descending=True, stable=True).indices[:, :count]
    assert torch.equal(top_positions(scores, count).sort().values, expected.sort().values)
