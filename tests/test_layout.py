"""Imports run one way between the package's folders."""

import ast
from pathlib import Path

import fewkeys

PACKAGE = Path(fewkeys.__file__).parent
# Each may import those in later entries only.
LAYERS = [
    "__main__",
    "__init__",
    "cli registration",
    "evaluation tracing training",
    "conversion",
    "stock",
    "modeling",
    "cache data",
    "utils",
    "integrations",
    "ops configuration",
    "compat",
]
DEPTH = {name: n for n, names in enumerate(LAYERS) for name in names.split()}


def imported_folders(file):
    """Lazy imports count too."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            yield from ((module / alias.name).relative_to(PACKAGE).parts[0] for alias in node.names)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from ("__init__" for name in names if name.partition(".")[0] == "fewkeys")


def test_imports_run_one_way():
    owners = {file: file.relative_to(PACKAGE).parts[0].removesuffix(".py") for file in PACKAGE.rglob("*.py")}
    assert set(owners.values()) == DEPTH.keys()
    upward = {
        f"{file.relative_to(PACKAGE)} imports {folder}"
        for file, owner in owners.items()
        for folder in imported_folders(file)
        if folder != owner and DEPTH[folder] <= DEPTH[owner]
    }
    assert not upward
