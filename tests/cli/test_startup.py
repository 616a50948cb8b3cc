"""What the command answers before it imports torch, and how it ends."""

import argparse
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from fewkeys.cli import train
from fewkeys.modeling.mechanisms import MECHANISMS
from fewkeys_cli import options, parse
from fewkeys_cli.commands import COMMANDS

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
ANSWERS = {
    "--help": (0, "ask"),
    "--version": (0, "fewkeys 0."),
    "": (2, "name a command"),
    "--hlep": (2, "Did you mean --help?"),
    "aks": (2, "invalid choice"),
    **{f"{name} --help": (0, "--attention") for name in COMMANDS},
    "ask m q --documnet x": (2, "Did you mean --document?"),
    "ask m q --document missing.txt": (2, "cannot read"),
    "convert m --output o --attention nas": (2, "invalid choice"),
    "train m --data d --output o --lerning_rate 1": (2, "Did you mean --learning-rate?"),
}


def test_help_and_mistakes_import_nothing_heavy(tmp_path):
    module, function = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["fewkeys"].split(":")
    program = f"""
import contextlib, io, sys, {module}
for line, (status, words) in {ANSWERS!r}.items():
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        try:
            stop = {module}.{function}(line.split())
        except SystemExit as error:
            stop = error.code
    assert stop == status and words in said.getvalue(), (line, said.getvalue())
print(*sys.modules.keys() & {{"torch", "transformers", "numpy", "fewkeys"}})
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=ENVIRONMENT, capture_output=True)
    assert (done.returncode, done.stdout.strip()) == (0, b""), done.stderr


def test_the_quick_parser_knows_every_mechanism_and_every_option_of_trainer():
    assert list(options.MECHANISMS) == list(MECHANISMS)
    words = ["train", "--data", "d", "--output", "o"]
    quick, real = parse(words, MECHANISMS)[0], parse(words, MECHANISMS, train.add_trainer_arguments)[0]
    missing = real._option_string_actions.keys() - quick._option_string_actions.keys()
    assert not missing


@pytest.mark.parametrize("line", ["m a --seed 1 b", "--seed 1 m a b", "m a b --seed 1", "--seed 1 -- m a b"])
def test_questions_may_stand_among_the_options(line):
    arguments: argparse.Namespace = parse(["ask", *line.split()], MECHANISMS)[1]
    assert (arguments.model, arguments.questions, arguments.seed) == ("m", ["a", "b"], 1)


@pytest.mark.outside
def test_ctrl_c_does_not_wait_for_a_long_operator():
    program = """
import hashlib
from fewkeys.cli.interrupts import quick_exit
with quick_exit():
    print(flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)  # for many minutes, and like torch it lets other threads run
"""
    with subprocess.Popen([sys.executable, "-c", program], env=ENVIRONMENT, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
