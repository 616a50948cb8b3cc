import json

import pytest

import fewkeys
from fewkeys.cli import main
from fewkeys.evaluation import measure
from tests.evaluation.support import TEXTS, character_tokenizer, long_model
from tests.stock.families import BUDGETS


@pytest.fixture
def evaluate(tmp_path, monkeypatch, capsys, device):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "_NEW_TOKENS", 2)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path: path.touch())  # drawing is slow
    source = long_model()
    source.save_pretrained("source")
    character_tokenizer().save_pretrained("source")
    converted = fewkeys.convert(
        source, "memory_sparse", **BUDGETS["memory_sparse"], card_metadata={"base_model": "source"}
    )
    converted.save_pretrained("nsa")  # a misleading name
    (tmp_path / "book.txt").write_text(TEXTS[0])

    def run(line):
        capsys.readouterr()
        main(["evaluate", *line.split(), "--data", "book.txt", "--device", device, "--length", "200", "--facts", "1"])
        return capsys.readouterr().out

    return run


def names(output):
    return [line.split("  ")[0] for line in output.split("\n\n")[1].splitlines()[2:]]


def test_it_prints_a_table_and_writes_files(evaluate, tmp_path):
    table = evaluate("source nsa --attention nsa memory_sparse --set sparse_topk=9 --set recent_window_size=9")
    (folder,) = tmp_path.glob("evaluation-*")
    assert {file.name for file in folder.iterdir()} == {
        "results.json",
        "answers.png",
        "perplexity.png",
        "retrieval.png",
    }
    rows = json.loads((folder / "results.json").read_text())["rows"]
    expected = {"dense": 200, "nsa": 200, "memory_sparse": 18, "./nsa": 8, "window of 18": 18, "window of 8": 8}
    assert {row["name"]: row["keys_read"] for row in rows} == expected
    assert rows[1]["perplexity"] == pytest.approx(rows[0]["perplexity"], rel=1e-4)  # its budget covers the text
    _, answers, losses, legend, verdict = (part.splitlines() for part in table.split("\n\n"))
    for row, first, second in zip(rows, answers[2:], losses[1:], strict=True):
        codes = row["tasks"]["codes"]
        figures = [f"{codes['right']}/1", f"{codes['answer_kl']:.3f}", f"{row['prompt_keys_read']:.0f}"]
        assert first.removeprefix(row["name"]).split()[:4] == [*figures, f"{row['keys_read']:.0f}"]
        assert second.startswith(row["name"]) and f"{row['perplexity']:.2f}" in second
    assert {"window of N", "codes", "KL", "deviation"} <= {line.split("  ")[0] for line in legend}
    assert len(verdict) == 1


def test_the_cheapest_form(evaluate, tmp_path):
    table = evaluate("source --attention memory_sparse --set sparse_topk=9 --no-perplexity --no-window --output out")
    assert names(table) == ["dense", "memory_sparse"] and "perplexity" not in table
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"results.json", "answers.png", "retrieval.png"}


def test_a_converted_model_brings_its_source(evaluate):
    assert names(evaluate("nsa --output out")) == ["dense", "./nsa", "window of 8"]


@pytest.mark.parametrize(("line", "name"), [("source budgeted", "budgeted"), ("budgeted", "memory_sparse")])
def test_a_saved_budget_is_honoured_and_lengths_add_up(evaluate, tmp_path, line, name):
    model = long_model()
    model.config.fewkeys = BUDGETS["memory_sparse"]
    model.save_pretrained("budgeted")
    evaluate(f"{line} nsa --tokenizer source --length 190 --output out")
    results = json.loads((tmp_path / "out/results.json").read_text())
    rows = {row["name"]: row for row in results["rows"]}
    assert results["lengths"] == [190, 200] and (rows["dense"]["keys_read"], rows[name]["keys_read"]) == (200, 8)
    assert rows[name]["perplexity"] == pytest.approx(rows["./nsa"]["perplexity"], rel=1e-4)  # the same, converted
    assert rows[name]["deviation"] > 0.01


def test_a_converted_stock_checkpoint(evaluate, tmp_path):
    long_model("gpt2").save_pretrained("gpt2")
    fewkeys.convert("gpt2", "nsa", **BUDGETS["nsa"], card_metadata={"base_model": "gpt2"}).save_pretrained("sparse")
    assert names(evaluate("sparse --tokenizer source --output out")) == ["dense", "sparse", "window of 21"]
    dense, sparse, _ = json.loads((tmp_path / "out/results.json").read_text())["rows"]
    assert (dense["keys_read"], sparse["keys_read"]) == (200, 21) and sparse["retrieval"]["answer_kl"] > 0.01


def test_a_loaded_source_is_not_measured_in_another_dtype_than_was_asked():
    with pytest.raises(ValueError, match="runs as it is"):
        fewkeys.evaluate(long_model(), data=TEXTS, dtype="bfloat16")


def test_a_model_of_several_sources_is_measured_alone(evaluate):
    metadata = {"base_model": ["source", "another"]}
    fewkeys.convert(long_model(), "nsa", card_metadata=metadata).save_pretrained("merged")
    assert names(evaluate("merged --tokenizer source")) == ["nsa"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("source --output source", "already holds a model"),
        ("source ./missing", "not a folder"),
        ("source --attention growing_memory", "Convert first"),
        ("source --set max_position_embeddings=100", "100 positions"),
        ("source --set seed=1", "no config field"),
        ("source --set sparse_top=1 --data missing.txt", "Cannot set sparse_top"),  # before the data is read
    ],
)
def test_a_mistake_gives_one_line(evaluate, line, message, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        evaluate(line)
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error and not list(tmp_path.glob("evaluation-*"))
