"""Every way of importing, on a small package of its own."""

import importlib
import textwrap

import pytest
from transformers.dynamic_module_utils import check_imports

from fewkeys.integrations.hub.flatten import flatten

SOURCES = {
    "modeling/model.py": """
        from .. import constants
        from ..ops import LIMIT, plain as renamed
        from ..ops.plain import (
            double,
            triple as thrice,
        )

        # A comment that stays.
        TOTAL = constants.ONE + LIMIT + renamed.double(1) + double(10) + thrice(100)

        def optional():
            from not_installed.anywhere import thing
    """,
    "constants.py": "ONE = 1",
    "unused.py": "",
    "ops/__init__.py": "LIMIT = 5000",
    "ops/plain.py": """
        def double(x): return 2 * x
        def triple(x): return 3 * x

        def kernel():
            from .kernels.copy import copy_kernel
            return copy_kernel
    """,
    "ops/kernels/copy.py": """
        import triton
        import triton.language as tl

        from .shared import offsets

        @triton.jit
        def copy_kernel(source, target, SIZE: tl.constexpr):
            tl.store(target + offsets(SIZE), tl.load(source + offsets(SIZE)))
    """,
    "ops/kernels/shared.py": """
        import triton
        import triton.language as tl

        @triton.jit
        def offsets(SIZE: tl.constexpr):
            return tl.arange(0, SIZE)
    """,
}


@pytest.fixture
def flat(tmp_path):
    for name, source in SOURCES.items():
        (file := tmp_path / "package" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(source))
    (folder := tmp_path / tmp_path.name).mkdir()
    for name, source in flatten(tmp_path / "package", ("modeling", "model")).items():
        (folder / f"{name}.py").write_text(source)
    return folder


def test_imports_keep_their_meaning(flat, monkeypatch):
    monkeypatch.syspath_prepend(flat.parent)
    model = importlib.import_module(f"{flat.name}.fewkeys__modeling__model")
    assert model.TOTAL == 5323
    assert "# A comment that stays." in (flat / "fewkeys__modeling__model.py").read_text()
    assert not (flat / "fewkeys__unused.py").exists()
    assert "fewkeys__ops__plain" in check_imports(model.__file__)
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        model.optional()


def test_the_loader_accepts_kernels_without_triton(flat, bare):
    code = "from transformers.dynamic_module_utils import check_imports; result = check_imports(file)"
    assert bare.run(code, file=flat / "fewkeys__ops__kernels__copy.py") == ["fewkeys__ops__kernels__shared"]
