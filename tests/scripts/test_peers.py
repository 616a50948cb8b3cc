import argparse
import importlib
import json
from contextlib import nullcontext

import pytest
import torch

from tests.evaluation.support import TEXTS, character_tokenizer, long_model
from tests.scripts.test_compare import SCRIPTS


@pytest.fixture
def peers(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.chdir(tmp_path)
    for part in long_model(), character_tokenizer():
        part.save_pretrained("model")
    (tmp_path / "book.txt").write_text(TEXTS[0])
    module = importlib.import_module("benchmarks.peers")
    monkeypatch.setitem(module.ENVIRONMENT, "PYTHONPATH", str(SCRIPTS.parent))
    return module


def arguments(peers, line, length=300):
    parser = argparse.ArgumentParser()
    peers.add_arguments(parser)
    return parser.parse_args(f"--model model --data book.txt {line}".split(), argparse.Namespace(length=[length]))


def test_an_engine_answers_from_its_cache_as_from_the_whole_prompt(peers):
    passage, model = list(range(3, 60)), long_model().bfloat16()
    with peers._started("stock", 300, arguments(peers, "")) as engine:
        engine.generate([passage], 4)
        for question in [5, 6], [7]:
            prompt = torch.tensor([passage + question])
            expected = model.generate(prompt, min_new_tokens=3, max_new_tokens=3, do_sample=False)[0, -3:]
            assert engine.generate([passage + question], 3, len(passage))[0] == expected.tolist()


def test_cells_of_one_setting_add_up(peers, monkeypatch, tmp_path):
    def knows_every_second_code(prompts, n_new, n_read=0):
        text = character_tokenizer().decode(prompts[0])
        asked.append(question := text[text.rindex("\n") + 1 :])
        answer = text[text.index(question) + len(question) :][:n_new] if n_read and len(asked) % 2 else "x" * n_new
        return character_tokenizer().encode(answer, add_special_tokens=False), peers.Timing(n_new, 2.0, 50.0, 0)

    asked, engine = [], argparse.Namespace(generate=knows_every_second_code, peak_bytes=lambda: 1e9, versions="1")
    monkeypatch.setattr(peers, "_started", lambda *_: nullcontext(engine))
    for name in ("nsa", "stock"):
        peers.run(arguments(peers, f"--engines {name} --facts 4", 600))
    saved = (tmp_path / "peers.json").read_text()
    assert importlib.import_module("benchmarks.peer_report").table(json.loads(saved))[1:] == [
        ["600", name, "2 s", "20 ms", "", "1.0 GB", "2 of 4"] for name in ("stock transformers", "fewkeys, nsa")
    ]
    for line, message in ("--engines dense --facts 3", "other --data or --facts"), ("", "needs --peer-python"):
        with pytest.raises(SystemExit, match=message):
            peers.run(arguments(peers, line, 600))
    assert (tmp_path / "peers.json").read_text() == saved
