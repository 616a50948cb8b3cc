import re
from pathlib import Path

import torch

PAGE = Path(__file__).parents[2] / "docs" / "training.md"


def test_the_examples_run_and_give_what_they_say(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        exec(block, names)
    assert names["text"] == "the fox sat on the mat."
    logits = [names[model].eval()(**names["prompt"]).logits for model in ("merged", "model")]
    torch.testing.assert_close(*logits, rtol=0, atol=1e-4)
