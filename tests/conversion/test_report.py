"""Retrieval in the report, and several kinds of text."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset, DatasetDict

import fewkeys
from fewkeys.conversion import PoorFitError, fitting, report
from fewkeys.conversion.report import Retrieval
from fewkeys.data import kinds
from fewkeys.data.facts import AnsweredProbe, answered_probes
from tests.conversion.test_fitting import DATA, LENGTH, fitted, seen  # noqa: F401
from tests.data.words import BOS, words
from tests.evaluation.support import TEXTS, character_tokenizer, long_model
from tests.stock.families import logits, tiny_model

TOKENIZER = character_tokenizer()
LOW, HIGH = (torch.randint(a, a + 40, (n, LENGTH - 1), generator=torch.manual_seed(a)) for a, n in ((3, 4), (50, 40)))
MIXED = {"low": [words(row.tolist()) for row in LOW], "high": [words(row.tolist()) for row in HIGH]}


@pytest.mark.parametrize(("length", "n_codes"), [(150, ()), (800, range(1, 6)), (2900, [6])])
def test_each_answer_is_the_code_that_its_passage_gives(length, n_codes):
    texts = torch.tensor(TOKENIZER(TEXTS).input_ids)[:, :length]
    probes = answered_probes(texts, TOKENIZER, 12)
    assert len(probes) == 2 * bool(n_codes)
    for tokens, answers in probes:
        assert len(tokens) <= length and len(answers) in n_codes
        for places in answers:
            passage, questions = TOKENIZER.decode(tokens[: places[0]]).split("As the text above says")
            (code,) = re.findall(rf"\n{questions.splitlines()[-1]}( \d+)\.\n", passage)
            assert TOKENIZER.decode(tokens[places]) == code


def test_an_answer_is_right_if_greedy_decoding_gives_all_of_it():
    model, prompt = tiny_model("llama"), torch.tensor([[BOS, 7, 9]])
    tokens = model.generate(prompt, max_new_tokens=9, do_sample=False, eos_token_id=None)[0]
    answers = [torch.arange(3, 6), torch.arange(6, 9), torch.arange(10, 12)]
    assert report.n_right_answers(model, AnsweredProbe(tokens, answers)) == 3
    tokens[-1] += 1
    assert report.n_right_answers(model, AnsweredProbe(tokens, answers)) == 2


@pytest.mark.parametrize(
    ("counts", "verdict"),
    [((48, 40, 36), "after 36.$"), ((48, 40, 35), "has lost retrieval"), ((48, 9, 0), "too few"), ((0, 0, 0), "short")],
)
def test_the_verdict(counts, verdict):
    assert re.search(verdict, str(Retrieval(*counts)))
    assert Retrieval(*counts).is_lost == ("lost" in verdict)


def test_a_fit_that_loses_the_answers_says_so(monkeypatch):
    def answers(model, probe):
        return len(probe.answers) * (model.config.mechanism == "dense")

    monkeypatch.setattr(report, "n_right_answers", answers)
    options = {"data": TEXTS * 3, "tokenizer": TOKENIZER, "length": 1400, "steps": 0, "window_size": 6}
    result = fewkeys.convert(long_model(), "mosrah", **options).conversion_report
    assert result.retrieval.asked == result.retrieval.source >= 10 and result.retrieval.after == 0
    assert "has lost retrieval" in str(result)


def test_kinds_take_turns_in_the_fit_and_each_has_its_own_report(seen):  # noqa: F811
    source = tiny_model("llama", num_hidden_layers=2)
    whole = (model := fitted(source, "growing_memory", data=MIXED)).conversion_report
    kept = seen["job"].passages
    assert (kept[:6, 1] < 50).tolist() == [True, False] * 3
    low = F.pad(LOW, (1, 0), value=BOS)
    held_out = low[~(low[:, None] == kept).all(2).any(1)]
    expected = [F.cross_entropy(logits(x, held_out)[:, :-1].mT, held_out[:, 1:]).exp() for x in (source, model)]
    assert [whole.kinds["low"].source, whole.kinds["low"].after] == pytest.approx(list(map(float, expected)), rel=1e-4)
    assert whole.n_passages == 1 + whole.kinds["high"].n_passages
    assert [line.split(":")[0] for line in str(whole).splitlines()[1:]] == ["  low", "  high"]


def test_one_ruined_kind_is_a_poor_fit(monkeypatch):
    def score(model, held_out, with_answers=True):
        is_fitted = with_answers and model.config.mechanism == "mosrah"
        return {"low": report.Scores(torch.ones(1) + is_fitted, 0), "high": report.Scores(torch.ones(99), 0)}

    monkeypatch.setattr(fitting, "score", score)
    with pytest.raises(PoorFitError, match=r"low: .*\+171.8%"):
        fitted(tiny_model("llama", num_hidden_layers=2), "mosrah", data=MIXED)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (MIXED | {"notes": ["w3 w4"]}, "notes: The data has 2 tokens"),
        ({"a": DATA["data"][:2], "b": DATA["data"][2:4]}, "4 passages of 64 tokens.* 3 are needed"),
        ({}, "empty dict"),
        (DatasetDict(train=Dataset.from_dict({"text": DATA["data"]})), "one split of a dataset"),
    ],
)
def test_kinds_that_cannot_serve_are_refused(data, message):
    with pytest.raises(ValueError, match=message):
        fitted(tiny_model("llama"), "mosrah", data=data)


def test_the_fewest_passages_of_two_kinds_can_be_fitted(seen):  # noqa: F811
    data = {"a": DATA["data"][:2], "b": DATA["data"][2:5]}
    model = fitted(tiny_model("llama", num_hidden_layers=2), "growing_memory", data=data)
    assert (len(seen["job"].passages), model.conversion_report.n_passages) == (3, 2)


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ("books a.py b.PY", {"books": 30, "*.py": 12}),
        ("books a.py b.PY c.md", {"books": 30, "*.py, *.md": 15}),
        ("books a.py c.md d.txt", {"books": 30, "*.py, *.md, *.txt": 11}),
        ("c.md d.txt", {"*.md, *.txt": 5}),
        ("books e.rst", {"books, *.rst": 30}),
        ("d.txt", {"*.txt": 2}),
    ],
)
def test_folders_and_extensions_are_kinds_and_no_text_is_lost(sources, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kinds, "_FEWEST_CHARACTERS", 10)
    Path("books").mkdir()
    for name, size in {"books/x.txt": 30, "a.py": 6, "b.PY": 6, "c.md": 3, "d.txt": 2, "e.rst": 0}.items():
        Path(name).write_text("x" * size)
    assert {kind: len("".join(x["text"])) for kind, x in kinds.as_kinds(sources.split()).items()} == expected


def test_a_column_or_a_split_needs_only_one_kind_that_has_it(tmp_path):
    DatasetDict(test=Dataset.from_dict({"body": ["a"]})).save_to_disk(tmp_path / "saved")
    (text := tmp_path / "b.txt").write_text("b")
    (joined,) = kinds.read_kinds([tmp_path / "saved", text], "body", "test").values()
    assert list(joined["text"]) == ["a", "b"]
    for options, message in ({"column": "body"}, "--column"), ({"split": "test"}, "--split"):
        with pytest.raises(ValueError, match=message):
            kinds.read_kinds([text], **options)
