"""transformers' own tests for a model, taken from the source distribution of the installed release."""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import transformers

pytestmark = pytest.mark.outside

# The distribution lacks these two modules, which test_modeling_common.py imports.
STAND_INS = {"exporters/test_export.py": "ExportTesterMixin", "generation/test_utils.py": "GenerationTesterMixin"}


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    """A folder that holds the package `upstream_tests`."""
    folder, release = tmp_path_factory.mktemp("transformers"), transformers.__version__
    download = ["download", "--quiet", "--no-deps", "--no-binary", "transformers", "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", *download, f"transformers=={release}"], check=True)
    with tarfile.open(folder / f"transformers-{release}.tar.gz") as archive:
        sources = {
            "test_modeling_common.py": archive.extractfile(
                f"transformers-{release}/tests/test_modeling_common.py"
            ).read()
        }
    sources |= {path: f"class {name}: pass".encode() for path, name in STAND_INS.items()}
    for path, source in sources.items():
        target = folder / "upstream_tests" / path
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source)
    return folder


def test_model_tester_mixin(upstream):
    """In a process of its own, since it alters transformers' tables and cannot be collected before the download."""
    search_path = os.pathsep.join(filter(None, [str(upstream), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "--verbose", "--tb=short", Path(__file__).with_name("model_tester.py")],
        env=os.environ | {"PYTHONPATH": search_path, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    for name in ["NSA", "MemorySparse", "GrowingMemory", "MoSRAH"]:
        assert len(re.findall(rf"::Test{name}::\S+ PASSED", result.stdout)) >= 50
