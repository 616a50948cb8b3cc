"""A cache on disk: one safetensors file, whose metadata holds a format version and a JSON header."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

FORMAT_VERSION = 1
_VERSION_KEY = "fewkeys_cache_format"


def write_cache_file(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """The file appears whole or not at all, and replaces only another cache."""
    if path.exists() and _VERSION_KEY not in _metadata(path):
        raise FileExistsError(f"{path} exists and is not a saved cache. Choose another name, or remove it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        save_file(tensors, draft, {_VERSION_KEY: str(FORMAT_VERSION), "header": json.dumps(header)})
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)


def read_cache_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    metadata = _metadata(path)
    if _VERSION_KEY not in metadata:
        raise ValueError(f"{path} is truncated, or is not a saved cache. Read the prompt again, and call cache.save.")
    if metadata[_VERSION_KEY] != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has cache format {metadata[_VERSION_KEY]}, and this fewkeys reads format {FORMAT_VERSION}. "
            "Upgrade fewkeys to open it."
        )
    return load_file(path), json.loads(metadata["header"])


def _metadata(path: Path) -> dict[str, str]:
    """Empty unless the file is complete safetensors."""
    if path.is_dir():
        return {}
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except SafetensorError:
        return {}
