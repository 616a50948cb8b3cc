"""An adapter is trained on conversations, and every command then takes its folder."""

import json
import re
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from fewkeys.utils.loading import load_whole
from tests.data.chats import chat, chat_tokenizer
from tests.stock.families import BUDGETS, assert_close, assert_differs, logits

BUDGET = " ".join(f"--set {name}={json.dumps(value)}" for name, value in BUDGETS["nsa"].items())
STEPS = "--max-steps 2 --lr 1e-2 --save-strategy no --eval-strategy no"


@pytest.fixture
def adapter(command):
    chat_tokenizer().save_pretrained("chatty")
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat([n, 4], [5])}) + "\n" for n in range(3, 8)))
    return command(f"train llama --tokenizer chatty {BUDGET} --data chats.jsonl --lora-rank 2 {STEPS} --output tuned")


def test_an_adapter_generates_as_the_model_that_it_is_merged_into(adapter, command, refusal):
    assert re.search(r"adapter for nsa .* 4 examples of 8 tokens .*\(25% of the tokens\)", adapter.err)
    assert json.loads(Path("tuned/adapter_config.json").read_text())["r"] == 2
    assert "Saved a nsa model in merged" in command("convert tuned --output merged").err
    merged = logits(AutoModelForCausalLM.from_pretrained("merged"))
    assert_close(merged, logits(load_whole("tuned")))
    assert_differs(merged, logits(AutoModelForCausalLM.from_pretrained("ours")))
    texts = [command(f"generate {x} --prompt 'w3 w4' --max-new-tokens 4").out for x in ("tuned", "merged")]
    assert texts[0] == texts[1] and texts[0].strip()
    answers = [command(f"ask {x} w3 --max-new-tokens 4").out for x in ("tuned", "merged")]
    assert answers[0] == answers[1] and answers[0].strip()
    assert "was trained with nsa" in refusal("convert tuned --attention memory_sparse --output other")
    assert "nsa" in refusal("generate tuned --attention memory_sparse --prompt w3")


@pytest.mark.outside
def test_an_adapter_is_evaluated_as_the_model_that_it_is_merged_into(adapter, command):
    command("convert tuned --output merged")
    command("evaluate llama tuned merged --data text.txt --length 128 --facts 1 --no-window --output report")
    rows = json.loads(Path("report/results.json").read_text())["rows"]
    dense, tuned, merged = (row["perplexity"] for row in rows)
    assert tuned == pytest.approx(merged, rel=1e-4) and tuned != pytest.approx(dense, rel=1e-3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("llama --data text.txt --skip-bad-examples", "no effect on plain text"),
        ("llama --data text.txt --chat", "--chat has no effect on plain text"),
        ("llama --data table.csv --prompt-column id --completion-column body --chat", "no chat template"),
        ("llama --data text.txt --lora --push-to-hub", "An adapter is not pushed"),
        ("--attention nsa --tokenizer llama --data text.txt --lora", "LoRA adapts a trained model"),
        ("llama --data table.csv --column body --prompt-column id", "Give one kind"),
    ],
)
def test_mistakes_are_refused_before_any_work(line, message, refusal):
    assert message in refusal(f"train {line} --output out")
    assert not Path("out").exists()
