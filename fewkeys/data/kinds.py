"""Sorts a user's data into kinds of text, such as books and source code."""

import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from .columns import Columns
from .files import Source, has_splits, read_dataset
from .running_text import are_paths, is_from_datasets, text_lengths
lazy from .published import dataset_documents
lazy from .storage import text_dataset

_FEWEST_CHARACTERS = 100_000  # for a few long passages


def as_kinds(data: Any) -> Mapping[str, Any]:
    """`data` is anything that `passages` takes, or a dict of those by the kind's name."""
    if are_paths(data):
        return read_kinds(data)
    if not isinstance(data, Mapping) or is_from_datasets(data, "DatasetDict", "IterableDatasetDict"):
        return {"": data}
    if not data:
        raise ValueError("data is an empty dict. Give at least one kind of text.")
    return data


def read_kinds(
    sources: Sequence[Source], column: str | Sequence[str] | None = None, split: str | None = None
) -> dict[str, Any]:
    """A dataset for each folder or Hub dataset, and one for the files of each extension. Small ones join another."""
    groups: dict[str, list[str]] = {}
    for name in (os.path.expanduser(source) for source in sources):
        groups.setdefault(f"*{Path(name).suffix.lower()}" if os.path.isfile(name) else name, []).append(name)
    columns, split_groups = Columns(column), [kind for kind, names in groups.items() if any(map(has_splits, names))]
    kinds = {
        kind: read_dataset(names, columns, split if kind in split_groups or not split_groups else None, len(groups) > 1)
        for kind, names in groups.items()
    }
    columns.check_used()
    sizes = {kind: int(text_lengths(dataset).sum()) for kind, dataset in kinds.items()}
    small = [kind for kind in kinds if sizes[kind] < _FEWEST_CHARACTERS]
    if small and sum(sizes[kind] for kind in small) < _FEWEST_CHARACTERS and len(small) < len(kinds):
        small.insert(0, min((kind for kind in kinds if kind not in small), key=sizes.__getitem__))
    if len(small) > 1:
        joined = text_dataset(chain.from_iterable(dataset_documents(kinds.pop(kind)) for kind in small))
        kinds[", ".join(small[:3]) + ", ..." * (len(small) > 3)] = joined
    return kinds
