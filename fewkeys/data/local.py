"""The documents in a file, or in a folder and those below it."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NoReturn

from transformers.utils import logging

from .columns import Columns
from .formats import TABLES, extension, file_documents, is_readable

_FORMATS = "text, JSON Lines, CSV, TSV or Parquet"
_ARCHIVES = (".xz", ".lzma", ".zip", ".7z", ".br", ".gzip", ".zstd", ".snappy")  # which cannot be read


def local_documents(path: Path, columns: Columns) -> Iterator[str]:
    """Lists the files at once, so that a mistake is found before any long read."""
    # Not `load_dataset`, which takes file names for patterns, guesses at cells' types, and leaves a copy in its cache.
    if (path / "config.json").is_file() and any(path.glob("*.safetensors")):
        raise ValueError(f"{path} is a model, not data. Put MODEL before --data.")
    readable = {file: file.is_file() and is_readable(file) for file in (_walk(path) if path.is_dir() else [path])}
    files, left_out = [x for x in readable if readable[x]], [x for x in readable if not readable[x]]
    for file in left_out:
        unpacked = file.with_suffix("") if file.suffix.lower() in _ARCHIVES else file
        if file == path or extension(unpacked) in (".txt", *TABLES):
            if not file.is_file():
                raise ValueError(f"{file} is a pipe, a device or a broken link. Save its text to a file first.")
            raise ValueError(f"{file} is a binary file. Give {_FORMATS}, plain or compressed as .gz, .bz2 or .zst.")
    if not files:
        raise ValueError(f"{path} holds no {_FORMATS} files.")
    if left_out:
        logging.get_logger("transformers").warning(f"Left out {len(left_out):,} binary files, such as {left_out[0]}.")
    has_texts = any(extension(x) not in TABLES and x.stem.upper() not in ("README", "LICENSE") for x in files)
    return chain.from_iterable(file_documents(file, columns, has_texts) for file in files)


def _walk(folder: Path) -> Iterator[Path]:
    """Sorted, and without hidden files and folders."""

    def fail(error: OSError) -> NoReturn:
        raise error

    seen = set()  # links may loop
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
