import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from .conftest import needs_triton

pytestmark = [*needs_triton, pytest.mark.outside]
ROOT = Path(__file__).parents[2]
CONSUMER, HOPPER = 99 * 1024, 227 * 1024  # bytes of shared memory that one program may use


@pytest.mark.parametrize(("capability", "shared_memory", "head_size"), [(80, CONSUMER, 128), (90, HOPPER, 128)])
def test_every_kernel_compiles_and_fits(capability, shared_memory, head_size):
    command = [sys.executable, "-m", "tests.ops.compile_kernels", *map(str, (capability, shared_memory, head_size))]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    needs = json.loads(run.stdout)
    sources = "".join(path.read_text() for path in (ROOT / "fewkeys/ops/triton").glob("*.py"))
    assert needs.keys() == set(re.findall(r"def (_\w+_kernel)\(", sources))
    assert max(needs.values()) <= shared_memory, needs
