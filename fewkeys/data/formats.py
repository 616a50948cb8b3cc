"""The documents in one file."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import pyarrow.parquet

from .columns import Columns
from .delimited import delimited_documents

_COMPRESSION = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_DELIMITED, _JSON_LINES = (".csv", ".tsv", ".tab", ".psv"), (".jsonl", ".ndjson", ".jsonlines")
TABLES = (*_DELIMITED, *_JSON_LINES, ".json", ".parquet")
_JSON_KEY, _JSON_LIST = re.compile(r'"([^"\\\n]*)"\s*:'), re.compile(r'\s*\[\s*\{\s*"')
_HEAD = 8192  # characters
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")


def extension(path: Path) -> str:
    """In lower case, and without that of the compression, of a backup or of a numbered part."""
    suffixes = [x for x in map(str.lower, path.suffixes) if x not in (*_COMPRESSION, ".bak") and not x[1:].isdigit()]
    return suffixes[-1] if suffixes else ""


def is_readable(path: Path) -> bool:
    """Whether it is Parquet or text. Text in an old encoding counts, so that it is refused and not left out."""
    if extension(path) == ".parquet":
        return True
    try:
        with _open_text(path, errors="replace") as file:
            head = file.read(_HEAD)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
    # A tenth of random bytes are control characters.
    return len(_CONTROL.findall(head)) <= max(1, len(head) // 50) and not head.startswith("%PDF-")


def file_documents(path: Path, columns: Columns, among_texts: bool = False) -> Iterator[str]:
    """One for each row of a table, or else the whole file. `among_texts` lets a .json file of settings be text."""
    try:
        for document in _documents(path, columns, among_texts):
            document.encode()  # JSON can spell half a surrogate pair, which nothing can store
            yield document
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 or UTF-16 text ({error}). Save it as UTF-8.") from error
    except (OSError, pyarrow.ArrowException) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def _open_text(path: Path, errors: str = "strict") -> TextIO:
    """UTF-8, UTF-16 or UTF-32, without a byte-order mark, and with every line end read as a line feed."""
    stream = io.BufferedReader(pyarrow.input_stream(path, compression=_COMPRESSION.get(path.suffix.lower())))
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors)


def _documents(path: Path, columns: Columns, among_texts: bool) -> Iterator[str]:
    if (kind := extension(path)) == ".parquet":
        with pyarrow.parquet.ParquetFile(path) as table:
            header = table.schema_arrow.names
            names = [header[n] for n in columns.positions(header, path)]
            for batch in table.iter_batches(batch_size=256, columns=list(set(names))):
                yield from (columns.document([row[name] for name in names], path) for row in batch.to_pylist())
        return
    if kind not in (".txt", *_DELIMITED, *_JSON_LINES):
        kind = _json_format(path, columns) or kind
    with _open_text(path) as file:
        if kind in _DELIMITED:
            yield from delimited_documents(file, columns, path)
        elif kind in _JSON_LINES:
            for number, line in enumerate(file, 1):
                if line := line.lstrip("\ufeff").strip():  # joined files keep their byte-order marks
                    place = f"line {number} of {path}"
                    yield _record_document(_parse(line, place), columns, place)
        elif kind != ".json":
            yield columns.whole(file.read(), path)
        elif (text := file.read()).strip():
            if isinstance(content := _parse(text, path), list):
                yield from (_record_document(x, columns, f"item {n} of {path}") for n, x in enumerate(content, 1))
            elif among_texts and not columns.any_in(_JSON_KEY.findall(text)):
                yield columns.whole(text, path)
            else:
                yield _record_document(content, columns, path)


def _json_format(path: Path, columns: Columns) -> str | None:
    """The extension that suits a file such as part-00000, if it starts with JSON records."""
    with _open_text(path) as file:
        if _JSON_LIST.match(head := file.read(_HEAD)) and columns.any_in(_JSON_KEY.findall(head)):
            return ".json"
        lines = chain(filter(str.strip, chain((head + file.readline()).split("\n"), file)), ["", ""])
        with suppress(ValueError, RecursionError):
            first = json.loads(next(lines))
            if isinstance(first, dict) and (columns.any_in(list(first)) or next(lines).lstrip().startswith("{")):
                return ".jsonl"
    return None


def _parse(text: str, place: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = str(error) if isinstance(place, Path) else str(error).replace("line 1 column", "column")
        raise ValueError(
            f"Cannot read {place} as JSON ({reason}). Give one whole object on each line or, in .json, a list of them."
        ) from error


def _record_document(record: object, columns: Columns, place: object) -> str:
    if isinstance(record, str):
        return columns.whole(record, place)
    return columns.record_document(record if isinstance(record, dict) else {}, place)
