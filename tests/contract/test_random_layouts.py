"""Any mix of pads, packing, chunks and crops gives each document the logits that it has alone."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.contract.cases import CASES, CLASSES
from tests.contract.harness import cached_logits, logits_of, new_cache, random_model, random_tokens

WIDTH = 40
columns = st.integers(0, WIDTH - 1)
rows = st.tuples(st.lists(st.tuples(columns, st.integers(1, 9)), max_size=3), st.sets(columns, max_size=2))


def lay_out(pad_runs, document_starts):
    """A row's mask and positions, and the columns of each of its documents. Pads get position 0."""
    mask, positions, documents = [0] * WIDTH, [0] * WIDTH, [[]]
    for column in range(WIDTH):
        if column in document_starts:
            documents.append([])
        if not any(start <= column < start + length for start, length in pad_runs):
            mask[column], positions[column] = 1, len(documents[-1])
            documents[-1].append(column)
    return mask, positions, [document for document in documents if document]


@pytest.mark.parametrize("mechanism", CLASSES)
@settings(max_examples=40)
@given(data=st.data(), layout=st.lists(rows, min_size=1, max_size=3), splits=st.sets(columns, max_size=5))
def test_any_layout_equals_each_document_alone(mechanism, runtime, data, layout, splits):
    names = [name for name, case in CASES.items() if case.mechanism == mechanism and "ternary" not in name]
    model = random_model(CASES[data.draw(st.sampled_from(names), label="case")], runtime)
    masks, positions, documents = zip(*(lay_out(*row) for row in layout), strict=True)
    mask, positions = (torch.tensor(values, device=runtime.device) for values in (masks, positions))
    tokens = random_tokens(runtime, rows=len(layout), length=WIDTH)

    # Fixed storage needs room to spare, since each document starts a new block or round.
    capacity = data.draw(st.sampled_from([None, 2 * WIDTH]), label="max_cache_len")
    cache, chunks = new_cache(model, max_cache_len=capacity), []
    crops = data.draw(st.booleans(), label="crops")
    if crops:
        cache.activate_past_recording()
    for start, stop in pairwise(sorted({0, WIDTH} | splits)):
        excess = data.draw(st.integers(0, WIDTH - stop), label="excess") if crops else 0
        chunks.append(cached_logits(model, tokens, cache, [start, stop + excess], mask, positions)[:, : stop - start])
        cache.crop(-excess)

    one_pass, chunked = logits_of(model, tokens, attention_mask=mask, position_ids=positions), torch.cat(chunks, 1)
    assert one_pass.isfinite().all() and chunked.isfinite().all()
    for row, row_documents in enumerate(documents):
        for document in row_documents:
            alone = logits_of(model, tokens[row, document][None])[0]
            runtime.assert_close(one_pass[row, document], alone, "one pass")
            runtime.assert_close(chunked[row, document], alone, "chunks")
