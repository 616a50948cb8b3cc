"""The documents in the sources that a user names."""

import os
import re
import textwrap
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

lazy from datasets import Dataset  # which takes a second or two to import

from .columns import TEXT, ColumnChoice, Columns, as_columns
lazy from .local import local_documents
lazy from .published import dataset_documents, hub_dataset, saved_dataset
lazy from .storage import text_dataset

Source = str | os.PathLike[str]
_HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/[\w.-]+(:[^/]+)?")
_FILE_NAME = re.compile(r".*\.(txt|md|py|[ct]sv|json|jsonl|jsonlines|ndjson|parquet|gz|bz2|zst)", re.IGNORECASE)


def read_texts(
    sources: Sequence[Source], column: str | Sequence[str] | None = None, split: str | None = None
) -> Sequence[str]:
    """The documents of text files, folders, JSON Lines, CSV, TSV, Parquet and Hub datasets. They stay on disk.

    A text file is one document, and so is a table's cell in `column` (default: text). Given several columns, a
    document is the row's cells in that order, joined by line feeds. `split` is a dataset's.
    """
    dataset = read_dataset(sources, columns := Columns(column), split)
    columns.check_used()
    return dataset[TEXT]


def read_dataset(
    sources: Sequence[Source], column: ColumnChoice = None, split: str | None = None, may_be_empty: bool = False
) -> Dataset:
    """The same as a dataset with one column, "text". A column that no source has is the caller's to check."""
    names = [os.path.expanduser(x) for x in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    kinds, columns = [_kind(name) for name in names], as_columns(column)
    if split and not any(map(has_splits, names)):
        raise ValueError(
            f"--split {split} chooses a part of a Hub dataset or of a saved DatasetDict, and the data has neither. "
            "Name only the files that you want."
        )

    readers = {"hub": hub_dataset, "saved": saved_dataset}
    if kinds in (["hub"], ["saved"]):
        dataset = readers[kinds[0]](names[0], columns, split)
    else:
        parts = [
            local_documents(Path(name), columns)
            if kind == "files"
            else dataset_documents(readers[kind](name, columns, split))
            for name, kind in zip(names, kinds, strict=True)
        ]
        dataset = text_dataset(chain.from_iterable(parts))
    if not len(dataset) and not may_be_empty:
        raise ValueError(f"There is no text in {_brief(', '.join(names)) or 'an empty list of sources'}.")
    return dataset


def has_splits(name: str) -> bool:
    return _kind(name) == "hub" or Path(name, "dataset_dict.json").is_file()


def _kind(name: str) -> str:
    if os.path.exists(name):
        marks = (["dataset_dict.json"], ["dataset_info.json", "state.json"])
        return "saved" if any(all(Path(name, file).is_file() for file in files) for files in marks) else "files"
    # A misspelt path should not become a request to the Hub.
    if (hub_id := _HUB_ID.fullmatch(name)) and not os.path.isdir(hub_id["owner"]) and not _FILE_NAME.fullmatch(name):
        return "hub"
    raise ValueError(f"There is no file or folder {_brief(name)!r}. A Hub dataset is named as owner/name.")


def _brief(text: str) -> str:
    return text if len(text) <= 300 else textwrap.shorten(text, 300, placeholder=" ...")
