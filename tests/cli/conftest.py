import shlex

import pytest
import torch

import fewkeys
from fewkeys.cli import main
from tests.data.conftest import own_cache  # noqa: F401
from tests.data.words import word_tokenizer, words
from tests.stock.families import BUDGETS, tiny_model


def chat_tokenizer():
    """In its template, w3 opens the user's turn and w4 the model's."""
    tokenizer = word_tokenizer()
    turns = "{% for m in messages %} {{ 'w3' if m.role == 'user' else 'w4' }} {{ m.content }} </s>{% endfor %}"
    tokenizer.chat_template = "<s>" + turns + "{% if add_generation_prompt %} w4{% endif %}"
    return tokenizer


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """Models with tokenizers, and a text in which each word follows from the one before."""
    root = tmp_path_factory.mktemp("shelf")
    llama = tiny_model("llama", num_hidden_layers=2)
    saved = {"llama": llama, "gemma2": tiny_model("gemma2"), "ours": fewkeys.convert(llama, "nsa", **BUDGETS["nsa"])}
    saved |= {"half": tiny_model("llama", num_hidden_layers=2).to(torch.bfloat16), "foreign": llama}
    saved["memoryless"] = fewkeys.convert(llama, "memory_sparse")
    for name, model in saved.items():
        model.save_pretrained(root / name)
        word_tokenizer(letter="x" if name == "foreign" else "w").save_pretrained(root / name)
    (root / "text.txt").write_text(words(3 + n % 10 for n in range(640)))
    (root / "short.txt").write_text("w3 w4 w5")
    (root / "empty.txt").write_text("")
    (root / "table.csv").write_text("id,body\n1,w3\n")
    return root


@pytest.fixture
def command(shelf, tmp_path, monkeypatch, capsys, device):
    """Runs a command line in an empty folder, in which the shelf's files are linked."""
    monkeypatch.chdir(tmp_path)
    for path in shelf.iterdir():
        (tmp_path / path.name).symlink_to(path)

    def run(line):
        capsys.readouterr()
        main([*shlex.split(line), "--device", device])
        return capsys.readouterr()

    return run


@pytest.fixture
def refusal(command, capsys):
    """The one line that a mistake gives."""

    def run(line):
        with pytest.raises(SystemExit) as stop:
            command(line)
        out, err = capsys.readouterr()
        assert (stop.value.code, out, err.count("\n")) == (2, "", 1), err
        return err

    return run
