"""Rewrites a package's modules as one folder of files, which is all that transformers' remote-code loader can read."""

import ast
import sys
import textwrap
from pathlib import Path

PREFIX = "fewkeys__"
_ALWAYS_INSTALLED = {*sys.stdlib_module_names, "torch", "transformers", "huggingface_hub", "safetensors", "yaml"}

Module = tuple[str, ...]  # a dotted name below the package: ("ops", "layout")


def flat_name(module: Module) -> str:
    return PREFIX + "__".join(module)


def flatten(package: Path, *roots: Module) -> dict[str, str]:
    """The source of the `roots` and of everything in the package that they import, however lazily, by flat name."""
    sources: dict[str, str] = {}
    waiting = list(roots)
    while waiting:
        module = waiting.pop()
        if flat_name(module) not in sources:
            sources[flat_name(module)], imported = _rewrite(package, module)
            waiting += imported
    return sources


def _file(package: Path, module: Module) -> Path:
    path = package.joinpath(*module)
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def _rewrite(package: Path, module: Module) -> tuple[str, list[Module]]:
    """Replaces only the import lines, so that the comments stay."""
    file = _file(package, module)
    source = file.read_text(encoding="utf-8")
    lines, folder = source.split("\n"), file.parent.relative_to(package).parts
    imported: list[Module] = []
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(nodes, key=lambda node: -node.lineno):
        if isinstance(node, ast.ImportFrom) and node.level:
            statement, targets = _flat_import(package, folder, node)
            imported += targets
        elif _is_optional(node):
            # The loader demands every package that any file names, except inside `try`.
            statement = f"try:\n    {ast.unparse(node)}\nexcept ImportError:\n    raise"
        else:
            continue
        lines[node.lineno - 1 : node.end_lineno] = [textwrap.indent(statement, " " * node.col_offset)]
    return "\n".join(lines), imported


def _flat_import(package: Path, folder: Module, node: ast.ImportFrom) -> tuple[str, list[Module]]:
    target = (*folder[: len(folder) - node.level + 1], *(node.module.split(".") if node.module else ()))
    submodules = [alias for alias in node.names if _file(package, (*target, alias.name)).exists()]
    statements = [f"from . import {flat_name((*target, x.name))} as {x.asname or x.name}" for x in submodules]
    targets = [(*target, alias.name) for alias in submodules]
    if names := [ast.unparse(alias) for alias in node.names if alias not in submodules]:
        statements.append(f"from .{flat_name(target)} import {', '.join(names)}")
        targets.append(target)
    return "\n".join(statements), targets


def _is_optional(node: ast.Import | ast.ImportFrom) -> bool:
    names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
    return any(name.partition(".")[0] not in _ALWAYS_INSTALLED for name in names)
