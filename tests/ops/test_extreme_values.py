"""Sharp attention, whose probabilities underflow, and inf or NaN where no query looks."""

import pytest
import torch

from fewkeys.ops.primitives import Primitives
from fewkeys.ops.types import Blocks, ScoringHeads, Span, TopK
from tests.contract.cases import MEMORY_SPARSE, NSA
from tests.contract.harness import logits_of, random_model, random_tokens, run_reference
from tests.contract.runtimes import RUNTIMES, Runtime

from .problems import Shape, make_layout, make_lists, make_tensors

SHAPES = {"prefill": Shape(queries=2, past=70, kv_heads=1), "step": Shape(queries=1, past=70, ragged=True)}
MODELS = {
    "memory_sparse-layer": MEMORY_SPARSE.but(index_scope="layer", sparse_topk=8, recent_window_size=2),
    "memory_sparse-head": MEMORY_SPARSE,
    "nsa": NSA.but(gate="mass", select_block_size=2, nsa_select_topk=8),
}


def exact_picks(scorers, topk):
    """From log-probabilities in float64, which do not underflow."""
    n_keys, terms = scorers[-1].k.shape[2], []
    for q, k, span, offset, *_ in scorers:
        logits = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * q.shape[3] ** -0.5
        seen = span.covers(torch.arange(k.shape[2], device=q.device))
        own = logits.where(seen, -1e300).log_softmax(3).unflatten(1, (topk.lists, -1)).logsumexp(2)
        shift = 0 if offset is None else int(offset)
        terms.append(torch.nn.functional.pad(own, (shift, n_keys - shift - k.shape[2]), value=-1e300))
    scores = torch.stack(terms).logsumexp(0).unfold(3, topk.pool, topk.pool).logsumexp(4)
    seen = topk.candidates.covers(torch.arange(scores.shape[3], device=q.device))
    best, ids = scores.where(seen, -torch.inf).topk(topk.count)
    return ids.where(best > -torch.inf, -1).sort().values


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("way", ["layer", "pooled", "two scorers"])
def test_picks_are_exact_where_probabilities_underflow(backend, where, shape, way):
    pool = 3 if way == "pooled" else 1
    layout = make_layout(SHAPES[shape], where, alignment=pool)
    q, k, v = make_tensors(SHAPES[shape], layout.n_slots, where)
    span, topk = (
        layout.span(),
        TopK(layout.span(skip=2, unit=pool), 30 // pool, k.shape[1] if way == "pooled" else 1, pool),
    )
    factor, dtype = (4096, torch.float16) if shape == "step" else (64, torch.float32)
    scorers = [ScoringHeads(q * factor, k, span)]
    if way == "two scorers":
        window = Span((layout.span(40).lo - 9).clamp(min=0), (span.hi - 9).clamp(min=0))
        scorers.insert(0, ScoringHeads(q * factor, v[:, :, 9:], window, torch.tensor([[9]], device=where)))
    narrow = [scorer._replace(q=scorer.q.to(dtype), k=scorer.k.to(dtype)) for scorer in scorers]
    for name in (backend, "eager"):
        picks = Primitives(name, narrow[0].q).select(narrow, topk).sort().values
        assert torch.equal(picks.long(), exact_picks(scorers, topk)), name


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("factor", [12, 100])
def test_a_model_with_sharp_attention_matches_eager(runtime, name, factor):
    """Rounding grows with the logits, but a wrong pick moves a token by 0.1 or more."""
    exact = Runtime(*RUNTIMES["eager"], runtime.device)
    models, tokens = [random_model(MODELS[name], how) for how in (runtime, exact)], random_tokens(runtime, length=60)
    for model in models:
        for projection in (model.model.layers[0].self_attn.q_proj, model.model.layers[0].self_attn.k_proj):
            projection.weight.data *= factor
    ours, expected = (logits_of(model, tokens).double() for model in models)
    torch.testing.assert_close(ours, expected, atol=2e-3, rtol=0)
    if factor == 12 and runtime == exact:  # at 100, the reference's own float64 probabilities underflow
        exact.assert_close(expected[0], run_reference(models[1], tokens[0])[0])


def test_dot_products_beyond_float16_stay_finite(backend, where):
    span, (q, k, v) = make_layout(Shape(queries=20), where).span(9), make_tensors(Shape(queries=20), 20, where)
    expected = Primitives("eager", q).band(q * 256, k * 256, v, span).out
    for name in (backend, "eager"):
        out = Primitives(name, q.half()).band(q.half() * 256, k.half() * 256, v.half(), span).out
        torch.testing.assert_close(out.double(), expected, atol=4e-3, rtol=0)


@pytest.mark.parametrize(("past", "bad"), [(20, torch.nan), (20, torch.inf), (100, torch.nan)])
def test_a_broken_key_reaches_only_the_queries_that_see_it(backend, where, past, bad):
    shape = Shape(queries=2, past=past, kv_heads=1, group=1)
    span, (q, k, v) = make_layout(shape, where).span(), (x.float() for x in make_tensors(shape, past + 2, where))
    ops, blocks = Primitives(backend, q), Blocks(make_lists(shape, 1, 9, past // 16 + 1, where), 16)

    def results(k):
        picks = (ops.select([ScoringHeads(q, k, span)], TopK(span, 5, lists)).sort().values for lists in (None, 1))
        return [x[:, :, :-1] for x in (*ops.band(q, k, v, span), *ops.blocks(q, k, v, span, blocks), *picks)]

    torch.testing.assert_close(results(k.index_fill(2, torch.tensor(past + 1, device=where), bad)), results(k))


@pytest.mark.parametrize("name", MODELS)
def test_nan_in_the_padding_changes_nothing(runtime, name):
    model, tokens = random_model(MODELS[name], runtime), random_tokens(runtime, rows=2)
    live = torch.ones_like(tokens, dtype=torch.bool)
    live[0, :5] = live[1, 11:14] = live[1, -2:] = False
    embeddings = model.get_input_embeddings()(tokens).masked_fill(~live[..., None], torch.nan)
    logits = logits_of(model, None, inputs_embeds=embeddings, attention_mask=live)
    runtime.assert_close(logits[live], logits_of(model, tokens, attention_mask=live)[live])
