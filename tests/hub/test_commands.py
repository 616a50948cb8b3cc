"""--push-to-hub, against the loopback server."""

import pytest

from tests.data.words import word_tokenizer, words
from tests.hub.models import TOKENS, code_block
from tests.stock.families import tiny_model

COMMAND = """
import contextlib, io
from fewkeys.cli import main
with contextlib.redirect_stderr(io.StringIO()) as err, contextlib.suppress(SystemExit):
    main(line.split())
result = err.getvalue()
"""


@pytest.fixture
def source(tmp_path):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path / "llama")
    word_tokenizer().save_pretrained(tmp_path / "llama")
    (tmp_path / "text.txt").write_text(words(range(3, 97)))
    return f"{tmp_path}/llama --device cpu"


def test_a_trained_model_goes_up_whole_with_our_card(hub, full, bare, source, tmp_path):
    line = f"train {source} --data {tmp_path}/text.txt --length 16 --output {tmp_path}/trained --save_steps 1"
    assert "Pushed it" in full.run(COMMAND, line=f"{line} --push_to_hub --hub_private_repo True")
    files = hub.files("tester/trained")
    assert "tester/trained" in hub.private
    assert {name.rpartition(".")[2] for name in files} == {"json", "md", "py", "safetensors"}
    assert bare.state_of("tester/trained", TOKENS) == full.state_of(tmp_path / "trained", TOKENS)
    card = files["README.md"].decode()
    assert "Written by fewkeys" in card
    assert bare.run(code_block(card, "python") + "\nresult = tokenizer('w5').input_ids") == [1, 5]


def test_a_repositorys_model_is_not_replaced(hub, full, source, tmp_path):
    hub.publish("tester/taken", {"config.json": b"{}"})
    line = f"convert {source} --output {tmp_path}/out --push-to-hub tester/taken"
    assert "already holds a model" in full.run(COMMAND, line=line)
    assert not (tmp_path / "out").exists()
    assert "Pushed it" in full.run(COMMAND, line=f"{line} --hub-revision sparse")
    assert hub.files("tester/taken") == {"config.json": b"{}"}
    assert {"model.safetensors", "tokenizer.json"} <= hub.files("tester/taken", "sparse").keys()


def test_a_token_that_may_only_read_stops_the_command_before_its_work(hub, full, source, tmp_path):
    hub.publish("tester/read-only", {})
    hub.read_only.add("tester/read-only")
    line = f"convert {source} --output {tmp_path}/out --push-to-hub tester/read-only"
    assert "a token that may write" in full.run(COMMAND, line=line)
    assert not (tmp_path / "out").exists()
