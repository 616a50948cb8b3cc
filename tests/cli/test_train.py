import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

from fewkeys.integrations.hub.output import Output
from tests.stock.families import sparse_model

DATA = "--data text.txt --length 16 --per_device_train_batch_size 4"
NEW = "--tokenizer llama --set hidden_size=32 --set num_hidden_layers=1 --set num_attention_heads=2"


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def assert_same_weights(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=0)


@pytest.fixture
def stopped(command, monkeypatch):
    """Runs a command, with Ctrl-C at the given call of a method."""

    def run(line, owner, name, call):
        method, calls = getattr(owner, name), []

        def counted(*args, **kwargs):
            calls.append(None)
            if len(calls) == call:
                raise KeyboardInterrupt
            return method(*args, **kwargs)

        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
            patch.setattr(owner, name, counted)
            command(line)

    return run


def test_a_new_model_learns_and_the_folder_is_a_whole_model_without_pickles(command):
    out, err = command(
        f"train --attention mosrah {NEW} {DATA} --output out --max-steps 24 --learning_rate=2e-2 --save-strategy no"
    )
    before, after = map(float, re.fullmatch(r"Held-out perplexity: (\S+) before, (\S+) after.\n", out).groups())
    assert before > 80 and after < 2
    assert re.search(r"Step 10 of 24: loss .*router_loss", err)
    assert {file.suffix for file in Path("out").iterdir()} == {".json", ".md", ".py", ".safetensors"}
    model, tokenizer = AutoModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    assert model.config.use_cache
    assert model.generate(**tokenizer("w4 w5", return_tensors="pt"), max_new_tokens=3)[0, 3:].tolist() == [6, 7, 8]


def test_a_bfloat16_checkpoint_takes_steps_too_small_for_its_type(command):
    command(f"train half {DATA} --output out --max_steps 1 --lr 1e-6 --gradient_checkpointing")
    name = "model.layers.0.mlp.up_proj.weight"
    assert (weights("out")[name] != weights("half")[name].float()).float().mean() > 0.9
    assert not list(Path("out").glob("checkpoint-*"))


def test_memory_tokens_can_be_added_to_a_converted_model(command):
    command(f"train memoryless --set n_memory_tokens=4 {DATA} --output out --max-steps 1 --save-strategy no")
    before, after = weights("memoryless"), weights("out")
    assert any(".memory_" in name for name in after.keys() - before.keys())
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=1e-3)


def test_a_saved_budget_is_trained_with_its_mechanism(command):
    sparse_model("llama", "memory_sparse", num_hidden_layers=1).save_pretrained("budgeted")
    command(f"train budgeted --tokenizer llama --teacher budgeted --teacher-weight 1 {DATA} --output out --max-steps 1")
    config = AutoModelForCausalLM.from_pretrained("out").config
    assert (config.mechanism, config.sparse_topk) == ("memory_sparse", 5)
    log = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    assert next(x["loss"] for x in log if "loss" in x) < 1e-4  # the teacher keeps its budget too


@pytest.mark.parametrize("start", [NEW, "llama"], ids=["new", "pretrained"])
@pytest.mark.parametrize("attention", ["dense", "window --set window_size=3 --set n_sink=1"])
def test_the_baselines_train(command, start, attention):
    out, _ = command(
        f"train {start} --attention {attention} {DATA} --output out --max-steps 2 --lr 1e-2 --save-strategy no"
    )
    before, after = map(float, re.findall(r"\d+\.\d+", out))
    assert after < before
    assert AutoModelForCausalLM.from_pretrained("out").config.keys_read(0, 99) == (99 if attention == "dense" else 4)


def test_a_resumed_run_equals_an_unbroken_one(command, stopped, refusal):
    line = f"train --attention nsa {NEW} --set residual_dropout=0.2 {DATA} --max-steps 7 --save-steps 2 --teacher llama"
    line += " --gradient-accumulation-steps 2 --output"  # five steps to an epoch
    whole = command(f"{line} whole").out
    stopped(f"{line} out", Trainer, "training_step", call=10)
    assert sorted(os.listdir("out")) == ["checkpoint-2", "checkpoint-4", "fewkeys_run.json"]
    assert "Add --resume" in refusal(f"{line} out")
    assert "seed has changed from 42 to 1" in refusal(f"{line} out --resume --seed 1")
    assert "--teacher has changed" in refusal(f"{line.replace('--teacher llama', '--teacher half')} out --resume")
    assert "data or the tokenizer has changed" in refusal(f"{line} out --resume --data short.txt")

    shutil.copytree("whole/checkpoint-6", "out/checkpoint-6")
    os.remove("out/checkpoint-6/trainer_state.json")
    os.truncate("out/checkpoint-4/optimizer.pt", 1000)
    stopped(f"{line} out --resume", Output, "save", call=1)
    assert not os.path.exists("out/config.json")
    assert_same_weights("out/checkpoint-7", "whole")

    assert command(f"{line} out --resume_from_checkpoint true").out == whole
    assert_same_weights("out", "whole")
    assert json.loads(Path("out/trainer_state.json").read_text())["global_step"] == 7
    assert "already holds a model" in refusal(f"{line} out --resume")


def test_evaluation_data_inside_a_training_folder_is_refused(refusal):
    os.makedirs("books/eval")
    for data, held_out in ("books", "books/eval"), ("books/eval", "books"):
        assert "eval is in both" in refusal(f"train ours --output out --data {data} --eval-data {held_out}")


def test_a_run_that_diverges_saves_no_model(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command(f"train ours {DATA} --output out --max-steps 4 --learning-rate 1e30 --save-strategy no")
    assert "diverged" in capsys.readouterr().err
    assert not os.path.exists("out/config.json")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--attention nsa", "--tokenizer"),
        ("--tokenizer llama", "--attention"),
        (f"--attention nsa {NEW} --set hiden_size=8", "no setting hiden_size"),
        (f"--attention nsa {NEW} --set vocab_size=50", "it gives 96, and the model's end at 49"),
        ("gemma2", "soft-caps"),
        ("ours --attention mosrah", "cannot become mosrah"),
        ("ours --set intermediate_size=8", "would change or add weights"),
        ("ours --length 129", "max_position_embeddings"),
        ("ours --data short.txt", "has 5 tokens, but 32 are needed"),
        ("ours --data empty.txt", "no text"),
        ("ours --data table.csv", "It has: 'id', 'body'"),
        ("ours --data txet.txt", "no file or folder 'txet.txt'"),
        ("ours --data llama", "is a model, not data"),
        ("ours --data short.txt text.txt --eval-data text.txt", "in both --data and --eval-data"),
        ("ours --teacher foreign", "tokenizer is not the student's"),
        ("ours --teacher-weight 0.3", "needs a --teacher"),
        ("ours --teacher llama --teacher-weight 1 --label-smoothing-factor 0.1", "Label smoothing"),
        ("ours --held-out 0 --eval-strategy epoch", "nothing to evaluate on"),
        ("ours --report-to tensorbored", "Cannot report to tensorbored"),
        ("ours --resume llama", "not a whole checkpoint"),
        ("ours --gradient-accumulation-steps 0", "must be above 0"),
        ("ours --max-stesp 3", "Did you mean --max-steps?"),
        ("ours --output llama", "already holds a model"),
        ("ours --output ours/run", "overlaps ours"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(refusal, line, message):
    usual = [option for option in ("--output out", "--length 16", "--data text.txt") if option.split()[0] not in line]
    assert message in refusal(f"train {line} {' '.join(usual)}")
    assert not os.path.exists("out")
