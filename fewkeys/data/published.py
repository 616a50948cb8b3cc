"""`datasets`' own datasets: on the Hub, written by `save_to_disk`, or passed by the caller."""

from collections.abc import Iterator

import datasets
import numpy as np
from datasets import Dataset, DatasetDict, Value
from datasets.exceptions import DatasetsError
from pyarrow import compute

from .columns import TEXT, ColumnChoice, Columns, as_columns, not_text
from .storage import text_dataset

_TEXT_TYPES = ("string", "binary", "null")  # with their large and view forms


def hub_dataset(source: str, columns: Columns, split: str | None) -> Dataset:
    """`source` is owner/name or owner/name:subset."""
    name, _, subset = source.partition(":")
    try:
        builder = datasets.load_dataset_builder(name, subset or None)
    except (FileNotFoundError, ConnectionError) as error:
        raise ValueError(f"{source} is no file or folder, and the Hub gave no such dataset ({error})") from error
    except (ValueError, RuntimeError) as error:
        advice = f" Name a subset as {name}:SUBSET." * ("config" in str(error).lower())
        raise ValueError(f"Cannot open {source}.{advice} {error}") from error
    # What the dataset's card tells is checked before the download, which may be long.
    if builder.info.features:
        _text_columns(builder.info.features, columns, source)
    if splits := builder.config.data_files or builder.info.splits:
        for part in (split or "train").split("+"):
            _check_split(list(map(str, splits)), part.partition("[")[0].strip(), source)
    try:
        builder.download_and_prepare()
    except DatasetsError as error:
        raise ValueError(f"Cannot read {source}: {error.__cause__ or error}") from error
    return only_text(builder.as_dataset(split or "train"), columns, source)


def saved_dataset(folder: str, columns: Columns, split: str | None) -> Dataset:
    dataset = datasets.load_from_disk(folder)
    if isinstance(dataset, DatasetDict):
        _check_split(list(dataset), split or "train", folder)
        dataset = dataset[split or "train"]
    return only_text(dataset, columns, folder)


def only_text(dataset: Dataset, column: ColumnChoice, place: str) -> Dataset:
    """The documents that are not blank, in one column called "text". One column of strings is not copied."""
    columns = as_columns(column)
    if dataset.format["type"] == "custom":  # the rows are what `with_transform` makes of them
        return text_dataset(columns.record_document(row, place) for row in dataset)
    names = _text_columns(dataset.features, columns, place)
    dataset = dataset.with_format(None).select_columns(list(set(names)))
    if len(names) > 1 or not columns.holds_text or dataset.features[names[0]].dtype not in ("string", "large_string"):
        return text_dataset(columns.document(cells, place) for cells in _rows(dataset, names))
    if names != [TEXT]:
        dataset = dataset.rename_column(names[0], TEXT)
    batches = dataset.with_format("arrow").iter(batch_size=10_000)
    have_text = [compute.match_substring_regex(batch[TEXT], r"\S").fill_null(False).to_numpy() for batch in batches]
    if all(part.all() for part in have_text):
        return dataset
    # Only the rows' numbers are kept, and in memory: the dataset's own folder may be read-only.
    return dataset.select(np.flatnonzero(np.concatenate(have_text)), keep_in_memory=True)


def dataset_documents(dataset: Dataset) -> Iterator[str]:
    """Of a dataset that `only_text` made."""
    return (text for (text,) in _rows(dataset, [TEXT]))


def _rows(dataset: Dataset, names: list[str]) -> Iterator[tuple]:
    for batch in dataset.iter(batch_size=64):
        yield from zip(*(batch[name] for name in names), strict=True)


def _text_columns(features: datasets.Features, columns: Columns, place: str) -> list[str]:
    header = list(features)
    names = [header[n] for n in columns.positions(header, place)]
    for name in names * columns.holds_text:
        if not isinstance(features[name], Value) or not any(x in features[name].dtype for x in _TEXT_TYPES):
            raise not_text(name, features[name], place)
    return names


def _check_split(splits: list[str], split: str, place: str) -> None:
    if split not in splits:
        raise ValueError(f"{place} has no split {split!r}. It has: {', '.join(splits)}. Choose one with --split.")
