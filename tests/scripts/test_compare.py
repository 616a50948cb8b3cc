"""The comparison is fair, its recall task needs far keys, and the script runs and resumes."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

SCRIPTS = Path(__file__).parents[2] / "scripts"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(SCRIPTS)
    import compare
    from comparison.models import build, variants
    from comparison.plan import BOOKS, FULL, QUICK, SMALL, Plan
    from comparison.tasks import IGNORED, QUESTION, Books, Recall


@pytest.fixture
def folders(tmp_path):
    for seed, name in enumerate(("train", "eval")):
        (tmp_path / name).mkdir()
        words = np.random.default_rng(seed).choice(["the", "river", "ran", "past", "a", "mill,", "slowly.\n"], 1000)
        (tmp_path / name / "book.txt").write_text(" ".join(words))
    return tmp_path / "train", tmp_path / "eval"


@pytest.mark.parametrize("plans", [FULL, SMALL], ids=["full", "small"])
@pytest.mark.parametrize("name", sorted(FULL.keys() - {BOOKS}))
def test_each_answer_is_stated_only_beyond_the_stacked_windows(plans, name):
    task = Recall(name, plan := plans[name]._replace(fact_tokens=False))
    for tokens, targets in (task.training(8, np.random.default_rng(0)), (x[:8] for x in task.held_out())):
        for row, answers in zip(tokens, targets, strict=True):
            questions = np.flatnonzero(answers != IGNORED)
            assert len(questions) and (row[questions, 1] == QUESTION).all()
            for question in questions:
                facts = np.flatnonzero((row[:, 0] == row[question, 0]) & (row[:, 1] != QUESTION))
                assert set(row[facts, 1]) == {answers[question]}
                assert question - facts.max() > plan.layers * (plan.window - 1)
                assert facts.min() >= variants(plan)["nsa"]["select_block_size"]


def test_a_fact_token_stands_for_its_key_and_value():
    plan = QUICK["tokens"]
    task, summed = Recall("tokens", plan), Recall("summed", plan._replace(fact_tokens=False)).held_out()
    tokens, targets = task.held_out()
    meanings = set(zip(tokens.flatten(), *summed.tokens.reshape(-1, 2).T, strict=True))
    assert len(meanings) == len(np.unique(tokens)) == len({meaning[1:] for meaning in meanings})
    assert tokens.max() < task.vocabulary and (targets == summed.targets).all()


@pytest.mark.parametrize("plan", [FULL["crowded"], SMALL["crowded"]], ids=["full", "small"])
def test_a_crowded_row_has_more_facts_than_a_head_can_pick(plan):
    nsa, memory_sparse = (variants(plan)[name] for name in ("nsa", "memory_sparse"))
    assert plan.facts > max(nsa["nsa_select_topk"] * nsa["select_block_size"], memory_sparse["sparse_topk"])


@pytest.mark.parametrize("name", list(variants(Plan())))
def test_every_model_but_the_control_can_reach_the_facts(name):
    task = Recall("scattered", QUICK["scattered"])
    model = build(name, task.plan, task.vocabulary, seed=0)
    tokens, targets = (torch.from_numpy(x).long() for x in task.held_out())
    inputs = model.get_input_embeddings()(tokens).sum(2)
    (gradient,) = torch.autograd.grad(model(inputs_embeds=inputs, labels=targets, shift_labels=targets).loss, inputs)
    assert bool(gradient[:, task.places].any()) == (name != "window only")


def test_sizes_are_within_one_percent():
    with torch.device("meta"):
        sizes = {name: build(name, Plan(), Plan().book_vocabulary, 0).num_parameters() for name in variants(Plan())}
    assert all(size == pytest.approx(sizes["dense"], rel=0.01) for size in sizes.values())


def test_a_books_target_is_the_next_token(folders):
    books = Books(QUICK[BOOKS], *folders)
    for tokens, targets in (books.training(4, np.random.default_rng(0)), books.held_out()):
        assert tokens.shape[1] == books.plan.length and (tokens[:, 1:, 0] == targets[:, :-1]).all()


def test_the_script_trains_resumes_and_refuses_to_mix_results(folders, tmp_path, capsys):
    path = tmp_path / "results.jsonl"
    command = ["--train", str(folders[0]), "--eval", str(folders[1]), "--results", str(path), "--quick", "--seeds", "1"]
    command += ["--tasks", "books", "tokens"]
    compare.main([*command, "--only", "dense"])
    first = path.read_text()
    compare.main([*command, "--only", "dense", "nsa"])
    runs = [json.loads(line) for line in path.read_text().splitlines()]
    assert path.read_text().startswith(first) and len(runs) == 4
    books = next(run for run in runs if (run["model"], run["task"]) == ("nsa", "books"))
    assert books["end"]["loss"] < books["halfway"]["loss"]
    assert f"| {books['end']['loss']:.3f} (" in capsys.readouterr().out

    (folders[1] / "another.txt").write_text("more text")
    with pytest.raises(SystemExit):
        compare.main(command)
    assert "other settings or books" in capsys.readouterr().err
