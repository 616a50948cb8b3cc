"""The code that a checkpoint carries. This file runs both in the package and in a checkpoint's copy of it."""

import functools
import importlib
import sys
from pathlib import Path
from typing import Any, NamedTuple

from transformers.dynamic_module_utils import get_relative_import_files

from .flatten import PREFIX, Module, flat_name, flatten

ENTRY = "modeling_fewkeys"  # the one module that auto_map names
HEADS = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification")
_IS_COPY = Path(__file__).name.startswith(PREFIX)
_FOLDER = Path(__file__).parents[0 if _IS_COPY else 2]
_PACKAGE = __name__.rsplit(".", 1 if _IS_COPY else 3)[0]

_ENTRY_SOURCE = '''"""This checkpoint's model, written by fewkeys (Apache-2.0). The code is in {prefix}*.py."""

{exports}
{setup}
# Never run. The loader fetches each file that is named here, so it also completes an interrupted download.
if False:
{manifest}

DESCRIPTION = {description!r}
'''


def is_ours(cls: type) -> bool:
    """Whether this copy of the code defines the class, as against a user's subclass."""
    return cls.__module__.startswith(f"{_PACKAGE}.")


class CheckpointCode(NamedTuple):
    auto_map: dict[str, str]
    files: dict[str, str]  # the text of each Python file, by name


def head_of(model_class: type) -> str:
    """As in the name of its Auto class, or "" for a backbone."""
    return next((head for head in HEADS if model_class.__name__.endswith(head)), "")


def heads_beside(model_class: Any) -> dict[str, Any]:
    """A mechanism's models with a head, by Auto class: those in this one's file that are named after its config."""
    stem, module = model_class.config_class.__name__.removesuffix("Config"), sys.modules.get(model_class.__module__)
    return {f"AutoModel{head}": cls for head in HEADS if (cls := getattr(module, stem + head, None))}


def model_code(model_class: Any) -> CheckpointCode:
    """For one of our classes."""
    config = model_class.config_class.__name__
    names = {"AutoConfig": config, "AutoModel": config.removesuffix("Config") + "Model"}
    names |= {auto_class: cls.__name__ for auto_class, cls in heads_beside(model_class).items()}
    auto_map = {auto_class: f"{ENTRY}.{name}" for auto_class, name in names.items()}
    exports = ((_module_of(model_class), ", ".join(names.values())),)
    return CheckpointCode(auto_map, _code_files(model_class.config_class.mechanism, exports))


def stock_code(mechanism: Any) -> CheckpointCode:
    """For a stock architecture that was converted to the mechanism of this backbone class."""
    exports = (_module_of(mechanism), mechanism.__name__), (("stock", "registration"), "ConvertedConfig")
    setup = f"\nConfig = ConvertedConfig({mechanism.__name__})\n"
    files = _code_files(mechanism.config_class.mechanism, exports, setup)
    return CheckpointCode({"AutoConfig": f"{ENTRY}.Config"}, files)


def description(mechanism: str) -> str:
    """The mechanism's page in model_cards/."""
    if _IS_COPY:  # the loader brings along nothing but Python files
        return importlib.import_module(f"{_PACKAGE}.{ENTRY}").DESCRIPTION
    installed, checked_out = _FOLDER / "model_cards", _FOLDER.parent / "model_cards"
    return ((installed if installed.is_dir() else checked_out) / f"{mechanism}.md").read_text(encoding="utf-8")


@functools.cache
def _code_files(mechanism: str, exports: tuple[tuple[Module, str], ...], setup: str = "") -> dict[str, str]:
    if _IS_COPY:
        entry = _FOLDER / f"{ENTRY}.py"
        files = map(Path, {str(entry), *get_relative_import_files(entry)})
        return {file.name: file.read_text(encoding="utf-8") for file in files}
    sources = flatten(_FOLDER, *(module for module, _ in exports))
    sources[ENTRY] = _ENTRY_SOURCE.format(
        prefix=PREFIX,
        # Spelt out in the template, the loader would take this line for an import of this file's.
        exports="\n".join(f"from .{flat_name(module)} import {names}" for module, names in exports),
        setup=setup,
        manifest="\n".join(f"    from .{name} import _" for name in sorted(sources)),
        description=description(mechanism),
    )
    return {f"{name}.py": source for name, source in sources.items()}


def write_texts(folder: Path, texts: dict[str, str]) -> None:
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")


def _module_of(cls: type) -> Module:
    return tuple(cls.__module__.removeprefix(f"{_PACKAGE}.").split("."))
