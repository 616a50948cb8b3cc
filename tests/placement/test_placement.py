import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.outside
def test_tensors_are_where_they_belong_on_an_accelerator(pytestconfig, tmp_path):
    """In a process of its own, since torch cannot forget a device."""
    tests = [Path(__file__).with_name(f"{name}.py") for name in ("on_device", "fitting", "decoding")]
    options = ["--device", "standin", "--basetemp", tmp_path / "tests", "-p", "no:cacheprovider", "--tb=short"]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *tests, *options],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},  # Trainer would prefer a real one
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
