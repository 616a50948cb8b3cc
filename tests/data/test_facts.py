import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fewkeys.data.facts import make_probes
from tests.evaluation.support import TEXTS, character_tokenizer

TOKENIZER = character_tokenizer()
PASSAGE = torch.tensor(TOKENIZER(TEXTS[0]).input_ids)


def looked_up(task, question, text):
    """The numbers that answer a question, found in the passage by search."""

    def after(start):
        (number,) = re.findall(rf"\n{start} (\d+)\.\n", text)
        return number

    if task == "chains":
        return [middle := after(question), after(f"Room {middle} leads to room")]
    if task == "lists":
        verbs = "goes to dock", "belongs to client", "travels on truck"
        return [after(question.replace(verbs[0], verb)) for verb in verbs]
    return [after(question)]


@settings(max_examples=25, deadline=None)
@given(length=st.integers(2000, 2900), n_facts=st.integers(1, 8), seed=st.integers(0, 99))
def test_each_answer_follows_from_the_passage(length, n_facts, seed):
    counts = {"codes": n_facts, "chains": 2, "lists": 2}
    probes = make_probes(TEXTS, TOKENIZER, [length - 100, length], counts, seed=seed)
    (probe,), (shorter,) = probes[length], probes[length - 100]
    text = "#" + TOKENIZER.decode(probe.tokens[1:])  # one character per token
    assert len(text) == len(probe.tokens) and probe.tokens[0] == TOKENIZER.bos_token_id
    assert torch.equal(probe.tokens[probe.text], PASSAGE[1 : len(probe.text) + 1])
    assert [question.task for question in probe.questions] == [task for task, n in counts.items() for _ in range(n)]
    assert len(probe.tokens) + max(len(q.prompt) + len(q.answer) for q in probe.questions) == length
    for question, same in zip(probe.questions, shorter.questions, strict=True):
        asked = TOKENIZER.decode(question.prompt)
        assert TOKENIZER.decode(question.answer[question.scored]).split() == looked_up(question.task, asked, text)
        assert text.index(f"\n{asked}") == round(question.depth * length) < 0.85 * length
        assert torch.equal(question.answer, same.answer)


@pytest.mark.parametrize(("length", "wanted", "made"), [(2900, 1, 1), (2900, 3, 3), (900, 1, 2), (2900, 99, 20)])
def test_questions_share_as_few_passages_as_have_room(length, wanted, made):
    probes = make_probes(TEXTS, TOKENIZER, [length], {"codes": 20}, wanted)[length]
    assert len(probes) == made and sum(len(probe.questions) for probe in probes) == 20


def test_a_short_passage_is_refused():
    with pytest.raises(ValueError, match="no room"):
        make_probes(TEXTS, TOKENIZER, [150], {"codes": 8})
