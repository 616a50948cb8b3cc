"""A cache on disk: one safetensors file, whose metadata holds a format version, a JSON header and a checksum."""

import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from .fingerprint import checksum

# 2 added the tokens, snapshots, the file's checksum and checksums of whole weights. 3 added int8 keys and values.
FORMAT_VERSION = 3
_VERSION_KEY = "fewkeys_cache_format"
_AGAIN = "Read the prompt again, and call cache.save."


def write_cache_file(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """The file appears whole or not at all, replaces only another cache, and is readable by its owner alone."""
    if path.exists() and not is_cache_file(path):
        raise FileExistsError(f"{path} exists and is not a saved cache. Choose another name, or remove it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(header)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        try:
            metadata = {_VERSION_KEY: str(FORMAT_VERSION), "header": text, "checksum": _checksum(tensors, text)}
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error
        draft.chmod(0o600)  # it holds the prompt
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)


def read_cache_file(path: Path) -> tuple[dict[str, Tensor], dict[str, Any], int]:
    """The tensors, the header and the format."""
    metadata = _metadata(path)
    if (version := metadata.get(_VERSION_KEY)) is None:
        raise ValueError(f"{path} is truncated, or is not a saved cache. {_AGAIN}")
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(
            f"{path} has cache format {version}, and this fewkeys reads formats up to {FORMAT_VERSION}. "
            "Upgrade fewkeys to open it."
        )
    tensors, text = load_file(path), metadata.get("header", "")
    if (version != "1" or "checksum" in metadata) and metadata.get("checksum") != _checksum(tensors, text):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum. {_AGAIN}")
    return tensors, json.loads(text), int(version)


def is_cache_file(path: Path) -> bool:
    """Of any format. Its checksum is not compared."""
    return path.is_file() and _VERSION_KEY in _metadata(path)


def read_cache_header(path: Path) -> dict[str, Any]:
    """Without reading the tensors."""
    return json.loads(_metadata(path)["header"])


def _checksum(tensors: dict[str, Tensor], header: str) -> str:
    listed = [(name, list(x.shape), str(x.dtype), int(checksum(x))) for name, x in sorted(tensors.items())]
    return str(zlib.crc32(json.dumps([header, listed]).encode()))


def _metadata(path: Path) -> dict[str, str]:
    """Empty unless the file is complete safetensors."""
    if path.is_dir():
        return {}
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except SafetensorError:
        return {}
