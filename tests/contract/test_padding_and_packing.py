"""Padding or packing contaminates."""

import pytest
import torch
import torch.nn.functional as F

from tests.contract.cases import BLOCK, LENGTH, cases, every_case, every_mechanism, main_cases, wide_cases
from tests.contract.harness import (
    cached_logits,
    logits_of,
    model_gradients,
    new_cache,
    probe,
    random_model,
    random_tokens,
    run_reference,
)

DOCUMENTS = [23, 1, 2, 26]


def padded_copies(tokens, where):
    """One row for each count of pads at column `where`. The rest of the pads that fill a row go at its end."""
    counts = range(1, BLOCK + 2)
    mask = tokens.new_ones(len(counts), LENGTH + max(counts))
    for row, count in enumerate(counts):
        mask[row, where : where + count] = 0
        mask[row, LENGTH + count :] = 0
    return torch.full_like(mask, 5).masked_scatter(mask == 1, tokens.expand(len(counts), -1)), mask


def packed(runtime):
    documents = [row[:length] for row, length in zip(random_tokens(runtime, rows=4), DOCUMENTS, strict=True)]
    positions = torch.cat([torch.arange(length, device=runtime.device) for length in DOCUMENTS])
    return documents, torch.cat(documents)[None], positions[None]


@every_case
@torch.no_grad()
def test_pads_change_nothing(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    alone = model(tokens, use_cache=False)
    for where in [0, 10, LENGTH]:
        padded, mask = padded_copies(tokens, where)
        output = model(padded, attention_mask=mask, use_cache=False)
        assert output.logits.isfinite().all()
        runtime.assert_close(output.logits[mask == 1], alone.logits[0].repeat(len(mask), 1), f"pads at {where}")
        if "aux_loss" in alone:
            runtime.assert_close(output.aux_loss, alone.aux_loss, f"auxiliary loss with pads at {where}")


@every_case
def test_an_all_pad_row_stays_finite_and_changes_no_gradient(case, runtime):
    model, tokens = random_model(case, runtime).train(), random_tokens(runtime)
    alone = model(tokens, use_cache=False)
    padded, mask = (rows[:2] for rows in padded_copies(tokens, 10))
    mask[0] = 0
    output = model(padded, attention_mask=mask, use_cache=False)
    assert output.logits.isfinite().all()
    runtime.assert_all_close(
        model_gradients(probe(output.logits[mask == 1], output.get("aux_loss")), model),
        model_gradients(probe(alone.logits[0], alone.get("aux_loss")), model),
    )


@main_cases
def test_a_batch_of_nothing_but_pads_stays_finite(case, runtime):
    model, tokens = random_model(case, runtime).train(), random_tokens(runtime, rows=2)
    output = model(tokens, attention_mask=torch.zeros_like(tokens), use_cache=False)
    loss = probe(output.logits, output.get("aux_loss"))
    assert loss.isfinite()
    assert all(gradient.isfinite().all() for gradient in model_gradients(loss, model).values())


@every_case
def test_packed_documents_equal_each_alone(case, runtime):
    model = random_model(case, runtime)
    documents, tokens, positions = packed(runtime)
    expected = torch.cat([logits_of(model, document[None]) for document in documents], 1)
    edges = F.pad(torch.tensor(DOCUMENTS).cumsum(0), (1, 0)).int().to(runtime.device)
    runtime.assert_close(logits_of(model, tokens, position_ids=positions), expected, "position_ids")
    runtime.assert_close(logits_of(model, tokens, cu_seq_lens_q=edges), expected, "cu_seq_lens_q")
    chunks = [0, 21, 23, 24, 33, 50, 51, sum(DOCUMENTS)]
    runtime.assert_close(cached_logits(model, tokens, new_cache(model), chunks, None, positions), expected, "cached")


@wide_cases
def test_long_rows_with_pads_and_documents_equal_each_document_alone(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime, rows=2, length=507)
    mask = torch.ones_like(tokens)
    mask[0, 130:141] = mask[0, 490:] = mask[1, :150] = 0
    positions = mask.cumsum(1) - 1
    positions[0, 270:] -= positions[0, 270].item()
    documents = tokens[mask == 1].split([259, 220, 357])
    expected = torch.cat([model(document[None], use_cache=False).logits[0] for document in documents])
    logits = model(tokens, attention_mask=mask, position_ids=positions, use_cache=False).logits[mask == 1]
    runtime.assert_close(logits, expected)
    runtime.assert_all_close(model_gradients(probe(logits), model), model_gradients(probe(expected), model))
    chunked = cached_logits(model, tokens, new_cache(model), [0, 135, 300, 301, 480, 481, 507], mask, positions)
    runtime.assert_close(chunked[mask == 1], expected, "cached")


@main_cases
def test_editing_a_packed_document_leaves_the_next(case, runtime):
    model, first = random_model(case, runtime), DOCUMENTS[0]
    _, tokens, positions = packed(runtime)
    before = logits_of(model, tokens, position_ids=positions)
    tokens[:, :first] = random_tokens(runtime, length=first, seed=1)
    after = logits_of(model, tokens, position_ids=positions)
    assert (after - before)[:, :first].abs().max() > 0.01
    runtime.assert_close(after[:, first:], before[:, first:])


@main_cases
@pytest.mark.parametrize("count_given", [False, True], ids=["mean", "num_items_in_batch"])
def test_the_loss_predicts_the_next_live_token_of_the_same_document(case, runtime, count_given):
    model = random_model(case, runtime).train()
    documents, tokens, positions = packed(runtime)
    count = 100 if count_given else sum(DOCUMENTS) - len(DOCUMENTS)
    expected = 0
    for document in documents:
        alone = model(document[None], use_cache=False)
        expected += F.cross_entropy(alone.logits[0, :-1], document[1:], reduction="sum") / count
        if "aux_loss" in alone:
            expected += model.config.router_aux_loss_coef * alone.aux_loss * (len(document) - 1) / count

    mask = tokens.new_ones(1, sum(DOCUMENTS) + 5)
    mask[0, [0, 7, 8, 26, -1]] = 0
    tokens, positions = (torch.zeros_like(mask).masked_scatter(mask == 1, x) for x in (tokens, positions))
    labels = tokens.masked_fill(mask == 0, -100)
    options = {"num_items_in_batch": count} if count_given else {}
    loss = model(tokens, attention_mask=mask, position_ids=positions, labels=labels, use_cache=False, **options).loss
    runtime.assert_close(loss, expected, dtype=torch.float32)
    runtime.assert_all_close(model_gradients(loss, model), model_gradients(expected, model), dtype=torch.float32)


@cases("nsa")
def test_labels_at_pads_count_in_no_loss(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    padded, mask = padded_copies(tokens, 10)
    loss = model(padded, attention_mask=mask, labels=padded).loss
    runtime.assert_close(loss, model(tokens, labels=tokens).loss, dtype=torch.float32)


@every_mechanism
@torch.no_grad()
def test_given_positions_turn_rope_and_move_no_window(case, runtime):
    model, tokens = random_model(case, runtime), random_tokens(runtime)
    positions = 40 + 3 * torch.arange(LENGTH, device=runtime.device)
    expected, _, _ = run_reference(model, tokens[0], positions.tolist())
    runtime.assert_close(logits_of(model, tokens, position_ids=positions[None])[0], expected)
