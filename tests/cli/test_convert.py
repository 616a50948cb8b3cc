import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fewkeys
from fewkeys.integrations.hub import folder
from tests.conversion.sources import source_of
from tests.data.words import BOS, words
from tests.stock.families import TOKENS


@pytest.mark.parametrize(("option", "dtype"), [("", torch.bfloat16), ("--dtype float32", torch.float32)])
def test_the_folder_holds_what_the_library_gives_and_the_tokenizer(command, option, dtype):
    command(
        f"convert half --attention memory_sparse --set sparse_topk=5 --set recent_window_size=3 --output a/b {option}"
    )
    expected = fewkeys.convert("half", "memory_sparse", dtype=dtype, sparse_topk=5, recent_window_size=3)
    saved = AutoModelForCausalLM.from_pretrained("a/b")
    assert saved.dtype == dtype
    assert torch.equal(saved(TOKENS).logits, expected(TOKENS).logits)
    assert AutoTokenizer.from_pretrained("a/b")("w5 w6").input_ids == [1, 5, 6]


def test_a_family_that_keeps_its_class_goes_through_the_commands(command):
    source_of("gemma3_text").save_pretrained("gemma")
    budget = "--set sparse_topk=5 --set recent_window_size=3"
    command(f"convert gemma --tokenizer llama --attention memory_sparse {budget} --output sparse")
    command("train sparse --set sparse_topk=4 --teacher gemma --data text.txt --length 32 --max-steps 1 --output tuned")
    model, prompt = AutoModelForCausalLM.from_pretrained("tuned"), TOKENS[0, :30].tolist()
    assert model.config.fewkeys.items() >= {"sparse_topk": 4, "recent_window_size": 3}.items()
    expected = model.generate(torch.tensor([[BOS, *prompt]]), max_new_tokens=4, do_sample=False)[0, -4:].tolist()
    out = command(f"generate tuned --temperature 0 --max-new-tokens 4 --prompt '{words(prompt)}'").out
    assert out.split() == words(expected).split()


def test_a_fit_takes_its_options_and_prints_its_report(command, device):
    out, _ = command("convert half --attention growing_memory --data text.txt --length 16 --steps 1 --output out")
    expected = fewkeys.convert("half", "growing_memory", data="text.txt", length=16, steps=1, device=device).cpu()
    assert out == f"{expected.conversion_report}\n"
    saved = AutoModelForCausalLM.from_pretrained("out")
    assert saved.dtype == torch.bfloat16
    assert torch.equal(saved(TOKENS).logits, expected(TOKENS).logits)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gemma2 --output out", "soft-caps"),
        ("gemma2 --output out --attention mosrah --data text.txt", "not gemma2"),
        ("ours --output out", "a fewkeys model already"),
        ("./lama --output out", "is not a folder"),
        ("llama --output ours", "already holds a model"),
        ("llama --output .", "not empty"),
        ("llama --output llama/sparse", "overlaps llama"),
        ("llama --output text.txt/out", "is a file"),
        ("llama --output out --attention mosrah", "Add --data"),
        ("llama --output out --steps 3", "only with --data"),
        ("llama --output out --set topk=3", "no setting topk"),
        ("llama --output out --set topk=3 --data missing.txt", "no setting topk"),  # before the data is read
        ("llama --output out --data empty.txt", "no text"),
        ("llama --output out --attention growing_memory --data short.txt", "has 3 tokens"),
        ("llama --output out --data table.csv", "It has: 'id', 'body'"),
        ("llama --output out --hub-model-id me/model", "only with --push-to-hub"),
        ("llama --output out --atention nsa", "Did you mean --attention?"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(refusal, line, message):
    assert message in refusal(f"convert {line}")
    assert not os.path.exists("out")
    assert not os.path.exists("llama/sparse")


def test_an_interrupted_save_leaves_no_model_and_the_command_can_be_repeated(command, monkeypatch):
    replace, arrived = os.replace, []

    def interrupted(source, target):
        if Path(target) == Path("out/config.json"):
            arrived.extend(os.listdir("out"))
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(os, "replace", interrupted)
        command("convert llama --output out")
    assert {"model.safetensors", "tokenizer.json", "README.md"} <= set(arrived)
    assert os.listdir("out") == []
    Path("out", folder.UNFINISHED + "killed").mkdir()
    command("convert llama --output out")
    assert AutoModelForCausalLM.from_pretrained("out").config.mechanism == "nsa"
