"""The package works when installed away from this checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from tests.contract.cases import CLASSES
from tests.hub.models import TOKENS, assert_same_state, contents, save_tokenizer, tiny, tiny_llama
from tests.hub.processes import Process, environment

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

pytestmark = pytest.mark.outside


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def from_wheel(source):
    run(*PIP, "wheel", "--no-deps", ".", cwd=source)
    return next(source.glob("*.whl"))


def from_git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Test", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement_for", [from_wheel, from_git_url])
def test_an_installed_package_generates_and_saves(requirement_for, tmp_path, hub, bare):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
    python = environment(tmp_path / "environment", project["dependencies"])
    run(*PIP, "--python", python, "install", "--no-deps", requirement_for(source), cwd=tmp_path)
    shutil.rmtree(source)

    assert run(python.with_name("fewkeys"), "--version", cwd=tmp_path).stdout == f"fewkeys {project['version']}\n"
    tiny_llama().save_pretrained(tmp_path / "llama")
    save_tokenizer(tmp_path / "llama")
    options = ["--attention", "nsa", "--prompt", "7", "--max-new-tokens", "5", "--temperature", "0"]
    words = run(python.with_name("fewkeys"), "generate", "llama", *options, cwd=tmp_path).stdout.split()
    assert len(words) == 5 and all(word.isdigit() for word in words)

    with closing(Process([python, "-I"], tmp_path, hub)) as installed:
        assert Path(installed.run("import fewkeys; result = fewkeys.__file__")).is_relative_to(tmp_path)
        for name in CLASSES:
            (model := tiny(name)).save_pretrained(tmp_path / "from checkout")
            installed.run("load('from checkout').save_pretrained(name)", name=name)
            assert contents(tmp_path / name) == contents(tmp_path / "from checkout")
            assert_same_state(bare.state_of(tmp_path / name, TOKENS), model)
