"""The code that a checkpoint carries. This file runs both in the package and in a checkpoint's copy of it."""

import functools
import importlib
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from .flatten import PREFIX, flat_name, flatten

ENTRY = "modeling_fewkeys"  # the one module that auto_map names
_AUTO_CLASSES = {"AutoConfig": "Config", "AutoModel": "Model", "AutoModelForCausalLM": "ForCausalLM"}
_IS_COPY = Path(__file__).name.startswith(PREFIX)
_FOLDER = Path(__file__).parents[0 if _IS_COPY else 2]
_PACKAGE = __name__.rsplit(".", 1 if _IS_COPY else 3)[0]

_ENTRY_SOURCE = '''"""This checkpoint's model, written by fewkeys (Apache-2.0). The code is in {prefix}*.py."""

{exports}

# Never run. The loader fetches each file that is named here, so it also completes an interrupted download.
if False:
{manifest}

DESCRIPTION = {description!r}
'''


def is_ours(cls: type) -> bool:
    """Whether this copy of the code defines the class, as against a user's subclass."""
    return cls.__module__.startswith(f"{_PACKAGE}.")


def auto_map(model_class: Any) -> dict[str, str]:
    return {auto_class: f"{ENTRY}.{name}" for auto_class, name in _class_names(model_class).items()}


def description(mechanism: str) -> str:
    """The mechanism's page in model_cards/."""
    if _IS_COPY:  # the loader brings along nothing but Python files
        return importlib.import_module(f"{_PACKAGE}.{ENTRY}").DESCRIPTION
    installed, checked_out = _FOLDER / "model_cards", _FOLDER.parent / "model_cards"
    return ((installed if installed.is_dir() else checked_out) / f"{mechanism}.md").read_text(encoding="utf-8")


@functools.cache
def code_files(model_class: Any) -> dict[str, str]:
    """The text of each Python file, by name."""
    if _IS_COPY:
        entry = _FOLDER / f"{ENTRY}.py"
        files = map(Path, {str(entry), *get_relative_import_files(entry)})
        return {file.name: file.read_text(encoding="utf-8") for file in files}
    root = tuple(model_class.__module__.removeprefix(f"{_PACKAGE}.").split("."))
    sources = flatten(_FOLDER, root)
    sources[ENTRY] = _ENTRY_SOURCE.format(
        prefix=PREFIX,
        # Spelt out in the template, the loader would take this line for an import of this file's.
        exports=f"from .{flat_name(root)} import {', '.join(_class_names(model_class).values())}",
        manifest="\n".join(f"    from .{name} import _" for name in sorted(sources)),
        description=description(model_class.config_class.mechanism),
    )
    return {f"{name}.py": source for name, source in sources.items()}


def write_texts(folder: Path, texts: dict[str, str]) -> None:
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")


def _class_names(model_class: Any) -> dict[str, str]:
    stem = model_class.config_class.__name__.removesuffix("Config")
    return {auto_class: stem + suffix for auto_class, suffix in _AUTO_CLASSES.items()}
