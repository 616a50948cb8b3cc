"""How `make` chooses and keeps .venv, on a copy of the Makefile, with Pythons that install nothing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

FAKE = """#!{python} -S
import os, shutil, sys
sys.version_info, option = (3, {minor}, 0), sys.argv[1:3]
if option[0] == "-c":
    exec(option[1])
elif option == ["--version"]:
    print("Python 3.{minor}.0")
elif option == ["-m", "venv"]:
    os.makedirs(".venv/bin")
    open(".venv/pyvenv.cfg", "w").close()
    shutil.copy(__file__, ".venv/bin/python"), shutil.copy(__file__, ".venv/bin/pip")
elif option == ["-m", "pip"]:
    print("installed with 3.{minor}")
"""


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Its python3 is too old."""
    for name in "Makefile", "pyproject.toml", "constraints.txt":
        shutil.copy(Path(__file__).parents[1] / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    for name, minor in {"python3": 14, "python3.15": 15, "python3.16": 16}.items():
        Path(name).write_text(FAKE.format(python=sys.executable, minor=minor))
        Path(name).chmod(0o755)

    def make(*arguments):
        environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        return subprocess.run(["make", "install", *arguments], env=environment, capture_output=True, text=True)

    return make


def test_an_old_python_is_refused_before_anything_is_made(make):
    result = make()
    assert result.returncode != 0
    assert "needs Python 3.15 or later" in result.stderr
    assert "3.14.0" in result.stderr
    assert not Path(".venv").exists()


def test_a_working_venv_is_kept_until_another_python_is_named(make):
    assert "installed with 3.15" in make("PYTHON=python3.15").stdout
    for result in make(), make("PYTHON=python3.15"):
        assert result.returncode == 0
        assert "installed with" not in result.stdout
    assert make("PYTHON=python3").returncode != 0
    assert Path(".venv/.installed").exists()
    assert "installed with 3.16" in make("PYTHON=python3.16").stdout


@pytest.mark.parametrize("damage", ["rm .venv/bin/python", "rm .venv/bin/pip", "cp python3 .venv/bin/python"])
def test_a_broken_venv_is_made_anew(make, damage):
    make("PYTHON=python3.16")
    subprocess.run(damage.split(), check=True)
    assert "installed with 3.16" in make("PYTHON=python3.16").stdout
