"""No option is dropped, and a full disk is one line."""

import argparse
import contextlib
import os
import resource
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from fewkeys.cli import main, train
from fewkeys_cli.commands import COMMANDS
from fewkeys_cli.options import MECHANISMS
from fewkeys_cli.parser import Parser

NEEDED = {
    "ask": "m",
    "generate": "m --prompt p",
    "convert": "m --output o",
    "train": "m --output o --data d",
    "evaluate": "m --data d",
}
TRAIN = "train ours --data text.txt --length 16 --max-steps 2 --output out"


@pytest.mark.parametrize("name", NEEDED)
def test_every_option_adds_up_or_is_refused(name, capsys):
    parser = Parser()
    COMMANDS[name](parser, MECHANISMS)
    if name == "train":
        train.add_trainer_arguments(parser)
    special = {"device": ["cpu", "cpu:0"], "debug": ["underflow_overflow", "tpu_metrics_debug"]}
    special |= {"fields": ["a=1", "b=2"]}
    for action in parser._actions:
        if not action.option_strings or action.nargs == 0 or action.dest == "parallelism_config":  # an object
            continue
        values = special.get(action.dest) or [str(x) for x in action.choices or []][:2] or ["1", "0"]
        values = ["1", "2"] if getattr(action.type, "__name__", "") == "count" else values
        if len(values) < 2:
            continue
        words = [action.option_strings[0], values[0], action.option_strings[-1], values[1]]
        try:
            parsed = parser.parse_args([*NEEDED[name].split(), *words], argparse.Namespace())
        except SystemExit:
            error = capsys.readouterr().err
            assert "given twice" in error or "not allowed with" in error, error
        else:
            assert isinstance(kept := getattr(parsed, action.dest), list | dict) and len(kept) >= 2, words


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TRAIN} --lr 1e-3 --learning_rate 1e-4", "given twice"),
        (f"{TRAIN} --remove-unused-columns --no-remove-unused-columns", "given twice"),
        (f"{TRAIN} --set n_sink=1 --set n_sink=2", "n_sink was given twice"),
        ("generate llama --prompt w5 --prompt-file short.txt", "not allowed with"),
        (f"{TRAIN} --num-train-epochs 3", "no effect beside --max-steps"),
        (f"{TRAIN} --warmup-steps 1 --lr-scheduler-type constant", "constant_with_warmup"),
        (f"{TRAIN} --save-steps 1 --save-strategy epoch", "--save-steps has no effect"),
        (f"{TRAIN} --eval-steps 1 --held-out 0", "--eval-steps has no effect"),
        (f"{TRAIN} --eval-data short.txt --held-out 0", "would go unused"),
        (f"{TRAIN} --eval-split test", "in both --data and --eval-data"),
        ("train ours --data me/text --eval-split train[:1%] --output out", "in both --data and --eval-data"),
        (f"{TRAIN} --optim sgd --adam-beta1 0.5", "--adam-beta1 has no effect"),
        (f"{TRAIN} --do-train false", "always trains"),
        (f"{TRAIN} --set dtype=float16", "--dtype"),
        (f"{TRAIN} --hub-token secret", "only with --push-to-hub"),
    ],
)
def test_an_option_that_would_be_lost_is_refused(refusal, line, message):
    assert message in refusal(line)


def test_the_same_value_may_be_given_twice(command):
    command("convert llama --output out --output out --set eos_token_id=7 --set eos_token_id=7")
    assert AutoModelForCausalLM.from_pretrained("out").generation_config.eos_token_id == 7


def test_columns_add_up(command):
    Path("pairs.csv").write_text("prompt,completion\n" + "w3 w4 w5 w6,w7 w8\n" * 8)
    line = "train ours --data pairs.csv --column prompt --column completion --length 8 --max-steps 1 --held-out 0"
    assert "over 8 rows of 8 tokens" in command(f"{line} --save-strategy no --output out").err


@contextlib.contextmanager
def files_of_at_most(n_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("line", "n_bytes", "place"),
    [
        ("convert llama --output out", 50_000, "out"),  # the weights
        ("convert llama --output out --tokenizer wide", 90_000, "out"),
        ("convert llama --output out --data long.txt --length 16", 50_000, "the datasets cache"),
        (f"{TRAIN} --data long.txt", 50_000, "the datasets cache"),
        (TRAIN, 100_000, "out"),  # the optimizer's state
        (f"{TRAIN} --save-strategy no", 50_000, "out"),
    ],
)
def test_a_full_disk_gives_one_line_and_leaves_no_part_of_a_file(command, capsys, line, n_bytes, place):
    Path("long.txt").write_text("w3 w4 " * 20_000)
    if "wide" in line:
        tokenizer = PreTrainedTokenizerFast.from_pretrained("llama")
        tokenizer.add_tokens([f"added{n}" for n in range(700)])
        tokenizer.save_pretrained("wide")
    with files_of_at_most(n_bytes), pytest.raises(SystemExit, match="2"):
        command(line)
    err = capsys.readouterr().err
    assert f"error: Cannot write to {place}: the disk is full" in err.splitlines()[-1]
    assert "Traceback" not in err and not list(Path().glob("out/*"))


def test_a_run_goes_on_from_its_last_whole_checkpoint_once_there_is_room(command, monkeypatch):
    def full(*_, **__):
        raise OSError(28, os.strerror(28))

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr("fewkeys.integrations.hub.output.render_card", full)
        command(TRAIN)
    assert sorted(os.listdir("out")) == ["checkpoint-1", "checkpoint-2", "fewkeys_run.json"]
    assert "Resuming from out/checkpoint-2" in command(f"{TRAIN} --resume").err


def test_train_has_its_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    assert "--lr" in capsys.readouterr().out
